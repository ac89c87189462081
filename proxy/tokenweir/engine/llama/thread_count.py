"""Compute on as many threads as there are cores that nothing else is using.

llama.cpp's threads wait for each other hundreds of times in a step. If one has to share its core,
all go at the pace at which the kernel hands that core back and forth.
"""

import time
from collections.abc import Callable

from tokenweir.engine.llama import hardware

# The kernel counts idle time in hundredths of a second, so a shorter look says too little.
_SHORTEST_LOOK = 0.05
# A core is free enough if others, such as the proxy, take no more than this of it.
_SHARED_LIGHTLY = 0.3


def _seconds_to_be_had() -> float | None:
    """A clock that runs once for each core that is idle or working for us."""
    idle = hardware.idle_seconds()
    return None if idle is None else idle + time.process_time()


class ThreadCount:
    def __init__(
        self,
        most: int,
        to_be_had: Callable[[], float | None] = _seconds_to_be_had,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._most = self._count = most
        self._to_be_had = to_be_had
        self._clock = clock
        self._looked_at = self._stepped_at = -_SHORTEST_LOOK
        self._had: float | None = None

    def for_next_step(self) -> int:
        now = self._clock()
        # What ran during a pause was likely the client, which is now waiting for us.
        has_paused = now - self._stepped_at >= _SHORTEST_LOOK
        if has_paused or now - self._looked_at >= _SHORTEST_LOOK:
            before, self._had = self._had, self._to_be_had()
            if has_paused or before is None or self._had is None:
                self._count = self._most
            else:
                free = (self._had - before) / (now - self._looked_at)
                self._count = max(1, min(self._most, int(free + _SHARED_LIGHTLY)))
            self._looked_at = now
        return self._count

    def note_step(self) -> None:
        self._stepped_at = self._clock()
