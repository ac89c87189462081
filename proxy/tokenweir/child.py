"""Child processes that cannot outlive their parent, even if it is killed."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from typing import Any


async def spawn(module: str, *arguments: str, **options: Any) -> Process:
    """The module must call `tie_to_parent`."""
    # A session of its own keeps Ctrl-C from reaching it while requests drain.
    return await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        "-m",
        module,
        *arguments,
        stdin=PIPE,
        start_new_session=True,
        **options,
    )


def tie_to_parent(clean_up: Callable[[], object] = tuple) -> None:
    """Exit when stdin closes, which it does however the parent ends, and on no signal."""

    def wait() -> None:
        os.read(0, 1)
        clean_up()
        os._exit(0)

    threading.Thread(target=wait, name="parent", daemon=True).start()
    # A service manager signals every process at once, and the parent decides what happens.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)


async def kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()


async def ending(process: Process) -> str:
    """Wait for it to end, and say how it did."""
    status = await process.wait()
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
