"""Tell a computing thread that is stuck from one that is in a long step."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable

# Time is counted in ticks of the event loop, so that a suspended machine is not taken for a hang.
_TICK_SECONDS = 1.0
# How long a thread with work may use no CPU. While a GPU computes, it may well be asleep.
_QUIET_TICKS, _QUIET_TICKS_ON_GPU = 8, 60
# A deadlock can spin. No usable machine needs this long for a step, plus a tick for each token.
_STEP_TICKS = 120


class Watchdog:
    def __init__(self, has_work: Callable[[], bool], on_gpu: bool) -> None:
        """To be made on the computing thread."""
        self._has_work = has_work
        self._cpu_time = _cpu_clock()
        self._most_quiet = _QUIET_TICKS_ON_GPU if on_gpu else _QUIET_TICKS
        self._steps = self._tokens = 0
        self._seen_steps, self._seen_cpu_time = 0, 0.0
        self._stalled = self._quiet = 0

    def note_step(self, tokens: int) -> None:
        """The computing thread begins a step of this size."""
        self._steps += 1
        self._tokens = tokens

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.tick()

    def tick(self) -> None:
        steps, cpu_time = self._steps, self._cpu_time()
        if steps != self._seen_steps or not self._has_work():
            self._stalled = self._quiet = 0
        else:
            self._stalled += 1
            self._quiet = 0 if cpu_time > self._seen_cpu_time else self._quiet + 1
        self._seen_steps, self._seen_cpu_time = steps, cpu_time

    @property
    def is_stuck(self) -> bool:
        return self._quiet >= self._most_quiet or self._stalled >= _STEP_TICKS + self._tokens


def _cpu_clock() -> Callable[[], float]:
    """The calling thread's CPU time, for another thread to read."""
    if sys.platform == "linux":
        clock = time.pthread_getcpuclockid(threading.get_ident())
        return lambda: time.clock_gettime(clock)
    # macOS has no such clock. The time of all threads but the reader's comes closest.
    return lambda: round(time.process_time() - time.thread_time(), 2)
