"""JSON in and out, value for value.

msgspec does the work. Real peers also send `-Infinity`, `NaN` and lone surrogates, which msgspec
refuses; those documents take the standard library's slower path.
"""

import json
import math
from typing import Any, Self

import msgspec

_SAMPLED, _A_MEMBER, _A_CONTAINER = 2048, 32, 150


class _NonFinite(float):
    """A number that keeps its spelling, since msgspec writes a plain infinity as null."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


def _read_float(spelling: str) -> float:
    number = float(spelling)
    return number if math.isfinite(number) else _NonFinite(spelling)


def _write_other(value: object) -> msgspec.Raw:
    if isinstance(value, _NonFinite):
        return msgspec.Raw(value.spelling)
    raise TypeError(f"{type(value).__name__} is not a JSON type")


_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder(enc_hook=_write_other).encode
#: Parse what needs none of the exceptions above into built-in types, or raise ValueError.
loads_standard = _decode


def loads(data: bytes, errors: str = "strict") -> Any:
    """Parse `data`, or raise ValueError. `errors` is what `bytes.decode` does with bad UTF-8."""
    try:
        return _decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        # A number like 1e999. Looking at every float is slow, so only when there is one.
        read_float = _read_float if isinstance(error, msgspec.ValidationError) else float
        text = data.decode("utf-8-sig", errors)
        return json.loads(text, parse_constant=_NonFinite, parse_float=read_float)


def size_of_objects(data: bytes | bytearray) -> int:
    """About what the values in a piece of JSON take once parsed, apart from their text."""
    # Judged by its end, since counting in all of it would take longer than relaying it does.
    end = data[-_SAMPLED:]
    containers = end.count(b"{") + end.count(b"[")
    return (_A_MEMBER * end.count(b",") + _A_CONTAINER * containers) * len(data) // (len(end) or 1)


def rough_size(value: Any) -> int:
    """About its size as JSON. MessagePack escapes nothing, so it tells five times as quickly."""
    try:
        return len(msgspec.msgpack.encode(value))
    except (TypeError, ValueError, OverflowError):
        return len(dumps(value))


def copied(value: Any) -> Any:
    """A deep copy that shares its strings."""
    try:
        return msgspec.to_builtins(value)
    except TypeError:
        return loads(dumps(value))


def dumps(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()
