"""Record what each request used, and hold keys to budgets."""

import asyncio
import datetime
import functools
import logging
import time
import zoneinfo
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenweir import Charge, ConfigPath, Exchange, KeyName, Reject, Reply, Store, hookimpl
from tokenweir_plugins.usage.books import Books
from tokenweir_plugins.usage.budgets import Hold, Limit, Meter
from tokenweir_plugins.usage.connections import Address
from tokenweir_plugins.usage.database import UNFINISHED, Row
from tokenweir_plugins.usage.options import Budget, Price, for_name
from tokenweir_plugins.usage.page import Page

log = logging.getLogger("tokenweir")
#: What a request with no limit on its output is expected to generate, at most.
_UNLIMITED_OUTPUT = 4096
_LONGEST_NAME = 200
# So that a server's wild count cannot overflow a sum.
_MOST_TOKENS = 10**10
_REMEMBERED = 1024
_FREE_OR_OTHER = ("models", "tokenize", "other")


@dataclass(slots=True)
class _Tab:
    """One request's notes, shared by the entries in its chain that have the same database."""

    #: As the request was routed. A backend may be sent another name.
    model: str
    holds: list[Hold] = field(default_factory=list)
    price: Price | None = None
    is_recorded: bool = False


@dataclass
class Usage:
    """Record each request's tokens and cost in a database, and hold keys to budgets."""

    database: str = field(default="usage.db", repr=False)
    prices: dict[str, Price] = field(default_factory=dict)
    budgets: dict[KeyName, list[Budget]] = field(default_factory=dict)
    timezone: str = "UTC"
    folder: ConfigPath = Path()

    def __post_init__(self) -> None:
        self.address = Address(self.database, self.folder)
        self.zone = _zone(self.timezone)
        limits = {
            name: [
                Limit(budget.per, unit, amount, self.zone)
                for budget in budgets
                for unit, amount in budget.limits.items()
            ]
            for name, budgets in self.budgets.items()
        }
        if not self.prices and any(each.unit == "cost" for of in limits.values() for each in of):
            raise ValueError("budgets: a budget of `cost` needs `prices`")
        remembering = functools.lru_cache(_REMEMBERED)
        self._limits_of = remembering(functools.partial(for_name, limits))
        self._price_of = remembering(functools.partial(for_name, self.prices))
        self._has_warned = False

    @hookimpl
    async def on_startup(self, store: Store) -> None:
        self._books = await Books.open(self.address, self.folder, store)
        self._books.starting.append(self._limits_of)
        self._page = Page(self.address, self.zone)

    @hookimpl
    def register_routes(self) -> dict[str, Callable[[Exchange], Awaitable[Reply]]]:
        # All entries have started by now. The first serves the page, with the budgets of them all.
        self._all_limits, self._books.starting = self._books.starting, []
        return {"GET /usage": self._own_usage, "GET /v1/usage": self._own_usage}

    @hookimpl(trylast=True)
    def on_request(self, exchange: Exchange) -> Coroutine[Any, Any, None] | None:
        return self._open_tab(exchange) if exchange.endpoint not in _FREE_OR_OTHER else None

    @hookimpl
    def on_forward(self, exchange: Exchange) -> Coroutine[Any, Any, None] | None:
        # Only now, since another path may be a plugin's own page, which costs nothing.
        is_other = exchange.endpoint == "other" and _may_cost(exchange)
        return self._open_tab(exchange) if is_other else None

    def _open_tab(self, exchange: Exchange) -> Coroutine[Any, Any, None] | None:
        tab = exchange.state.setdefault(self._books, _Tab(_model_of(exchange)))
        tab.price = self._price_of(tab.model) or tab.price
        if not self.budgets:
            return None
        if exchange.key_name is None and not self._has_warned:
            self._has_warned = True
            log.warning("usage: a request has no key, so no budget applies; add `keys:`")
        if not (key := exchange.key_name) or not (limits := self._limits_of(key)):
            return None
        # So that a client that hangs up is charged by the server's own count.
        exchange.running_usage = True
        return self._admit(exchange, _storable(key), limits, tab)

    async def _admit(self, exchange: Exchange, key: str, limits: list[Limit], tab: _Tab) -> None:
        books, most = self._books, Charge.at_most(exchange, _UNLIMITED_OUTPUT)
        most.output_tokens = min(most.output_tokens, _MOST_TOKENS)
        root = exchange
        while root.parent:
            root = root.parent
        for limit in limits:
            if limit.unit == "tokens":
                amount: float = most.input_tokens + most.output_tokens
            elif tab.price:
                amount = tab.price.of(most)
            else:
                # Many servers answer to any name, so an unpriced one would be a way round.
                model = tab.model
                message = f"This key has a budget in cost, and the model {model!r} has no price."
                raise Reject(message, 403, "model", "model_not_priced")
            meter = books.meter(key, limit)
            await meter.is_ready.wait()
            if self._is_held(exchange, meter):
                limit.check(meter)
                continue
            family = root.state.setdefault(meter, set())
            tab.holds.append(hold := Hold(meter, min(amount, limit.amount), family))
            if not hold.take_quietly(limit):
                is_covered = functools.partial(self._is_held, exchange.parent, meter)
                await hold.take(limit, books.store, is_covered)

    def _is_held(self, exchange: Exchange | None, meter: Meter) -> bool:
        """A further request must not wait for the request that is waiting for it."""
        while exchange:
            tab = exchange.state.get(self._books)
            if tab and any(hold.meter is meter for hold in tab.holds):
                return True
            exchange = exchange.parent
        return False

    @hookimpl(tryfirst=True)
    def on_finish(self, exchange: Exchange) -> Awaitable[None] | None:
        if (tab := exchange.state.get(self._books)) is None:
            # Strangers must not be able to fill the disk.
            is_stranger = exchange.key_name is None and exchange.status in (401, 403)
            if is_stranger or not _may_cost(exchange):
                return None
            tab = exchange.state[self._books] = _Tab(_model_of(exchange))
        if tab.is_recorded or "dry_run" in exchange.state:
            return None
        tab.is_recorded = True
        price = tab.price or self._price_of(tab.model)
        key = _storable(exchange.key_name or "")
        about = (
            exchange.id,
            key,
            self._books.model_name(key, tab.model),
            _storable(exchange.backend.name) if exchange.backend else "",
            exchange.client_endpoint,
            exchange.parent.id if exchange.parent else None,
            exchange.outcome,
            exchange.status,
            int(exchange.stats.duration * 1000),
        )
        charge = Charge.of(exchange)
        if charge.final is not None:
            self._record_later(about, price, charge, tab.holds)
            return None
        self._books.record(_row(about, price, charge))
        told = [hold for hold in tab.holds if not hold.release_quietly()]
        return self._release(told) if told else None

    def _record_later(
        self, about: tuple[Any, ...], price: Price | None, known: Charge, holds: list[Hold]
    ) -> None:
        """It gets a row at once, which a kill cannot lose, and its true counts when it ends."""
        books, row = self._books, _row(about, price, known)
        books.record_background(unfinished := row._replace(outcome=UNFINISHED, estimated=1))

        def record(final: asyncio.Future[Charge]) -> None:
            whole = row if final.cancelled() else _row(about, price, final.result())
            books.record_background(whole._replace(time_ms=row.time_ms), unfinished)
            books.released += [hold for hold in holds if not hold.release_quietly()]

        assert known.final is not None
        known.final.add_done_callback(record)

    async def _release(self, holds: list[Hold]) -> None:
        for hold in holds:
            await hold.meter.tell(self._books.store)
            await hold.release(self._books.store)

    async def _own_usage(self, exchange: Exchange) -> Reply:
        found, key = await self._page.read(exchange), _storable(exchange.key_name or "")
        found["budgets"] = []
        limits = [each for of in self._all_limits for each in (key and of(key)) or ()]
        for limit in (each for n, each in enumerate(limits) if each not in limits[:n]):
            meter = self._books.meter(key, limit)
            await meter.is_ready.wait()
            await meter.tell(self._books.store)
            used = round(meter.spent, 9) if limit.unit == "cost" else round(meter.spent)
            found["budgets"].append(
                {
                    "per": limit.per,
                    "unit": limit.unit,
                    "limit": limit.amount,
                    "used": used,
                    "renews": limit.renewal(meter),
                }
            )
        return Reply(found, headers={"Cache-Control": "no-store"})

    @hookimpl
    async def on_shutdown(self) -> None:
        if self._limits_of in self._books.starting:  # Its config failed to start.
            self._books.starting.remove(self._limits_of)
        await asyncio.gather(self._page.close(), self._books.close())


