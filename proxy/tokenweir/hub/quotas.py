"""Hold keys to their quotas: across machines while Redis answers, and on this one otherwise."""

import contextlib
import os

from tokenweir.config.keys import Quota
from tokenweir.hub.lease import Lease
from tokenweir.hub.rate_limits import Claim, RateLimiter
from tokenweir.hub.redis_limits import RedisRateLimiter
from tokenweir.hub.redis_pool import RedisPool, Unusable

# How much the latest reply counts in a key's usual output.
_WEIGHT_OF_LATEST = 0.25


class Quotas:
    def __init__(self) -> None:
        self._here = RateLimiter()
        self._shared: dict[RedisPool, RedisRateLimiter] = {}
        self._claims: dict[str, tuple[Claim, list[RateLimiter | RedisRateLimiter]]] = {}
        self._usual_output: dict[str, float] = {}

    async def admit(self, key: str, quota: Quota, redis: RedisPool | None) -> Lease:
        """The value is for `reserve`. Releasing it takes the input and output tokens used."""
        if redis is not None and redis not in self._shared:
            self._shared[redis] = RedisRateLimiter(redis)
        # Counted here too, so that an outage does not start every key afresh.
        ledgers: list[RateLimiter | RedisRateLimiter]
        ledgers = [self._here] if redis is None else [self._shared[redis], self._here]
        claim = Claim(os.urandom(8).hex(), key, quota)
        self._claims[claim.id] = claim, ledgers

        def release(prompt: int = 0, output: int = 0) -> None:
            del self._claims[claim.id]
            if output:
                usual = self._usual_output.get(key, output)
                self._usual_output[key] = usual + (output - usual) * _WEIGHT_OF_LATEST
            for accounts in ledgers:
                accounts.close(claim, prompt + output)

        try:
            await self._check(claim.id, "open")
        except BaseException:
            release()
            raise
        return Lease(release, claim.id)

    async def reserve(self, id: str, prompt: int, most_output: int | None) -> None:
        """Count the tokens that a request is likely to use. Agents always allow for far more."""
        claim, _ = self._claims[id]
        usual = int(self._usual_output.get(claim.key, 0))
        claim.tokens = prompt + (usual if most_output is None else min(usual, most_output))
        await self._check(id, "reserve")

    async def close(self) -> None:
        for shared in self._shared.values():
            await shared.flush()
            shared.disconnect()

    async def _check(self, id: str, step: str) -> None:
        claim, ledgers = self._claims[id]
        for accounts in ledgers:
            refusal = None
            with contextlib.suppress(Unusable):
                refusal = await getattr(accounts, step)(claim)
            if refusal:
                raise refusal
