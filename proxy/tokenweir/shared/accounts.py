"""What each client key has used and is using, in this process's memory or in Redis."""

import asyncio
import collections
import contextlib
import math
import time
from dataclasses import dataclass
from typing import Any

from limits import RateLimitItemPerMinute
from limits.aio.storage import MemoryStorage
from limits.aio.strategies import MovingWindowRateLimiter

from tokenweir.errors import Reject
from tokenweir.keys import Quota

_MINUTE = 60
# Tokens are counted once they are spent, when it is too late to refuse them.
_NO_CEILING = 10**12
# How long Redis remembers a running request whose proxy has stopped renewing it.
_HOLD_SECONDS = 30
# For a long outage. Any more are left to expire.
_MOST_ENDED = 10_000


@dataclass(frozen=True)
class Claim:
    """A running request."""

    id: str
    key: str
    quota: Quota
    #: An estimate of its prompt, which counts against the key until the real figure is known.
    tokens: int


class Accounts:
    def __init__(self, storage: Any = None) -> None:
        self._storage = storage or MemoryStorage()
        self._requests = MovingWindowRateLimiter(self._storage)
        self.running: dict[str, set[Claim]] = collections.defaultdict(set)

    async def open(self, claim: Claim) -> Reject | None:
        """Count the request as running, and say why it is over the quota, if it is."""
        key, quota = claim.key, claim.quota
        running, reserved = await self._hold(claim)
        if quota.max_concurrent and running > quota.max_concurrent:
            return _over(key, f"{quota.max_concurrent} requests at once", 1)
        if limit := quota.tokens_per_minute:
            window = await self._storage.get_sliding_window(f"tokens/{key}", _MINUTE)
            earlier, fading_for, recent, _ = window
            if earlier * fading_for / _MINUTE + recent + reserved - claim.tokens >= limit:
                return _over(key, f"{limit} tokens a minute", _seconds_until_under(limit, *window))
        if limit := quota.requests_per_minute:
            rate = RateLimitItemPerMinute(limit)
            if not await self._requests.hit(rate, key):
                reset_time, _ = await self._requests.get_window_stats(rate, key)
                return _over(key, f"{limit} requests a minute", reset_time - time.time())
        return None

    async def close(self, claim: Claim, tokens: int) -> None:
        try:
            if tokens and claim.quota.tokens_per_minute:
                name = f"tokens/{claim.key}"
                await self._storage.acquire_sliding_window_entry(name, _NO_CEILING, _MINUTE, tokens)
        finally:
            self.running[claim.key].discard(claim)

    async def _hold(self, claim: Claim) -> tuple[int, int]:
        """How many requests the key has running with this one, and their estimated tokens."""
        running = self.running[claim.key]
        running.add(claim)
        counts_tokens = claim.quota.tokens_per_minute
        return len(running), sum(each.tokens for each in running) if counts_tokens else 0


class RedisAccounts(Accounts):
    def __init__(self, url: str) -> None:
        from limits.aio.storage import RedisStorage
        from redis import asyncio as redis

        pool: Any = redis.BlockingConnectionPool.from_url(url, max_connections=16)
        options: Any = {
            "implementation": "redispy",
            "key_prefix": "tokenweir",
            "connection_pool": pool,
        }
        super().__init__(RedisStorage("async+redis://", **options))
        self._redis = redis.Redis(connection_pool=pool)
        #: Requests that are over, which Redis may still hold as running.
        self._ended: dict[str, set[Claim]] = collections.defaultdict(set)
        self._renewing = asyncio.create_task(self._renew())

    async def close(self, claim: Claim, tokens: int) -> None:
        await super().close(claim, tokens)
        await self._redis.zrem(_running_set(claim.key), _member(claim))

    def close_later(self, claim: Claim) -> None:
        """Redis cannot be told now."""
        self.running[claim.key].discard(claim)
        if len(self._ended[claim.key]) < _MOST_ENDED:
            self._ended[claim.key].add(claim)

    async def disconnect(self) -> None:
        self._renewing.cancel()
        await self._redis.aclose(close_connection_pool=True)

    async def _hold(self, claim: Claim) -> tuple[int, int]:
        self.running[claim.key].add(claim)
        members = await self._update(claim.key, {claim})
        return len(members), sum(int(member.rpartition(b":")[2]) for member in members)

    async def _update(self, key: str, running: set[Claim]) -> list[bytes]:
        """Tell Redis of these and of what has ended, and return all that the key has running."""
        name, now, ended = _running_set(key), time.time(), self._ended[key].copy()
        steps: Any = self._redis.pipeline()
        if running:
            steps.zadd(name, dict.fromkeys(map(_member, running), now + _HOLD_SECONDS))
        if ended:
            steps.zrem(name, *map(_member, ended))
        steps.expire(name, _MINUTE).zremrangebyscore(name, 0, now).zrange(name, 0, -1)
        members: list[bytes] = (await steps.execute())[-1]
        self._ended[key] -= ended
        return members

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_HOLD_SECONDS / 3)
            for key, claims in list(self.running.items()):
                if not (renewed := claims.copy()) and not self._ended[key]:
                    continue
                with contextlib.suppress(Exception):  # The next request reports an outage.
                    async with asyncio.timeout(_HOLD_SECONDS / 3):
                        await self._update(key, renewed)
                        # Those that ended meanwhile may just have been put back.
                        if ended := renewed - claims:
                            await self._redis.zrem(_running_set(key), *map(_member, ended))


def _seconds_until_under(
    limit: int, earlier: int, fading_for: float, recent: int, recent_lasts: float
) -> float:
    """A minute's tokens count in full until it ends, and fade away during the next."""
    if recent >= limit:
        return recent_lasts - _MINUTE * limit / recent
    return fading_for - _MINUTE * (limit - recent) / earlier if earlier else 0


def _running_set(key: str) -> str:
    return f"tokenweir:running/{key}"


def _member(claim: Claim) -> str:
    return f"{claim.id}:{claim.tokens}"


def _over(key: str, limit: str, seconds: float) -> Reject:
    wait = max(1, math.ceil(seconds))
    message = f"The key {key} is at its limit of {limit}; try again in {wait} s."
    return Reject(message, 429, code="rate_limit_exceeded", headers={"Retry-After": str(wait)})
