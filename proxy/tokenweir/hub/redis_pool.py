"""The connections to one Redis, and whether it can be used now."""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

log = logging.getLogger("tokenweir")
_CONNECTIONS = 16
_PATIENCE, _STEPS = 1.0, 50
_WAIT_FOR_TURN = 5.0
_RETRY_AFTER = 2.0


class Unusable(Exception):
    """Redis is down or slow."""


class RedisPool:
    def __init__(self, url: str) -> None:
        from redis import asyncio as redis

        self.pool: Any = redis.BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS)
        #: For use within `use`.
        self.client: Any = redis.Redis(connection_pool=self.pool)
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        self._keys_turns: dict[str, asyncio.Semaphore] = collections.defaultdict(
            lambda: asyncio.Semaphore(_CONNECTIONS // 2)
        )
        self._retry_at: float | None = None

    @property
    def is_down(self) -> bool:
        """Whether it has failed, and it is not yet time for a call to try it again."""
        return self._retry_at is not None and time.monotonic() < self._retry_at

    async def _take_turn(self, turns: asyncio.Semaphore, deadline: float) -> None:
        if not turns.locked():  # The usual case, which is spared the cost of a timer.
            await turns.acquire()
            return
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                await turns.acquire()
        except TimeoutError:
            raise Unusable from None

    @contextlib.asynccontextmanager
    async def use(self, key: str = "") -> AsyncIterator[None]:
        """One key can take only half of the connections, and no call waits long for one.

        That wait is not Redis's slowness, so it is outside the timeout.
        """
        deadline = time.monotonic() + _WAIT_FOR_TURN
        with contextlib.ExitStack() as taken:
            for turns in (self._keys_turns[key], self._turns):
                await self._take_turn(turns, deadline)
                taken.callback(turns.release)
            if was_down := self._retry_at is not None:
                if self.is_down:
                    raise Unusable
                # One call finds out, so that a Redis that hangs does not hold up the others.
                self._retry_at = time.monotonic() + _RETRY_AFTER
            try:
                async with asyncio.timeout(None) as limit:
                    taken.callback(_Countdown(limit).cancel)
                    yield
            except Exception as error:
                self._note_outage(error)
                raise Unusable from None
        if was_down:
            log.info("Redis answers again, and limits are shared")
            self._retry_at = None

    def _note_outage(self, error: Exception) -> None:
        if self._retry_at is None:
            # Only the type: the text may quote the URL, and so a password.
            kind = type(error).__name__
            log.warning("Redis is unusable (%s); each machine now applies limits by itself", kind)
        self._retry_at = time.monotonic() + _RETRY_AFTER

    async def close(self) -> None:
        await self.client.aclose(close_connection_pool=True)


class _Countdown:
    """In many short steps, so that time for which our own event loop is busy does not count."""

    def __init__(self, limit: asyncio.Timeout) -> None:
        self._limit = limit
        self._step(_STEPS)

    def _step(self, left: int) -> None:
        if left:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_PATIENCE / _STEPS, self._step, left - 1)
        else:
            self._limit.reschedule(0)

    def cancel(self) -> None:
        self._timer.cancel()
