"""The limits of `RateLimiter`, kept in Redis for several machines.

Each key has one call to Redis under way at a time. Whatever happens meanwhile goes into the next,
so the busier a key is, the fewer calls each of its requests costs.
"""

import asyncio
import collections
import contextlib
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenweir.config.keys import Quota
from tokenweir.hub.rate_limits import MINUTE, Claim, refusal
from tokenweir.hub.redis_pool import RedisPool, Unusable
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject

# How long Redis remembers a running request whose proxy has stopped renewing it.
_HOLD_SECONDS = 30
# For a long outage. Any more are left to expire.
_MOST_ENDED = 10_000
# Redis serves nobody else while it runs a script.
_MOST_CHECKS = 256

# One step, so that copies of the proxy cannot come between its parts. A key has a set of its
# running requests by expiry, a hash of their tokens with the sum of those, its debt, and a list
# of the times of its last minute's requests. A limit of 0 is none.
_UPDATE = """
local running, reserved, debt, recent = unpack(KEYS)
local now = tonumber(ARGV[1])
local minute, hold, limit, used, ended, renewed, checks = unpack(cjson.decode(ARGV[2]))
local function set(id, tokens)
  local change = math.max(tokens, 0) - (redis.call('HGET', reserved, id) or 0)
  if tokens < 0 then
    redis.call('ZREM', running, id)
    redis.call('HDEL', reserved, id)
  else
    redis.call('ZADD', running, now + hold, id)
    redis.call('HSET', reserved, id, tokens)
  end
  return redis.call('HINCRBY', reserved, 'sum', string.format('%d', change))
end
local stored = redis.call('HMGET', debt, 'tokens', 'since')
local owed, since = tonumber(stored[1] or 0), tonumber(stored[2] or 0)
local function debt_now(limit)
  local minutes = math.max(0, math.floor((now - since) / minute))
  local left = owed - minutes * limit
  if left > 0 then return left, since + minutes * minute end
  return 0, now
end
local function check(id, tokens, is_held, at_once, tokens_limit, requests_limit)
  local sum = is_held and set(id, tokens)
  if at_once > 0 and redis.call('ZCARD', running) > at_once then return 'max_concurrent 1' end
  if tokens_limit > 0 then
    local left, from = debt_now(tokens_limit)
    if left + sum - tokens >= tokens_limit then
      return 'tokens_per_minute ' .. (from + math.floor(left / tokens_limit) * minute - now)
    end
  end
  if requests_limit > 0 then
    local over = redis.call('LLEN', recent) - requests_limit
    if over >= 0 then
      return 'requests_per_minute ' .. (redis.call('LINDEX', recent, over) + minute - now)
    end
    redis.call('RPUSH', recent, ARGV[1])
    redis.call('EXPIRE', recent, minute)
  end
  return ''
end

for _, each in ipairs(renewed) do set(each[1], each[2]) end
for _, id in ipairs(ended) do set(id, -1) end
for _, id in ipairs(redis.call('ZRANGEBYSCORE', running, 0, now)) do set(id, -1) end
while tonumber(redis.call('LINDEX', recent, 0) or now) <= now - minute do
  redis.call('LPOP', recent)
end
if used > 0 then
  owed, since = debt_now(limit)
  owed = owed + used
  redis.call('HSET', debt, 'tokens', owed, 'since', since)
  redis.call('EXPIRE', debt, math.min(math.ceil((owed / limit + 2) * minute), 2^31))
end
local verdicts = {}
for n, each in ipairs(checks) do
  verdicts[n] = check(unpack(each))
  -- A refused request must not count against the next in this call.
  if verdicts[n] ~= '' then set(each[1], -1) end
end
redis.call('EXPIRE', running, 60)
redis.call('EXPIRE', reserved, 60)
return table.concat(verdicts, ',')
"""


class _Check(NamedTuple):
    claim: Claim
    #: The limits to check it against.
    quota: Quota
    answer: asyncio.Future[Reject | None]

    @property
    def arguments(self) -> tuple[object, ...]:
        claim, quota = self.claim, self.quota
        limits = quota.max_concurrent, quota.tokens_per_minute, quota.requests_per_minute
        return claim.id, claim.tokens, claim.is_held, *(limit or 0 for limit in limits)


