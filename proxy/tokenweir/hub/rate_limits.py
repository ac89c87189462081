"""What each client key has used and is using, in this process's memory or in Redis."""

import asyncio
import collections
import contextlib
import itertools
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from limits import RateLimitItemPerMinute
from limits.aio.storage import MemoryStorage
from limits.aio.strategies import MovingWindowRateLimiter

from tokenweir.config.keys import Quota
from tokenweir.hub.redis_pool import RedisPool, Unusable
from tokenweir.util.errors import Reject

_MINUTE = 60
# How long Redis remembers a running request whose proxy has stopped renewing it.
_HOLD_SECONDS = 30
# For a long outage. Any more are left to expire.
_MOST_ENDED = 10_000


@dataclass(eq=False)
class Claim:
    """A running request."""

    id: str
    key: str
    quota: Quota
    #: An estimate, which counts against the key until the real figure is known.
    tokens: int = 0


class Debt(NamedTuple):
    """Tokens that a key has used. Each whole minute pays off one minute's limit."""

    tokens: int = 0
    since: float = 0

    def at(self, now: float, limit: int) -> "Debt":
        minutes = max(0, int((now - self.since) // _MINUTE))
        left = self.tokens - minutes * limit
        return Debt(left, self.since + minutes * _MINUTE) if left > 0 else Debt(0, now)


class _Use(NamedTuple):
    running: int
    reserved: int
    debt: Debt


class RateLimiter:
    def __init__(self, storage: Any = None) -> None:
        self._requests = MovingWindowRateLimiter(storage or MemoryStorage())
        #: Each key's running requests, with the tokens that they are counted for.
        self.running: dict[str, dict[Claim, int]] = collections.defaultdict(dict)
        self._reserved: collections.Counter[str] = collections.Counter()
        self._debts: dict[str, Debt] = collections.defaultdict(Debt)

    async def open(self, claim: Claim) -> Reject | None:
        """Count the request as running, and say why it is over the quota, if it is."""
        key, quota = claim.key, claim.quota
        if quota.max_concurrent or quota.tokens_per_minute:
            use = await self._hold(claim)
            if quota.max_concurrent and use.running > quota.max_concurrent:
                return _over(key, f"{quota.max_concurrent} requests at once", 1)
            if refusal := _over_in_tokens(claim, use):
                return refusal
        if limit := quota.requests_per_minute:
            rate = RateLimitItemPerMinute(limit)
            if not await self._requests.hit(rate, key):
                reset_time, _ = await self._requests.get_window_stats(rate, key)
                return _over(key, f"{limit} requests a minute", reset_time - time.time())
        return None

    async def reserve(self, claim: Claim) -> Reject | None:
        """As `open`, once the request has been read and `claim.tokens` is known."""
        return _over_in_tokens(claim, await self._hold(claim))

    async def close(self, claim: Claim, tokens: int) -> None:
        self._reserved[claim.key] -= self.running[claim.key].pop(claim, 0)
        if tokens and (limit := claim.quota.tokens_per_minute):
            debt = self._debts[claim.key].at(time.time(), limit)
            self._debts[claim.key] = Debt(debt.tokens + tokens, debt.since)

    async def _hold(self, claim: Claim) -> _Use:
        key, running = claim.key, self.running[claim.key]
        self._reserved[key] += claim.tokens - running.get(claim, 0)
        running[claim] = claim.tokens
        return _Use(len(running), self._reserved[key], self._debts[key])


# One step, so that copies of the proxy cannot come between its parts. A key has a set of its
# running requests by expiry, a hash of their tokens with the sum of those, and its debt.
_UPDATE = """
local running, reserved, debt = KEYS[1], KEYS[2], KEYS[3]
local now, minute, limit, used = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[4]), tonumber(ARGV[5])
local function set(id, tokens)
  local change = math.max(tokens, 0) - (redis.call('HGET', reserved, id) or 0)
  redis.call('HINCRBY', reserved, 'sum', string.format('%d', change))
  if tokens < 0 then
    redis.call('ZREM', running, id)
    redis.call('HDEL', reserved, id)
  else
    redis.call('ZADD', running, now + ARGV[3], id)
    redis.call('HSET', reserved, id, tokens)
  end
end
for n = 6, #ARGV, 2 do set(ARGV[n], tonumber(ARGV[n + 1])) end
for _, id in ipairs(redis.call('ZRANGEBYSCORE', running, 0, now)) do set(id, -1) end
redis.call('EXPIRE', running, 60)
redis.call('EXPIRE', reserved, 60)
local owed = redis.call('HMGET', debt, 'tokens', 'since')
if used > 0 then
  local minutes = math.max(0, math.floor((now - (owed[2] or 0)) / minute))
  local left = (owed[1] or 0) - minutes * limit
  owed = left > 0 and {left + used, owed[2] + minutes * minute} or {used, now}
  redis.call('HSET', debt, 'tokens', owed[1], 'since', owed[2])
  redis.call('EXPIRE', debt, math.min(math.ceil((owed[1] / limit + 2) * minute), 2^31))
end
return {redis.call('ZCARD', running), redis.call('HGET', reserved, 'sum'), owed[1], owed[2]}
"""


class RedisRateLimiter(RateLimiter):
    """Its methods raise Unusable while Redis is down."""

    def __init__(self, redis: RedisPool) -> None:
        from limits.aio.storage import RedisStorage

        options: Any = {
            "implementation": "redispy",
            "key_prefix": "tokenweir",
            "connection_pool": redis.pool,
        }
        super().__init__(RedisStorage("async+redis://", **options))
        self._redis = redis
        #: Requests that are over, which Redis may still hold as running, and their tokens.
        self._ended: dict[str, dict[Claim, int]] = collections.defaultdict(dict)
        self._renewing = asyncio.create_task(self._renew())

    async def open(self, claim: Claim) -> Reject | None:
        async with self._redis.use(claim.key):
            return await super().open(claim)

    async def reserve(self, claim: Claim) -> Reject | None:
        async with self._redis.use(claim.key):
            return await super().reserve(claim)

    async def close(self, claim: Claim, tokens: int) -> None:
        """If Redis cannot be told now, it is told with the key's next request."""
        was_held = self.running[claim.key].pop(claim, None) is not None
        if (was_held or tokens) and len(self._ended[claim.key]) < _MOST_ENDED:
            self._ended[claim.key][claim] = tokens
            await self._catch_up(claim.key, renew=False)

    def disconnect(self) -> None:
        self._renewing.cancel()

    async def _hold(self, claim: Claim) -> _Use:
        self.running[claim.key][claim] = claim.tokens
        return await self._update(claim.key, [claim])

    async def _catch_up(self, key: str, renew: bool) -> None:
        with contextlib.suppress(Unusable):
            async with self._redis.use(key):
                if (renewed := list(self.running[key]) if renew else []) or self._ended[key]:
                    await self._update(key, renewed)
                # Those that ended meanwhile may just have been put back.
                for claim in renewed:
                    if claim not in self.running[key]:
                        self._ended[key].setdefault(claim, 0)

    async def _update(self, key: str, running: list[Claim]) -> _Use:
        """Tell Redis of these, and of what has ended."""
        ended, self._ended[key] = self._ended[key], {}
        limits = [each.quota.tokens_per_minute for each in ended if each.quota.tokens_per_minute]
        limit, used = (limits[-1], sum(ended.values())) if limits else (0, 0)
        names = [f"tokenweir:{part}/{key}" for part in ("requests", "reserved", "debt")]
        changes = [(each.id, each.tokens) for each in running] + [(each.id, -1) for each in ended]
        values = [time.time(), _MINUTE, _HOLD_SECONDS, limit, used, *itertools.chain(*changes)]
        try:
            count, reserved, owed, since = await self._redis.client.eval(
                _UPDATE, 3, *names, *values
            )
        except BaseException:
            self._ended[key] = ended | self._ended[key]
            raise
        return _Use(count, int(reserved or 0), Debt(int(float(owed or 0)), float(since or 0)))

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_HOLD_SECONDS / 3)
            for key in list(self.running):
                if self.running[key] or self._ended[key]:
                    await self._catch_up(key, renew=True)


def _over_in_tokens(claim: Claim, use: _Use) -> Reject | None:
    """A request's own size never refuses it, or a large one could never run."""
    if not (limit := claim.quota.tokens_per_minute):
        return None
    debt = use.debt.at(now := time.time(), limit)
    if debt.tokens + use.reserved - claim.tokens < limit:
        return None
    paid_at = debt.since + debt.tokens // limit * _MINUTE
    return _over(claim.key, f"{limit} tokens a minute", paid_at - now)


def _over(key: str, limit: str, seconds: float) -> Reject:
    wait = max(1, math.ceil(seconds))
    message = f"The key {key} is at its limit of {limit}; try again in {wait} s."
    return Reject(message, 429, code="rate_limit_exceeded", headers={"Retry-After": str(wait)})
