"""Totals by key, model or day, for the command and for a key's own page."""

import datetime
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tokenweir_plugins.usage.database import Database, Totals
from tokenweir_plugins.usage.options import Per, period_at

_COLUMNS = {"key": "key_name", "model": "model"}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PERIODS: dict[str, Per] = {"today": "day", "week": "week", "month": "month"}
#: The start of the year 3000, in Unix time.
_FOR_EVER = 32_503_680_000


def read_groups(texts: Sequence[str]) -> list[str]:
    groups = [name.strip() for text in texts for name in text.split(",")]
    if not {*groups} <= {*_COLUMNS, "day"}:
        raise ValueError("by: takes key, model or day, or several with commas between")
    return list(dict.fromkeys(groups))


def read_moment(name: str, text: str | None, zone: datetime.tzinfo) -> int:
    """Unix time, from `since` or `until`."""
    now = time.time()
    if text is None:
        return 0 if name == "since" else _FOR_EVER
    if text in _PERIODS:
        return period_at(now, _PERIODS[text], zone)[0]
    if ago := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text):
        return max(0, int(now - float(ago[1]) * _SECONDS[ago[2]]))
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        examples = "7d, 12h, today, week, month, 2026-03-01 or 2026-03-01T09:00"
        raise ValueError(f"{name}: must be a time such as {examples}") from None
    return min(max(0, int(moment.replace(tzinfo=moment.tzinfo or zone).timestamp())), _FOR_EVER)


def report(
    databases: Sequence[Database],
    zone: datetime.tzinfo,
    since: int,
    until: int,
    by: Sequence[str],
    key: str | None = None,
) -> dict[str, Any]:
    """As JSON: `data` has a line for each group, and `total` their sum."""
    columns = [_COLUMNS[name] for name in by if name != "day"]
    at = by.index("day") if "day" in by else 0
    found: dict[tuple[str, ...], Totals] = {}
    for database in databases:
        spans = _days(database, zone, since, until) if "day" in by else [((), since, until)]
        for day, start, end in spans:
            for names, totals in database.totals(start, end, columns, key).items():
                group = (*names[:at], *day, *names[at:])
                found[group] = found[group].plus(totals) if group in found else totals
    total = Totals._make(map(sum, zip(Totals(), *found.values(), strict=True)))
    lines = [dict(zip(by, group, strict=True)) | _as_json(found[group]) for group in sorted(found)]
    return {"data": lines, "total": _as_json(total)}


def _days(
    database: Database, zone: datetime.tzinfo, since: int, until: int
) -> Iterator[tuple[tuple[str, ...], int, int]]:
    """Each day that may have requests: its date, its start and its end."""
    while since < until and (hour := database.next_hour_in_use(since)) is not None:
        start, end = period_at(max(since, hour), "day", zone)
        date = datetime.datetime.fromtimestamp(start, zone).date().isoformat()
        yield (date,), max(since, start), min(until, end)
        since = end


def _as_json(totals: Totals) -> dict[str, Any]:
    return totals._asdict() | {"cost": round(totals.cost, 9)}
