"""Prices and budgets as the config gives them, and the calendar periods of budgets."""

import datetime
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Literal, TypeVar

from msgspec import Meta

from tokenweir import Charge

T = TypeVar("T")
Per = Literal["day", "week", "month"]
Money = Annotated[float, Meta(ge=0, le=10**12)]


@dataclass
class Price:
    """For a million tokens."""

    input: Money
    #: The price of `input`, unless it is given.
    cached: Money | None = None
    output: Money = 0

    def of(self, charge: Charge) -> float:
        cached = min(charge.cached_tokens, charge.input_tokens)
        return (
            (charge.input_tokens - cached) * self.input
            + cached * (self.input if self.cached is None else self.cached)
            + charge.output_tokens * self.output
        ) / 1e6


@dataclass
class Budget:
    per: Per
    tokens: Annotated[int, Meta(ge=0, le=10**18)] | None = None
    cost: Money | None = None

    def __post_init__(self) -> None:
        limits: dict[Literal["tokens", "cost"], float | None]
        limits = {"tokens": self.tokens, "cost": self.cost}
        self.limits = {unit: limit for unit, limit in limits.items() if limit is not None}
        if not self.limits:
            raise ValueError("give `tokens`, `cost` or both")


def for_name(by_pattern: Mapping[str, T], name: str) -> T | None:
    """The entry with that very name, or else the first whose pattern matches."""
    if name in by_pattern:
        return by_pattern[name]
    return next((each for glob, each in by_pattern.items() if fnmatchcase(name, glob)), None)


def period_at(moment: float, per: Per, zone: datetime.tzinfo) -> tuple[int, int]:
    """Its start and end in Unix time. A week begins on Monday."""
    first = datetime.datetime.fromtimestamp(math.floor(moment), zone).date()
    if per == "month":
        first = first.replace(day=1)
        after = (first + datetime.timedelta(days=31)).replace(day=1)
    elif per == "week":
        first -= datetime.timedelta(days=first.weekday())
        after = first + datetime.timedelta(days=7)
    else:
        after = first + datetime.timedelta(days=1)
    start, end = (datetime.datetime.combine(day, datetime.time(), zone) for day in (first, after))
    return int(start.timestamp()), int(end.timestamp())
