"""Read a client's JSON, and name the place of any mistake, as in `messages.2.content.0.text`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from tokenweir.apis.translate.base import Json
from tokenweir.util.errors import Reject

T = TypeVar("T")
_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}


class Mistake(Exception):
    """Its path grows as it is passed outwards, so that a correct request builds no paths."""

    def __init__(self, path: str, problem: str, code: str | None = None) -> None:
        self.path, self.problem, self.code = path, problem, code

    def within(self, outer: str) -> "Mistake":
        self.path = f"{outer}.{self.path}" if self.path else outer
        return self

    def as_reject(self) -> Reject:
        return Reject(f"{self.path}: {self.problem}", param=self.path, code=self.code)


def unsupported(path: str, what: str) -> Mistake:
    problem = f"this model is served through a chat API, which does not support {what}."
    return Mistake(path, problem, "unsupported_parameter")


def required(holder: Json, name: str, kind: type[T], outer: str = "") -> T:
    value = holder.get(name)
    if isinstance(value, kind) and (kind is not int or type(value) is int):
        return value
    if kind is int and type(value) is float and value.is_integer():  # As chat takes 20.0.
        return cast(T, int(value))
    problem = "is required." if value is None else f"must be {_TYPE_NAMES[kind]}."
    raise Mistake(f"{outer}.{name}" if outer else name, problem)


def optional(holder: Json, name: str, kind: type[T], outer: str = "") -> T | None:
    return None if holder.get(name) is None else required(holder, name, kind, outer)


def one_of(holder: Json, name: str, choices: tuple[str, ...], outer: str = "") -> str:
    if (value := required(holder, name, str, outer)) not in choices:
        raise Mistake(f"{outer}.{name}" if outer else name, f"must be one of {', '.join(choices)}.")
    return value


def each(items: Any, path: str, read: Callable[[Json], object], is_lenient: bool) -> None:
    """Read an array of objects. If `is_lenient`, whatever has a mistake is skipped."""
    if not isinstance(items, list):
        raise Mistake(path, "is required." if items is None else "must be an array.")
    for index, item in enumerate(items):
        try:
            if not isinstance(item, dict):
                raise Mistake("", "must be an object.")
            read(item)
        except Mistake as mistake:
            if not is_lenient:
                raise mistake.within(f"{path}.{index}") from None
