"""Read the fields of a request that may never have been validated."""

from collections.abc import Callable
from typing import Any, TypeVar

from tokenweir.util.errors import Reject

_T = TypeVar("_T")
_KINDS = {str: "a string", bool: "a boolean", list: "an array", dict: "an object"}


def required(value: Any, kind: type[_T], param: str) -> _T:
    if not isinstance(value, kind):
        raise Reject(f"{param} must be {_KINDS[kind]}", param=param)
    return value


def optional(value: Any, kind: type[_T], param: str) -> _T | None:
    return None if value is None else required(value, kind, param)


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with every string changed, names of members included."""
    if isinstance(value, dict):
        return {change(name): map_text(member, change) for name, member in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
