"""What each key has spent in the present period, and whether it may spend more.

The plugin's store has two counters for a budget, which all workers share: what finished requests
used, and what running ones may yet use. The database knows more than the first after a restart, or
when other machines write to it, and each worker keeps that difference as an offset.
"""

import asyncio
import collections
import contextlib
import datetime
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tokenweir import Reject, Store
from tokenweir_plugins.usage.database import Totals
from tokenweir_plugins.usage.options import Per, period_at

Unit = Literal["tokens", "cost"]
#: How long a request waits for others to end, when they might use up the budget.
EDGE_PATIENCE = 10.0
# A hold is forgotten after one or two of these, so a killed worker's do not last the period.
_HOLD_SPAN = 300
# A worker spends up to this share of what is left before it tells the others.
_UNTOLD_SHARE = 1 / 256
# Sums of floats that should come to nothing may not quite do so.
_DUST = 1e-9
_DAY = 86400


class Meter:
    """One key's spending in one unit and one period, as this worker knows it."""

    def __init__(self, ledger: str, key: str, unit: Unit, period: tuple[int, int]) -> None:
        self.key, self.unit, self.period = key, unit, period
        self.name = f"{ledger}/{unit}/{period[0]}-{period[1]}/{key}"
        self._lifetime = period[1] - period[0] + _DAY
        self.offset = 0.0
        self._differences: collections.deque[float] = collections.deque(maxlen=10)
        #: Whether the offset has been worked out, or at least tried for.
        self.is_ready = asyncio.Event()
        #: Whether a request has come since the database was last asked.
        self.is_wanted = True
        self.checked_at = -math.inf
        self.counted = 0.0
        #: Used, and held for running requests, here and not yet in the store.
        self.untold_use = self.untold_holds = 0.0

    @property
    def spent(self) -> float:
        return self.counted + self.offset + self.untold_use

    def part_of(self, totals: Totals) -> float:
        return totals.cost if self.unit == "cost" else totals.input_tokens + totals.output_tokens

    async def tell(self, store: Store) -> None:
        """Add this worker's use to the store, and learn the others'."""
        amount, self.untold_use = self.untold_use, 0.0
        self.counted += amount
        self.counted = await store.incr(f"used/{self.name}", amount, self._lifetime)

    async def learn(self, recorded: float, is_current: bool, store: Store) -> None:
        """Use reaches the store before the database, so a large difference is the truer one.

        For the same reason, a worker that comes later would find too small a difference. It starts
        from the offset that the others have.
        """
        name, before, is_new = f"offset/{self.name}", self.offset, not self._differences
        difference = max(0.0, recorded - self.counted)
        self._differences.append(difference if is_current else max(difference, self.offset))
        self.offset = max(self._differences)
        with contextlib.suppress(Reject):  # Redis is down.
            if is_new:
                self._differences.append(before := await store.get(name) or 0.0)
                self.offset = max(self._differences)
            if self.offset != before:
                await store.set(name, self.offset, self._lifetime)


@dataclass(slots=True)
class Limit:
    per: Per
    unit: Unit
    amount: float
    zone: datetime.tzinfo
    _period: tuple[int, int] = field(default=(0, 0), compare=False)

    def period(self) -> tuple[int, int]:
        """The present one by the clock, which may be set back as well as forward."""
        if not self._period[0] <= (now := time.time()) < self._period[1]:
            self._period = period_at(now, self.per, self.zone)
        return self._period

    def __str__(self) -> str:
        unit = "tokens" if self.unit == "tokens" else "in cost"
        return f"{self.amount:,.15g} {unit} a {self.per}"

    def renewal(self, meter: Meter) -> str:
        return datetime.datetime.fromtimestamp(meter.period[1], self.zone).isoformat()

    def check(self, meter: Meter) -> None:
        if meter.spent >= self.amount - _DUST:
            message = f"The key {meter.key} has used its budget of {self}."
            wait = max(1, math.ceil(meter.period[1] - time.time()))
            raise Reject(
                f"{message} It renews at {self.renewal(meter)}.",
                429,
                code="budget_exceeded",
                # OpenAI's and Anthropic's clients would otherwise try again at once.
                headers={"Retry-After": str(wait), "X-Should-Retry": "false"},
            )


class Hold:
    """The most that a running request is expected to use, which counts until it has ended."""

    __slots__ = ("_counter", "_family", "_is_untold", "amount", "meter")

    def __init__(self, meter: Meter, amount: float, family: set["Hold"]) -> None:
        """`family` has the granted holds of one client's request and its further requests."""
        self.meter, self.amount, self._family = meter, amount, family
        self._counter: str | None = None
        self._is_untold = False

    def take_quietly(self, limit: Limit) -> bool:
        """Far from the limit, a request costs no call to the store."""
        meter = self.meter
        untold = meter.untold_use + meter.untold_holds + self.amount
        if untold < (limit.amount - meter.spent) * _UNTOLD_SHARE:
            meter.untold_holds += self.amount
            self._is_untold = True
            self._family.add(self)
        return self._is_untold

    async def take(self, limit: Limit, store: Store, is_covered: Callable[[], bool]) -> None:
        """Wait for room, or until `is_covered` says that another hold stands for this one."""
        meter, pause, began = self.meter, 0.01, time.monotonic()
        while True:
            limit.check(meter)
            span, own = int(time.time() // _HOLD_SPAN), self._family.copy()
            # Noted first, so that it is released if the client hangs up during the call.
            self._counter = f"held/{span}/{meter.name}"
            held = await store.incr(self._counter, self.amount, 3 * _HOLD_SPAN) - self.amount
            held += await store.incr(f"held/{span - 1}/{meter.name}", 0, _HOLD_SPAN)
            # After the holds, since a request that ends adds its use before it drops its hold.
            await meter.tell(store)
            limit.check(meter)
            # A client's request does not wait for itself, however many further ones it makes.
            held -= sum(each.amount for each in own & self._family)
            if meter.spent + held + meter.untold_holds < limit.amount:
                self._family.add(self)
                return
            await self.release(store)
            if is_covered():
                return
            if time.monotonic() > began + EDGE_PATIENCE:
                message = (
                    f"The running requests of the key {meter.key} may use the rest of its budget "
                    f"of {limit}, which renews at {limit.renewal(meter)}. Try again when they end."
                )
                raise Reject(message, 429, code="budget_reserved", headers={"Retry-After": "1"})
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, 0.5)

    def release_quietly(self) -> bool:
        """Whether nothing is left for `release` to do."""
        self._family.discard(self)
        if self._is_untold:
            self._is_untold = False
            self.meter.untold_holds -= self.amount
        return self._counter is None

    async def release(self, store: Store) -> None:
        if (counter := self._counter) is not None:
            self._counter = None
            await store.incr(counter, -self.amount, 3 * _HOLD_SPAN)
