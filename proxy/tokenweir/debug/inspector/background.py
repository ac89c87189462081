"""The thread that masks, compares and searches.

One large request takes it half a second. On the event loop, that would hold up every stream or,
with several workers, every check of a limit.
"""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
# The event loop waits this long for the GIL each time that it wakes. Python's default is 5 ms.
_SWITCH_INTERVAL = 0.0002
# Only one, so that no two jobs work on an entry at once.
_thread = ThreadPoolExecutor(1, "inspector")


async def in_background(job: Callable[..., T], *arguments: object) -> T:
    def run() -> T:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL)
        try:
            return job(*arguments)
        finally:
            sys.setswitchinterval(usual)

    return await asyncio.get_running_loop().run_in_executor(_thread, run)
