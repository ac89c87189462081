"""Read the members of a client's JSON, with errors that give the path to the one at fault."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from tokenweir.apis.translate.base import Json
from tokenweir.util.errors import Reject

T = TypeVar("T")
_TYPE_NAMES: dict[type, str] = {
    str: "a string",
    bool: "a boolean",
    int: "an integer",
    list: "an array",
    dict: "an object",
}


class FieldError(Exception):
    """The path grows as the error passes up through the objects that hold the field."""

    code = "invalid_value"

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(problem)
        self.path = path
        self.problem = problem

    def put_under(self, parent: str) -> None:
        self.path = f"{parent}.{self.path}" if self.path else parent

    def as_reject(self) -> Reject:
        return Reject(f"`{self.path}` {self.problem}", param=self.path, code=self.code)


class Unsupported(FieldError):
    """It is valid, but chat cannot carry it, and leaving it out would change the answer."""

    code = "unsupported_parameter"

    def __init__(self, path: str, advice: str = "") -> None:
        problem = f"is not supported, since this model's backend speaks only chat. {advice}"
        super().__init__(path, problem.rstrip())


def required(holder: Json, name: str, kind: type[T]) -> T:
    value = holder.get(name)
    if type(value) is not kind:
        if kind is int and type(value) is float and value.is_integer():  # As chat takes 20.0.
            return cast(T, int(value))
        raise FieldError(name, f"must be {_TYPE_NAMES[kind]}.")
    return value


def optional(holder: Json, name: str, kind: type[T]) -> T | None:
    return None if holder.get(name) is None else required(holder, name, kind)


def word(holder: Json, name: str) -> str:
    value = holder.get(name)
    if type(value) is not str or not value:
        raise FieldError(name, "must be a string that is not empty.")
    return value


def read_object(holder: Json, name: str, read: Callable[[Json], T]) -> T | None:
    if (value := optional(holder, name, dict)) is None:
        return None
    try:
        return read(value)
    except FieldError as error:
        error.put_under(name)
        raise


def read_each(
    objects: list[Any], name: str, read: Callable[[Json], T], is_lenient: bool = False
) -> list[T]:
    """If `is_lenient`, the unsupported ones are left out."""
    results = []
    for place, each in enumerate(objects):
        try:
            if type(each) is not dict:
                raise FieldError("", "must be an object.")
            results.append(read(each))
        except FieldError as error:
            if not (is_lenient and isinstance(error, Unsupported)):
                error.put_under(f"{name}[{place}]")
                raise
    return results
