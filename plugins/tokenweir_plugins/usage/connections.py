"""SQLite and PostgreSQL behind the same few calls. Each of them blocks."""

import contextlib
import importlib.util
import itertools
import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

_PATIENCE = 5
# SQLite takes 32,766 values in a statement.
_ROWS_A_STATEMENT = 500
_URL = re.compile(r"[A-Za-z][\w+.-]*://")


class Connection(Protocol):
    #: What follows a CREATE TABLE, to keep the rows in the order of their primary key.
    table_option: str

    def run(self, sql: str, values: Sequence[Any] = ()) -> list[Any]: ...
    def insert(self, table: str, rows: Sequence[Sequence[Any]]) -> None: ...
    def has_table(self, name: str) -> bool: ...
    def transaction(self, is_exclusive: bool = False) -> contextlib.AbstractContextManager[Any]: ...
    def is_stale(self) -> bool: ...
    def close(self) -> None: ...


class Address:
    """Where a database is. `str()` of it holds no password."""

    def __init__(self, text: str, folder: Path) -> None:
        """No error here quotes `text`."""
        self.path: Path | None = None
        self._settings: dict[str, Any] = {}
        if text.startswith(("postgresql://", "postgres://")):
            self._settings = settings = _postgres_settings(text)
            port = f":{settings['port']}" if "port" in settings else ""
            self._name = f"postgresql://{settings.get('host', '')}{port}/"
            self._name += settings.get("dbname", "")
        elif _URL.match(text) or text in ("", ":memory:") or "password=" in text:
            raise ValueError("database: must be the path of a file, or start with postgresql://")
        else:
            self.path = (folder / Path(text).expanduser()).resolve()
            self._name = str(self.path)
        #: The same for two addresses only if they reach the same tables in the same way.
        self.identity = (self._name, *sorted(self._settings.items()))

    def __str__(self) -> str:
        return self._name

    def connect(self, is_writing: bool) -> Connection:
        return Sqlite(self.path, is_writing) if self.path else Postgres(self._settings)


def _postgres_settings(url: str) -> dict[str, Any]:
    if not importlib.util.find_spec("psycopg"):
        raise ValueError(
            "database: needs the `postgres` extra; in a clone: pip install '.[postgres]'"
        )
    import psycopg.conninfo

    # With a bare @ or / in it, a part of the password would be taken for the host, and logged.
    if re.fullmatch(r"\w+://([^@/]*@)?[^@?]*(\?[^@]*)?", url):
        with contextlib.suppress(psycopg.Error, UnicodeError):
            return dict(psycopg.conninfo.conninfo_to_dict(url))
    example = "postgresql://USER:PASSWORD@localhost/tokenweir, with the password percent-encoded"
    raise ValueError(f"database: must be a URL such as {example}")


class Sqlite:
    table_option = "WITHOUT ROWID"

    def __init__(self, path: Path, is_writing: bool = True) -> None:
        if is_writing:
            # SQLite would let every user read it. Its journal gets the same permissions.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        self._path, self._file = path, path.stat()
        self._database = sqlite3.connect(
            f"{path.as_uri()}?mode={'rw' if is_writing else 'ro'}",
            _PATIENCE,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )

    def run(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        return self._database.execute(sql, values).fetchall()

    def insert(self, table: str, rows: Sequence[Sequence[Any]]) -> None:
        """Many rows in a statement, since each statement has to take the GIL back."""
        for start in range(0, len(rows), _ROWS_A_STATEMENT):
            some = rows[start : start + _ROWS_A_STATEMENT]
            places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            self.run(f"INSERT INTO {table} VALUES {places}", [*itertools.chain(*some)])

    def has_table(self, name: str) -> bool:
        return bool(self.run("SELECT 1 FROM sqlite_master WHERE name = ?", [name]))

    @contextlib.contextmanager
    def transaction(self, is_exclusive: bool = False) -> Iterator[None]:
        # So that readers and writers do not wait for each other, and a commit waits for no disk.
        self.run("PRAGMA journal_mode = WAL")
        self.run("PRAGMA synchronous = NORMAL")
        with self._database:
            self.run("BEGIN IMMEDIATE")
            yield

    def is_stale(self) -> bool:
        """Whether the file was deleted or replaced, so that no one would see what is written."""
        try:
            return not os.path.samestat(self._file, self._path.stat())
        except FileNotFoundError:
            return True

    def close(self) -> None:
        self._database.close()


class Postgres:
    table_option = ""

    def __init__(self, settings: dict[str, Any]) -> None:
        import psycopg

        usual: dict[str, Any] = {"application_name": "tokenweir", "connect_timeout": _PATIENCE}
        usual |= {"keepalives_idle": _PATIENCE, "keepalives_interval": 1}
        usual |= {"tcp_user_timeout": 2000 * _PATIENCE, "client_encoding": "UTF8"}
        # No prepared statements, which a pooler such as PgBouncer may not keep.
        self._database = psycopg.connect(
            autocommit=True, prepare_threshold=None, **usual | settings
        )

    def run(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        cursor = self._database.execute(sql.replace("?", "%s"), values)
        return cursor.fetchall() if cursor.description else []

    def insert(self, table: str, rows: Sequence[Sequence[Any]]) -> None:
        with self._database.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def has_table(self, name: str) -> bool:
        found = "SELECT 1 FROM pg_tables WHERE tablename = ?"
        return bool(self.run(f"{found} AND schemaname = ANY(current_schemas(false))", [name]))

    @contextlib.contextmanager
    def transaction(self, is_exclusive: bool = False) -> Iterator[None]:
        with self._database.transaction():
            # The second ends the locks of a proxy that has vanished in mid-transaction.
            limits = ("statement_timeout", "idle_in_transaction_session_timeout")
            self.run(";".join(f"SET LOCAL {each} = '{2 * _PATIENCE}s'" for each in limits))
            if is_exclusive:
                self.run("SELECT pg_advisory_xact_lock(hashtext('tokenweir usage'))")
            yield

    def is_stale(self) -> bool:
        return self._database.closed

    def close(self) -> None:
        self._database.close()
