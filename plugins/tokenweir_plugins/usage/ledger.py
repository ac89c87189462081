"""Get rows into the database without holding up a request, whatever state the database is in.

Rows gather in memory and leave in batches. A batch that the database does not take at once goes to
the spool, and from there to the database when it is back.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import errno
import hashlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tokenweir import counter
from tokenweir_plugins.usage.connections import Address
from tokenweir_plugins.usage.database import Database, NewerFormat, Row
from tokenweir_plugins.usage.spool import Spool

log = logging.getLogger("tokenweir")
T = TypeVar("T")
# With the pause between flushes this is under a second, the most that a kill may lose.
_WRITE_PATIENCE = 0.5
PATIENCE = 3.0
MOST_IN_MEMORY = 100_000
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)
_UNUSABLE = ("SQLITE_NOTADB", "SQLITE_READONLY", "SQLITE_READONLY_DIRECTORY")


class Blocking:
    """Runs calls one at a time, on daemon threads so that a hung database cannot delay an exit."""

    def __init__(self) -> None:
        self._turn = threading.Lock()

    async def run(self, patience: float, call: Callable[..., T], *arguments: Any) -> T:
        """After `patience`, a call that has begun runs on unseen."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()

        def work() -> None:
            if self._turn.acquire(timeout=patience):
                try:
                    if result.set_running_or_notify_cancel():
                        result.set_result(call(*arguments))
                except Exception as error:
                    result.set_exception(error)
                finally:
                    self._turn.release()

        threading.Thread(target=work, name="usage", daemon=True).start()
        async with asyncio.timeout(patience):
            return await asyncio.wrap_future(result)


class Ledger:
    def __init__(self, address: Address, folder: Path) -> None:
        self.address = address
        self.name = hashlib.sha256(str(address).encode()).hexdigest()[:8]
        self.database, self.for_database = Database(address, is_writing=True), Blocking()
        self.spool, self.for_spool = Spool(folder / f"usage-unsent-{self.name}.db"), Blocking()
        #: Whether batches go straight to the database.
        self.is_up = False
        self._rows: list[Row] = []
        self._batches: collections.deque[list[Row]] = collections.deque()
        self._room = MOST_IN_MEMORY
        self._troubles: set[str] = set()
        self._lost = counter("usage_rows_lost_total", "Rows of usage that found no room.")
        self._failures = counter("usage_failures_total", "Failed uses of the usage database.")

    async def open(self) -> None:
        """Raises for what waiting will not cure."""
        if (path := self.address.path) and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{path} must be a file in a folder that exists")
        try:
            await self.for_database.run(PATIENCE, self.database.connect)
            self.is_up = True
        except Exception as error:
            reason = getattr(error, "sqlite_errorname", "")
            is_refused = getattr(error, "errno", None) in _NOT_ALLOWED or reason in _UNUSABLE
            if is_refused or isinstance(error, NewerFormat):
                await self.close()
                raise ValueError(f"cannot use {self.address}: {error}") from None
            if reason != "SQLITE_BUSY":  # Workers that start together meet here.
                self.note_failure(error)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.catch_up(), 1)

    def add(self, row: Row) -> None:
        if self._room > 0:
            self._room -= 1
            self._rows.append(row)
        else:
            self._lost.inc()
            self._complain("memory", "usage: the buffer is full, so rows are being lost")

    def add_alone(self, row: Row) -> None:
        self.end_batch()
        self.add(row)
        self.end_batch()

    def end_batch(self) -> None:
        if self._rows:
            self._batches.append(self._rows)
            self._rows = []

    async def flush(self) -> None:
        while self._batches and (await self._write() or await self._set_aside()):
            self._room += len(self._batches.popleft())

    async def _write(self) -> bool:
        if self.is_up:
            try:
                await self.for_database.run(_WRITE_PATIENCE, self.database.add, self._batches[0])
                return True
            except TimeoutError:
                self.is_up = False  # It may only be slow. `catch_up` has more patience.
            except Exception as error:
                self.note_failure(error)
        return False

    async def _set_aside(self) -> bool:
        try:
            await self.for_spool.run(PATIENCE, self.spool.add, self._batches[0])
        except Exception as error:
            self.note_spool_failure(error)
            return False
        self._troubles.discard("spool")
        return True

    async def catch_up(self) -> None:
        """Send what is in the spool, whichever worker or earlier run left it there."""
        try:
            while oldest := await self._oldest():
                await self.for_database.run(PATIENCE, self.database.add, oldest[1])
                self.is_up = True
                await self.for_spool.run(PATIENCE, self.spool.remove, oldest[0])
            if not self.is_up and self._batches:
                await self.for_database.run(PATIENCE, self.database.add, self._batches[0])
            elif not self.is_up:
                await self.for_database.run(PATIENCE, self.database.connect)
        except Exception as error:
            return self.note_failure(error)
        self.is_up = True
        if "database" in self._troubles:
            self._troubles.clear()
            log.info("usage: %s is back, and has the rows that waited", self.address)
        return None

    async def _oldest(self) -> tuple[int, list[Row]] | None:
        try:
            is_there = self.spool.path.exists()
            return await self.for_spool.run(PATIENCE, self.spool.oldest) if is_there else None
        except Exception as error:
            self.note_spool_failure(error)
            return None

    def note_failure(self, error: Exception) -> None:
        self.is_up = False
        self._failures.inc()
        waiting = f"Traffic goes on, and rows wait in {self.spool.path}"
        self._complain("database", f"usage: cannot use {self.address}: {said(error)}. {waiting}")

    def note_spool_failure(self, error: Exception) -> None:
        waiting = f"Up to {MOST_IN_MEMORY:,} rows can wait in memory"
        self._complain("spool", f"usage: cannot use {self.spool.path}: {said(error)}. {waiting}")

    def _complain(self, about: str, message: str) -> None:
        if about not in self._troubles:
            self._troubles.add(about)
            log.error("%s", message)

    async def close(self) -> None:
        try:
            await self.flush()
            if self._batches or "database" not in self._troubles:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.catch_up(), PATIENCE)
                await self.flush()
        finally:
            if lost := MOST_IN_MEMORY - self._room:
                log.error("usage: %d rows could be written nowhere, and are lost", lost)
            for runner, each in (self.for_database, self.database), (self.for_spool, self.spool):
                with contextlib.suppress(TimeoutError):
                    await runner.run(_WRITE_PATIENCE, each.close)


def said(error: Exception) -> str:
    return str(error).partition("\n")[0] or "it did not answer in time"
