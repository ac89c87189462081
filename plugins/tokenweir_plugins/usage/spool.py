"""A local file for what a lost database cannot take or tell: rows, and what budgets have used."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from tokenweir_plugins.usage.connections import Sqlite
from tokenweir_plugins.usage.database import FORMAT, Row

# 1 GiB, which is some millions of rows.
_MOST_PAGES = 2**18
_LONGEST_PERIOD = 32 * 86400
# A newer release's rows are in a table of their own, where they wait for it to come back.
_BATCHES = f"batches_{FORMAT}"
_TABLES = (
    f"{_BATCHES} (number INTEGER PRIMARY KEY AUTOINCREMENT, batch BLOB NOT NULL)",
    "spent (name TEXT PRIMARY KEY, amount REAL NOT NULL, noted REAL NOT NULL)",
)
_NOTE = """INSERT INTO spent VALUES (?, ?, ?)
    ON CONFLICT (name) DO UPDATE SET amount = MAX(amount, excluded.amount)"""


class Spool:
    """Workers share the file, which is made when it is first needed. Each call blocks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: Sqlite | None = None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Sqlite]:
        try:
            if self._file is None or self._file.is_stale():
                self.close()
                self._file = file = Sqlite(self.path)
                file.run("PRAGMA auto_vacuum = FULL")
                file.run(f"PRAGMA max_page_count = {_MOST_PAGES}")
                with file.transaction():
                    for table in _TABLES:
                        file.run(f"CREATE TABLE IF NOT EXISTS {table}")
            yield self._file
        except sqlite3.Error:
            self.close()
            raise

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def add(self, batch: Sequence[Row]) -> None:
        with self._opened() as file:
            file.insert(_BATCHES, [(None, msgspec.msgpack.encode(batch))])

    def oldest(self) -> tuple[int, list[Row]] | None:
        for number, data in self._read(f"SELECT * FROM {_BATCHES} ORDER BY number LIMIT 1"):
            return int(number), msgspec.msgpack.decode(data, type=list[Row])
        return None

    def remove(self, number: int) -> None:
        with self._opened() as file:
            file.run(f"DELETE FROM {_BATCHES} WHERE number = ?", [number])

    def note_spent(self, amounts: Mapping[str, float]) -> None:
        with self._opened() as file, file.transaction():
            file.run("DELETE FROM spent WHERE noted < ?", [time.time() - _LONGEST_PERIOD])
            for name, amount in amounts.items():
                file.run(_NOTE, [name, amount, time.time()])

    def spent(self) -> dict[str, float]:
        return dict(self._read("SELECT name, amount FROM spent"))

    def _read(self, sql: str) -> list[Any]:
        if not self.path.exists():
            return []
        with self._opened() as file:
            return file.run(sql)
