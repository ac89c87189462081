"""A deadline that is moved for every read, and so must cost next to nothing to move."""

import asyncio
import math
from collections.abc import Callable


class Deadline:
    """One timer serves wait after wait. It is set anew only when it goes off or must go sooner."""

    __slots__ = ("_loop", "_on_expiry", "_timer", "_timer_at", "at")

    def __init__(self, loop: asyncio.AbstractEventLoop, on_expiry: Callable[[], None]) -> None:
        self._loop = loop
        self._on_expiry: Callable[[], object] = on_expiry
        self._timer: asyncio.TimerHandle | None = None
        #: To put it off, it is enough to assign to this. Infinity means no deadline.
        self.at = self._timer_at = math.inf

    def set(self, seconds: float) -> None:
        self.at = at = self._loop.time() + seconds
        if at < self._timer_at:
            self._start_timer()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        # The callback's owner refers to this, and that cycle would keep it in memory.
        self._on_expiry, self._timer_at = tuple, -math.inf

    def _start_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at, self._timer = self.at, self._loop.call_at(self.at, self._check)

    def _check(self) -> None:
        self._timer_at, self._timer = math.inf, None
        if self._loop.time() >= self.at - 0.001:
            self._on_expiry()
        elif self.at < math.inf:
            self._start_timer()