@dataclass
class _Account:
    """What Redis holds for one key, and what it has yet to be told."""

    running: set[Claim] = field(default_factory=set)
    #: Requests that are over, which Redis may still hold as running, and their tokens.
    ended: dict[Claim, int] = field(default_factory=dict)
    checks: list[_Check] = field(default_factory=list)
    needs_renewal: bool = False
    telling: asyncio.Task[None] | None = None


class RedisRateLimiter:
    """`open` and `reserve` raise Unusable while Redis is down."""

    def __init__(self, redis: RedisPool) -> None:
        self._redis = redis
        self._script = redis.client.register_script(_UPDATE)
        self._accounts: dict[str, _Account] = collections.defaultdict(_Account)
        self._renewing = asyncio.create_task(self._renew())

    async def open(self, claim: Claim) -> Reject | None:
        return await self._check(claim, claim.quota)

    async def reserve(self, claim: Claim) -> Reject | None:
        return await self._check(claim, Quota(None, claim.quota.tokens_per_minute, None))

    def close(self, claim: Claim, tokens: int) -> None:
        """If Redis cannot be told now, it is told with the key's next request."""
        account = self._accounts[claim.key]
        account.running.discard(claim)
        if claim.is_held and len(account.ended) < _MOST_ENDED:
            account.ended[claim] = tokens if claim.quota.tokens_per_minute else 0
            self._tell(claim.key)

    async def flush(self) -> None:
        """Wait until Redis has been told everything, or has failed."""
        await asyncio.gather(*(each.telling for each in self._accounts.values() if each.telling))

    def disconnect(self) -> None:
        self._renewing.cancel()

    def _check(self, claim: Claim, quota: Quota) -> asyncio.Future[Reject | None]:
        account = self._accounts[claim.key]
        if claim.is_held:
            account.running.add(claim)
        answer: asyncio.Future[Reject | None] = asyncio.get_running_loop().create_future()
        if self._redis.is_down:
            raise Unusable
        account.checks.append(_Check(claim, quota, answer))
        self._tell(claim.key)
        return answer

    def _tell(self, key: str) -> None:
        if (account := self._accounts[key]).telling is None:
            account.telling = asyncio.create_task(self._keep_telling(key, account))

    async def _keep_telling(self, key: str, account: _Account) -> None:
        try:
            with contextlib.suppress(Unusable):
                while account.checks or account.ended or account.needs_renewal:
                    async with self._redis.use(key):
                        await self._update(key, account)
        finally:
            unanswered, account.checks, account.telling = account.checks, [], None
            for check in unanswered:
                if not check.answer.done():
                    check.answer.set_exception(Unusable())

    async def _update(self, key: str, account: _Account) -> None:
        """What it tells Redis leaves the account only once Redis has answered."""
        ended, taken = account.ended.copy(), account.checks[:_MOST_CHECKS]
        # A cancelled one may be among the ended, and must not be put back.
        checks = [check for check in taken if not check.answer.done()]
        renewed = account.running if account.needs_renewal else set()
        # One that waits for its check would count against those before it.
        renewed = renewed and renewed - {check.claim for check in account.checks}
        account.needs_renewal = False
        limits = [each.quota.tokens_per_minute for each in ended if each.quota.tokens_per_minute]
        news = (
            *(MINUTE, _HOLD_SECONDS, limits[-1] if limits else 0, sum(ended.values())),
            [claim.id for claim in ended],
            [(claim.id, claim.tokens) for claim in renewed],
            [check.arguments for check in checks],
        )
        names = [f"tokenweir:{part}/{key}" for part in ("requests", "reserved", "debt", "recent")]
        verdicts: bytes = await self._script(names, (time.time(), jsonio.dumps(news)))
        del account.checks[: len(taken)]
        for claim in ended:
            del account.ended[claim]
        for (claim, _, answer), verdict in zip(checks, verdicts.decode().split(","), strict=False):
            setting, _, seconds = verdict.partition(" ")
            if not answer.done():
                answer.set_result(refusal(claim, setting, float(seconds)) if verdict else None)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_HOLD_SECONDS / 3)
            for key, account in self._accounts.items():
                if account.running or account.ended:
                    account.needs_renewal = True
                    self._tell(key)
