"""The stored format: a row for each request, and totals that make reports quick."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenweir_plugins.usage.connections import Address, Connection

#: Raise it with any change to the tables, and teach `_check_format` to upgrade the last one.
FORMAT = 1
#: Totals are kept by the day and by the hour of UTC, so they suit any time zone.
_SPANS = (86400, 3600)
_MILLI = 1000
#: The outcome of a background response, until a row with the same time and id replaces its row.
UNFINISHED = "unfinished"


class Row(NamedTuple):
    #: When the request ended, in Unix time.
    time_ms: int
    id: str
    key_name: str
    model: str
    backend: str
    endpoint: str
    #: The request that a plugin made this one for.
    parent_id: str | None
    outcome: str
    status: int
    duration_ms: int
    estimated: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    #: None if the model has no price.
    cost: float | None


class Totals(NamedTuple):
    requests: int = 0
    errors: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    #: The requests whose tokens `cost` leaves out.
    unpriced: int = 0

    def plus(self, other: Sequence[float]) -> "Totals":
        return Totals(*map(operator.add, self, other))


_TABLES = (
    """usage_requests (
        time_ms BIGINT, id TEXT, key_name TEXT NOT NULL, model TEXT NOT NULL,
        backend TEXT NOT NULL, endpoint TEXT NOT NULL, parent_id TEXT, outcome TEXT NOT NULL,
        status INTEGER NOT NULL, duration_ms BIGINT NOT NULL, estimated SMALLINT NOT NULL,
        input_tokens BIGINT NOT NULL, cached_tokens BIGINT NOT NULL, output_tokens BIGINT NOT NULL,
        cost DOUBLE PRECISION, PRIMARY KEY (time_ms, id))""",
    """usage_totals (
        span INTEGER, start BIGINT, key_name TEXT, model TEXT,
        requests BIGINT NOT NULL, errors BIGINT NOT NULL,
        input_tokens BIGINT NOT NULL, cached_tokens BIGINT NOT NULL, output_tokens BIGINT NOT NULL,
        cost DOUBLE PRECISION NOT NULL, unpriced BIGINT NOT NULL,
        PRIMARY KEY (span, start, key_name, model))""",
    "usage_format (version INTEGER PRIMARY KEY)",
)
_ERRORS = ("rejected", "failed")
_SUMS_OF_TOTALS = ", ".join(f"SUM({name})" for name in Totals._fields)
_SUMS_OF_REQUESTS = f"""COUNT(*), COUNT(CASE WHEN outcome IN {_ERRORS} THEN 1 END),
    SUM(input_tokens), SUM(cached_tokens), SUM(output_tokens), SUM(cost), COUNT(*) - COUNT(cost)"""
_ADD = ", ".join(f"{name} = usage_totals.{name} + excluded.{name}" for name in Totals._fields)
_TOTALS_A_STATEMENT = 100


class NewerFormat(Exception):
    pass


class Database:
    """It connects when it is first used, and again after an error. One thread at a time."""

    def __init__(self, address: Address, is_writing: bool = False) -> None:
        self._address, self._is_writing = address, is_writing
        self._connection: Connection | None = None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Connection]:
        try:
            if self._connection is None or self._connection.is_stale():
                self.close()
                self._connection = self._address.connect(self._is_writing)
                self._check_format(self._connection)
            yield self._connection
        except BaseException:
            self.close()
            raise

    def connect(self) -> None:
        with self._connected():
            pass

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _check_format(self, connection: Connection) -> None:
        if not connection.has_table("usage_format"):
            if not self._is_writing:
                raise LookupError("it holds no usage")
            with connection.transaction(is_exclusive=True):
                if not connection.has_table("usage_format"):
                    for table in _TABLES:
                        connection.run(f"CREATE TABLE {table} {connection.table_option}")
                    connection.insert("usage_format", [(FORMAT,)])
        ((version,),) = connection.run("SELECT MAX(version) FROM usage_format")
        if version != FORMAT:
            raise NewerFormat(
                f"it has format {version}, from a newer tokenweir, and this one knows format "
                f"{FORMAT}; upgrade tokenweir or name another database"
            )

    def add(self, batch: Sequence[Row]) -> None:
        """Adding the same batch again does nothing, so one whose fate is unknown can be resent.

        An unfinished row and its replacement must each be a batch alone. Either may come first.
        """
        with self._connected() as connection, connection.transaction():
            self._check_format(connection)  # Another machine may have upgraded it.
            same, first = "FROM usage_requests WHERE time_ms = ? AND id = ?", batch[0]
            for found in map(Row._make, connection.run(f"SELECT * {same}", first[:2])):
                if found.outcome != UNFINISHED or first.outcome == UNFINISHED:
                    return
                connection.run(f"DELETE {same}", first[:2])
                totals = _totals_of([found])
                _add_totals(connection, [(*each[:4], *(-n for n in each[4:])) for each in totals])
            connection.insert("usage_requests", batch)
            _add_totals(connection, _totals_of(batch))

    def totals(
        self, start: int, end: int, by: Sequence[str] = (), key: str | None = None
    ) -> dict[tuple[str, ...], Totals]:
        """From `start` up to `end`, in Unix time. `by` may have key_name and model."""
        found: dict[tuple[str, ...], Totals] = {}
        only = "" if key is None else " AND key_name = ?"
        grouping = f" GROUP BY {', '.join(by)}" if by else ""
        with self._connected() as connection:
            for span, low, high in _cover(start, end, _SPANS):
                if span:
                    sums = f"{_SUMS_OF_TOTALS} FROM usage_totals WHERE span = {span}"
                    sums += f" AND start >= {low} AND start < {high}"
                else:
                    sums = f"{_SUMS_OF_REQUESTS} FROM usage_requests"
                    sums += f" WHERE time_ms >= {low * _MILLI} AND time_ms < {high * _MILLI}"
                sql = f"SELECT {', '.join([*by, sums])}{only}{grouping}"
                for row in connection.run(sql, [key] if only else []):
                    group, (*counts, cost, unpriced) = row[: len(by)], row[len(by) :]
                    if counts[0]:
                        more = (*map(int, counts), cost or 0.0, int(unpriced))
                        found[group] = found.get(group, Totals()).plus(more)
        return found

    def next_hour_in_use(self, after: int) -> int | None:
        """The start of the first hour with requests, from the one that `after` is in."""
        span = _SPANS[-1]
        first = "SELECT MIN(start) FROM usage_totals WHERE span = ? AND start > ?"
        with self._connected() as connection:
            start: int | None = connection.run(first, [span, after - span])[0][0]
        return start


def _add_totals(connection: Connection, totals: list[tuple[Any, ...]]) -> None:
    for start in range(0, len(totals), _TOTALS_A_STATEMENT):
        some = totals[start : start + _TOTALS_A_STATEMENT]
        places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        connection.run(
            f"INSERT INTO usage_totals VALUES {places} "
            f"ON CONFLICT (span, start, key_name, model) DO UPDATE SET {_ADD}",
            [value for row in some for value in row],
        )


def _totals_of(batch: Sequence[Row]) -> list[tuple[Any, ...]]:
    """Sorted, so that two writers lock the rows in the same order."""
    finest = _SPANS[-1]
    groups: dict[tuple[int, str, str], list[Row]] = {}
    for row in batch:
        groups.setdefault((row[0] // (finest * _MILLI), row[2], row[3]), []).append(row)
    totals: dict[tuple[int, int, str, str], Totals] = {}
    for (hour, key, model), rows in groups.items():
        columns: dict[str, Any] = dict(zip(Row._fields, zip(*rows, strict=True), strict=True))
        more = (
            len(rows),
            sum(map(columns["outcome"].count, _ERRORS)),
            *(sum(columns[f"{kind}_tokens"]) for kind in ("input", "cached", "output")),
            sum(filter(None, columns["cost"])),
            columns["cost"].count(None),
        )
        for span in _SPANS:
            place = (span, hour * finest // span * span, key, model)
            totals[place] = totals.get(place, Totals()).plus(more)
    return [(*place, *totals[place]) for place in sorted(totals)]


def _cover(start: int, end: int, spans: Sequence[int]) -> list[tuple[int, int, int]]:
    """Whole days, then whole hours at each end, and then, as span 0, single requests."""
    if start >= end:
        return []
    if not spans:
        return [(0, start, end)]
    span, *finer = spans
    low, high = -(-start // span) * span, end // span * span
    if low >= high:
        return _cover(start, end, finer)
    return [*_cover(start, low, finer), (span, low, high), *_cover(high, end, finer)]
