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
_PATIENCE = 1.0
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

    @contextlib.asynccontextmanager
    async def _turn(self, key: str) -> AsyncIterator[None]:
        """One key can take only half of the connections, and no call waits long for one."""
        async with contextlib.AsyncExitStack() as taken:
            try:
                async with asyncio.timeout(_WAIT_FOR_TURN):
                    await taken.enter_async_context(self._keys_turns[key])
                    await taken.enter_async_context(self._turns)
            except TimeoutError:
                raise Unusable from None
            yield

    @contextlib.asynccontextmanager
    async def use(self, key: str = "") -> AsyncIterator[None]:
        """The wait for a connection is not Redis's slowness, so it is outside the timeout."""
        async with self._turn(key):
            if was_down := self._retry_at is not None:
                if time.monotonic() < (self._retry_at or 0):
                    raise Unusable
                # One call finds out, so that a Redis that hangs does not hold up the others.
                self._retry_at = time.monotonic() + _RETRY_AFTER
            try:
                async with asyncio.timeout(None) as limit:
                    watching = asyncio.create_task(_expire_later(limit))
                    try:
                        yield
                    finally:
                        watching.cancel()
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


async def _expire_later(limit: asyncio.Timeout) -> None:
    """In many short sleeps, so that time for which our own event loop is busy does not count."""
    for _ in range(50):
        await asyncio.sleep(_PATIENCE / 50)
    limit.reschedule(0)
