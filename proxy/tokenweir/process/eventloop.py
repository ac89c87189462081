"""The fastest event loop there is."""

import asyncio
import logging
import sys
from collections.abc import Callable, Coroutine
from typing import Any

log = logging.getLogger("tokenweir")


def new() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def run(main: Coroutine[Any, Any, None]) -> None:
    with asyncio.Runner(loop_factory=new) as runner:
        runner.run(main)


def run_server(main: Coroutine[Any, Any, None], on_run: Callable[[], object] = tuple) -> None:
    """As `run`, but only the end of `main` ends it. `on_run` is called each time the loop starts.

    asyncio stops its loop when any task or callback raises SystemExit or KeyboardInterrupt.
    """
    with asyncio.Runner(loop_factory=new) as runner:
        loop = runner.get_loop()
        task = loop.create_task(main)
        task.add_done_callback(lambda _: loop.stop())
        while not task.done():
            loop.call_soon(on_run)
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt):
                if not task.done():
                    log.exception("A plugin's task or callback tried to end the proxy")
        task.result()
