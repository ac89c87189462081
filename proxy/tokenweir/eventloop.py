"""The fastest event loop there is."""

import asyncio
import sys
from collections.abc import Coroutine
from typing import Any


def new() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def run(main: Coroutine[Any, Any, None]) -> None:
    with asyncio.Runner(loop_factory=new) as runner:
        runner.run(main)
