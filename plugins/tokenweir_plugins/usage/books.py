"""One process's state for one database. Entries of the config share it, and reloads keep it."""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import ClassVar

from tokenweir import Store
from tokenweir_plugins.usage.budgets import Hold, Limit, Meter
from tokenweir_plugins.usage.connections import Address
from tokenweir_plugins.usage.database import Row
from tokenweir_plugins.usage.ledger import Ledger

log = logging.getLogger("tokenweir")
FLUSH_EVERY, SYNC_EVERY = 0.25, 1.0
#: A meter that has not been checked against the database for so long is checked before it is used.
_STALE_AFTER = 5.0
MOST_MODELS_A_DAY = 500
_PATIENCE, _STORE_PATIENCE = 1.0, 0.2


class Books:
    _open: ClassVar[dict[object, "Books"]] = {}
    store: Store

    def __init__(self, address: Address, folder: Path, name: object) -> None:
        self.ledger = Ledger(address, folder)
        #: The holds of background responses that have ended, for the next sync to release.
        self.released: list[Hold] = []
        #: What gives a key's limits, for each entry of the config that is starting.
        self.starting: list[Callable[[str], list[Limit] | None]] = []
        self._name, self._users = name, 0
        self._meters: dict[str, list[Meter]] = {}
        self._day = 0
        self._models: dict[str, set[str]] = {}
        self._noted: dict[str, float] = {}
        self._wanted = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @classmethod
    async def open(cls, address: Address, folder: Path, store: Store) -> "Books":
        name = (asyncio.get_running_loop(), address.identity)
        if (self := cls._open.get(name)) is None:
            self = cls(address, folder, name)
            await self.ledger.open()
            cls._open[name] = self
            jobs = [
                _repeat(self._flush, lambda: asyncio.sleep(FLUSH_EVERY)),
                _repeat(self.ledger.catch_up, lambda: asyncio.sleep(SYNC_EVERY)),
                _repeat(self._sync, self._until_wanted),
            ]
            self._tasks = [asyncio.create_task(job) for job in jobs]
        self.store = store
        self._users += 1
        return self

    async def close(self) -> None:
        self._users -= 1
        if self._users:
            return
        del self._open[self._name]
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        try:
            await self._flush()
            await self._note_spent()
        finally:
            await self.ledger.close()

    def meter(self, key: str, limit: Limit) -> Meter:
        """Wait for its `is_ready` before judging by it."""
        period = limit.period()
        meters = self._meters.setdefault(key, [])
        for meter in meters:
            if meter.unit == limit.unit and meter.period == period:
                break
        else:
            meters.append(meter := Meter(self.ledger.name, key, limit.unit, period))
        meter.is_wanted = True
        if time.monotonic() > meter.checked_at + _STALE_AFTER:
            meter.is_ready.clear()
            self._wanted.set()
        return meter

    def model_name(self, key: str, model: str) -> str:
        """Clients choose the names, and too many would swell the totals that all keys read."""
        if (day := int(time.time() // 86400)) != self._day:
            self._day, self._models = day, collections.defaultdict(set)
        if len(models := self._models[key]) < MOST_MODELS_A_DAY:
            models.add(model)
        return model if model in models else "(other)"

    def record(self, row: Row) -> None:
        self.ledger.add(row)
        self._count(row, 1)

    def record_background(self, row: Row, replaced: Row | None = None) -> None:
        self.ledger.add_alone(row)
        self._count(row, 1)
        if replaced:
            self._count(replaced, -1)

    def _count(self, row: Row, sign: int) -> None:
        for meter in self._meters.get(row.key_name, ()):
            if meter.period[0] <= row.time_ms / 1000 < meter.period[1]:
                tokens = row.input_tokens + row.output_tokens
                meter.untold_use += sign * (tokens if meter.unit == "tokens" else row.cost or 0)

    @property
    def _every_meter(self) -> list[Meter]:
        return [meter for meters in self._meters.values() for meter in meters]

    async def _flush(self) -> None:
        """The store first. Use that it lacks is taken for another machine's, and counted twice."""
        self.ledger.end_batch()
        if untold := [meter.tell(self.store) for meter in self._every_meter if meter.untold_use]:
            await asyncio.wait([asyncio.gather(*untold)], timeout=_STORE_PATIENCE)
        await self.ledger.flush()

    async def _until_wanted(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._wanted.wait(), SYNC_EVERY)
        self._wanted.clear()

    async def _sync(self) -> None:
        for meters in self._meters.values():
            meters[:] = [each for each in meters if each.period[1] > time.time() - 86400]
        wanted = [meter for meter in self._every_meter if meter.is_wanted]
        try:
            recorded, is_current = await self._recorded(wanted) if wanted else ({}, False)
            await asyncio.gather(*(meter.tell(self.store) for meter in wanted))
            await asyncio.gather(
                *(each.learn(recorded.get(each.name, 0), is_current, self.store) for each in wanted)
            )
        finally:
            for meter in wanted:
                meter.is_wanted, meter.checked_at = False, time.monotonic()
                meter.is_ready.set()
        while self.released:
            await self.released.pop().release(self.store)
        await self._note_spent()

    async def _recorded(self, meters: list[Meter]) -> tuple[dict[str, float], bool]:
        """By the database, and true. While that is lost, as the spool last noted it, and false."""
        ledger = self.ledger

        def read() -> dict[str, float]:
            periods = {meter.period for meter in meters}
            found = {period: ledger.database.totals(*period, ["key_name"]) for period in periods}
            return {
                meter.name: meter.part_of(totals)
                for meter in meters
                if (totals := found[meter.period].get((meter.key,)))
            }

        if ledger.is_up:
            try:
                return await ledger.for_database.run(_PATIENCE, read), True
            except Exception as error:
                ledger.note_failure(error)
        try:
            return await ledger.for_spool.run(_PATIENCE, ledger.spool.spent), False
        except Exception as error:
            ledger.note_spool_failure(error)
            return {}, False

    async def _note_spent(self) -> None:
        """So that budgets hold after a restart that finds the database down."""
        ledger = self.ledger
        if ledger.address.path and ledger.is_up:
            return
        spent = {meter.name: meter.counted + meter.offset for meter in self._every_meter}
        if changed := {name: now for name, now in spent.items() if now > self._noted.get(name, 0)}:
            self._noted = spent
            try:
                await ledger.for_spool.run(_PATIENCE, ledger.spool.note_spent, changed)
            except Exception as error:
                ledger.note_spool_failure(error)


async def _repeat(job: Callable[[], Awaitable[None]], pause: Callable[[], Awaitable[None]]) -> None:
    while True:
        await pause()
        try:
            await job()
        except Exception:
            log.exception("usage: its work in the background failed, and will be tried again")
