"""Each of pydantic's types, as a format and as a tool."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
import zoneinfo
from typing import Annotated, Any, Literal, NamedTuple

import pydantic as p
import pytest
from typing_extensions import TypedDict

from schema_kit import WAYS, Held


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Leaf(p.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Fork(p.BaseModel):
    kind: Literal["fork"] = "fork"
    sides: list[Annotated["Leaf | Fork", p.Field(discriminator="kind")]] = []


class Point(NamedTuple):
    x: int
    y: int = 0


class Row(TypedDict, total=False):
    n: int


@dataclasses.dataclass
class Box:
    inner: "Box | None" = None


def of_version(n):
    return f"12345678-1234-{n}234-8234-123456789abc"


HERE = pathlib.Path(__file__)
EXAMPLES = [
    *((bool, True), (int, -1), (float, 1.5), (str, "x"), (None, None), (Any, [1]), (bytes, "x")),
    *((complex, "1+2j"), (decimal.Decimal, "1.50"), (fractions.Fraction, "1/3")),
    *((list[int], [1]), (tuple[int, str], [1, "x"]), (tuple[int, ...], [1]), (tuple[()], [])),
    *((set[str], ["x", "y"]), (frozenset[Colour], ["blue", "red"]), (collections.deque[int], [1])),
    *((dict[str, int], {"x": 1}), (dict[Colour, int], {"blue": 1}), (dict[int, str], {"1": "x"})),
    *((dict[Level, int], {"1": 1}), (dict[Literal["x"], int], {"x": 1})),
    (dict[uuid.UUID, int], {of_version(4): 1}),
    (dict[p.constr(pattern="^x", max_length=3), int], {"xy": 1}),
    *((collections.Counter[str], {"x": 1}), (collections.OrderedDict[str, int], {"x": 1})),
    *((Colour, "red"), (Level, 2), (Literal[1, "x", None], "x"), (int | str | None, None)),
    *((Point, [1]), (Row, {"n": 1}), (Box, {"inner": {"inner": None}})),
    (Fork, {"sides": [{"kind": "fork", "sides": [{"kind": "leaf"}]}]}),
    (Annotated[Leaf | Fork, p.Field(discriminator="kind")], {"kind": "leaf"}),
    *((datetime.date, "2024-02-29"), (datetime.time, "09:30:00Z"), (datetime.timedelta, "P1DT2H")),
    *((kind, "2020-01-01T09:30:00Z") for kind in (datetime.datetime, p.AwareDatetime)),
    *((p.PastDate, "2020-01-01"), (p.FutureDate, "2999-01-01"), (zoneinfo.ZoneInfo, "UTC")),
    *((uuid.UUID, of_version(4)), *((getattr(p, f"UUID{n}"), of_version(n)) for n in "1345678")),
    *((pathlib.Path, "a/b"), (p.FilePath, str(HERE)), (p.DirectoryPath, "."), (p.NewPath, "none")),
    *((p.SecretStr, "x"), (p.SecretBytes, "x"), (re.Pattern, "a+"), (p.ImportString, "math.pi")),
    *((p.Base64Str, "eA=="), (p.Base64Bytes, "eA=="), (p.Base64UrlStr, "eA==")),
    *((p.Json[list[int]], "[1]"), (p.JsonValue, {"x": [1]}), (p.ByteSize, "1 KiB")),
    *((kind, "https://example.com/a?b=c#d") for kind in (p.AnyUrl, p.HttpUrl, p.AnyHttpUrl)),
    *((p.FileUrl, "file:///a"), (p.WebsocketUrl, "ws://[::1]:80"), (p.RedisDsn, "redis://h:1/0")),
    *((p.EmailStr, "a.b+c@example.org"), (p.NameEmail, "Ann <ann@example.org>")),
    (p.PostgresDsn, "postgresql://u:p@h:5432/db"),
    *((ipaddress.IPv4Address, "10.0.0.1"), (ipaddress.IPv6Address, "2001:db8::1")),
    *((ipaddress.IPv4Network, "10.0.0.0/8"), (ipaddress.IPv6Interface, "::1/64")),
    *((p.IPvAnyAddress, "::1"), (p.IPvAnyNetwork, "10.0.0.0/8"), (p.IPvAnyInterface, "::1/64")),
    *((p.PositiveInt, 1), (p.NegativeFloat, -0.5), (p.FiniteFloat, 1.0), (p.StrictBool, False)),
    *((p.conint(gt=0, le=2**63, multiple_of=5), 10), (p.confloat(ge=1e-9, lt=1e300), 0.5)),
    (p.condecimal(max_digits=5, decimal_places=2), "123.45"),
    (p.constr(min_length=1, max_length=9, pattern=r"^\p{L}+$"), "é"),
    (Annotated[str, p.Field(pattern=re.compile(r"^(?!_)\w+\Z"))], "x_"),
    *((p.conbytes(max_length=3), "x"), (p.conset(int, min_length=1), [1])),
    (p.conlist(int, min_length=1, max_length=2), [1]),
]  # fmt: skip


@pytest.mark.parametrize(("kind", "example"), EXAMPLES, ids=lambda each: str(each)[:40])
def test_a_value_that_pydantic_takes_can_be_written_and_passes_the_check(kind, example):
    model = p.create_model("Answer", a=(kind, ...))
    for way in WAYS:
        held = Held(model.model_json_schema(), way)
        held.assert_takes({"a": example})
        model.model_validate_json(held.text_in(held.reply({"a": example})))
        Held(model.model_json_schema(mode="serialization"), way)
