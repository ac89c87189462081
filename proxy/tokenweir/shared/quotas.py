"""Hold keys to their quotas: across machines while Redis answers, and on this one otherwise."""

import asyncio
import collections
import logging
import os
import time

from tokenweir.errors import Reject
from tokenweir.keys import Quota
from tokenweir.shared.accounts import Accounts, Claim, RedisAccounts
from tokenweir.shared.lease import Lease

log = logging.getLogger("tokenweir")
_REDIS_PATIENCE = 1.0
_RETRY_REDIS = 2.0


class Quotas:
    def __init__(self) -> None:
        self._here = Accounts()
        self._shared: dict[str, RedisAccounts] = {}
        self._retry_redis_at: float | None = None
        self._closing: dict[str, set[asyncio.Task[None]]] = collections.defaultdict(set)

    async def admit(self, key: str, quota: Quota, tokens: int, redis: str | None) -> Lease:
        # A client that sends one request after another must not find its last still counted.
        if self._closing[key]:
            await asyncio.wait(self._closing[key])
        claim, shared = Claim(os.urandom(8).hex(), key, quota, tokens), self._usable(redis)

        def release(used: int = 0) -> None:
            task = asyncio.create_task(self._close(claim, used, shared))
            self._closing[key].add(task)
            task.add_done_callback(self._closing[key].discard)

        try:
            refusal = await self._open(claim, shared)
            # Redis's client can swallow a cancellation, and nobody would release the lease.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError
            if refusal:
                raise refusal
        except BaseException:
            release()
            raise
        return Lease(release)

    async def close(self) -> None:
        await asyncio.gather(*(task for tasks in self._closing.values() for task in tasks))
        for shared in self._shared.values():
            await shared.disconnect()

    def _usable(self, url: str | None) -> RedisAccounts | None:
        if url is None:
            return None
        if self._retry_redis_at is not None:
            if time.monotonic() < self._retry_redis_at:
                return None
            # One request finds out, so that a Redis that hangs does not hold up the others.
            self._retry_redis_at = time.monotonic() + _RETRY_REDIS
        if url not in self._shared:
            self._shared[url] = RedisAccounts(url)
        return self._shared[url]

    async def _open(self, claim: Claim, shared: RedisAccounts | None) -> Reject | None:
        if shared is None:
            return await self._here.open(claim)
        try:
            async with asyncio.timeout(_REDIS_PATIENCE):
                refusal = await shared.open(claim)
        except Exception as error:
            self._note_outage(error)
            return await self._here.open(claim)
        if self._retry_redis_at is not None:
            log.info("Redis answers again, and limits are shared")
            self._retry_redis_at = None
        # Counted here too, so that an outage does not start every key afresh.
        return refusal or await self._here.open(claim)

    async def _close(self, claim: Claim, used: int, shared: RedisAccounts | None) -> None:
        await self._here.close(claim, used)
        if shared is None:
            return
        try:
            if self._retry_redis_at is None:
                async with asyncio.timeout(_REDIS_PATIENCE):
                    await shared.close(claim, used)
                return
        except Exception as error:
            self._note_outage(error)
        shared.close_later(claim)

    def _note_outage(self, error: Exception) -> None:
        if self._retry_redis_at is None:
            # Only the type: the text may quote the URL, and so a password.
            kind = type(error).__name__
            log.warning("Redis is unusable (%s); each machine now applies limits by itself", kind)
        self._retry_redis_at = time.monotonic() + _RETRY_REDIS
