"""What each client key has used and is using, in this process's memory."""

import collections
import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from tokenweir.config.keys import Quota
from tokenweir.util.errors import Reject

MINUTE = 60
_UNITS = {
    "max_concurrent": "requests at once",
    "tokens_per_minute": "tokens a minute",
    "requests_per_minute": "requests a minute",
}


@dataclass(eq=False)
class Claim:
    """A running request."""

    id: str
    key: str
    quota: Quota
    #: An estimate, which counts against the key until the real figure is known.
    tokens: int = 0

    @property
    def is_held(self) -> bool:
        """Whether it matters to the key's limits that it is running."""
        return bool(self.quota.max_concurrent or self.quota.tokens_per_minute)


class Debt(NamedTuple):
    """Tokens that a key has used. Each whole minute pays off one minute's limit."""

    tokens: int = 0
    since: float = 0

    def at(self, now: float, limit: int) -> "Debt":
        minutes = max(0, int((now - self.since) // MINUTE))
        left = self.tokens - minutes * limit
        return Debt(left, self.since + minutes * MINUTE) if left > 0 else Debt(0, now)


class RateLimiter:
    def __init__(self) -> None:
        #: When each key's requests of the last minute were let in, oldest first.
        self._recent: dict[str, collections.deque[float]] = collections.defaultdict(
            collections.deque
        )
        #: Each key's running requests, with the tokens that they are counted for.
        self._running: dict[str, dict[Claim, int]] = collections.defaultdict(dict)
        self._reserved: collections.Counter[str] = collections.Counter()
        self._debts: dict[str, Debt] = collections.defaultdict(Debt)

    async def open(self, claim: Claim) -> Reject | None:
        """Count the request as running, and say why it is over the quota, if it is."""
        key, quota = claim.key, claim.quota
        if claim.is_held:
            self._hold(claim)
            if quota.max_concurrent and len(self._running[key]) > quota.max_concurrent:
                return refusal(claim, "max_concurrent", 1)
            if over := self._over_in_tokens(claim):
                return over
        if limit := quota.requests_per_minute:
            recent, now = self._recent[key], time.monotonic()
            while recent and recent[0] <= now - MINUTE:
                recent.popleft()
            if len(recent) >= limit:
                return refusal(claim, "requests_per_minute", recent[-limit] + MINUTE - now)
            recent.append(now)
        return None

    async def reserve(self, claim: Claim) -> Reject | None:
        """As `open`, once the request has been read and `claim.tokens` is known."""
        self._hold(claim)
        return self._over_in_tokens(claim)

    def close(self, claim: Claim, tokens: int) -> None:
        self._reserved[claim.key] -= self._running[claim.key].pop(claim, 0)
        if tokens and (limit := claim.quota.tokens_per_minute):
            debt = self._debts[claim.key].at(time.time(), limit)
            self._debts[claim.key] = Debt(debt.tokens + tokens, debt.since)

    def _hold(self, claim: Claim) -> None:
        running = self._running[claim.key]
        self._reserved[claim.key] += claim.tokens - running.get(claim, 0)
        running[claim] = claim.tokens

    def _over_in_tokens(self, claim: Claim) -> Reject | None:
        """A request's own size never refuses it, or a large one could never run."""
        if not (limit := claim.quota.tokens_per_minute):
            return None
        debt = self._debts[claim.key].at(now := time.time(), limit)
        if debt.tokens + self._reserved[claim.key] - claim.tokens < limit:
            return None
        paid_at = debt.since + debt.tokens // limit * MINUTE
        return refusal(claim, "tokens_per_minute", paid_at - now)


def refusal(claim: Claim, setting: str, seconds: float) -> Reject:
    wait, limit = max(1, math.ceil(seconds)), f"{getattr(claim.quota, setting)} {_UNITS[setting]}"
    message = f"The key {claim.key} is at its limit of {limit}; try again in {wait} s."
    return Reject(message, 429, code="rate_limit_exceeded", headers={"Retry-After": str(wait)})