def _zone(name: str) -> datetime.tzinfo:
    try:
        # UTC needs no database of zones, which a small container may lack.
        return datetime.UTC if name.upper() == "UTC" else zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"timezone: {name!r} is not a zone such as Europe/Paris") from None


def _may_cost(exchange: Exchange) -> bool:
    """A key that is out of budget can still list models, count tokens and cancel a response."""
    if exchange.endpoint != "other":
        return exchange.endpoint not in _FREE_OR_OTHER
    if exchange.backend is None:
        return False
    if exchange.method in ("GET", "HEAD", "OPTIONS", "DELETE"):
        return "Upgrade" in exchange.headers
    return not ("/responses/" in exchange.path and exchange.path.endswith("/cancel"))


def _model_of(exchange: Exchange) -> str:
    """An upload has no body, and a body that has been sent may have the server's own name."""
    model = exchange.body.get("model") if exchange.backend is None else None
    return _storable(model if type(model) is str else exchange.model or "")


def _storable(name: str) -> str:
    """One NUL or lone surrogate would make the database refuse a whole batch."""
    name = name[:_LONGEST_NAME]
    return name if name.isprintable() else name.encode(errors="replace").decode().replace("\0", "?")


def _row(about: tuple[Any, ...], price: Price | None, charge: Charge) -> Row:
    read, cached, written = charge.input_tokens, charge.cached_tokens, charge.output_tokens
    if read + cached + written > _MOST_TOKENS:
        read, cached, written = (min(each, _MOST_TOKENS) for each in (read, cached, written))
    cost = price.of(charge) if price else None if read or written else 0.0
    now = int(time.time() * 1000)
    return Row._make((now, *about, int(charge.estimated), read, cached, written, cost))
