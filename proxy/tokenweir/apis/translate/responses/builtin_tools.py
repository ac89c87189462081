"""The tools that the client runs but OpenAI defines. A chat model gets each as a function."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from tokenweir.apis.translate.base import Json


class _LocalShell(msgspec.Struct):
    command: list[str]
    working_directory: str | None = None
    timeout_ms: int | None = None
    env: dict[str, str] = {}


class _Shell(msgspec.Struct):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _Patch(msgspec.Struct):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None


@dataclass(frozen=True, slots=True)
class Builtin:
    description: str
    parameters: Json
    #: The member of a call's item that holds the arguments, and their shape.
    member: str
    shape: Any


def schema(required: int, **properties: Json) -> Json:
    """Of an object whose first properties are required."""
    return {"type": "object", "properties": properties, "required": list(properties)[:required]}


_TEXT, _COUNT = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}
BUILTINS = {
    "local_shell": Builtin(
        "Run a program on the user's machine. `command` is the program and its arguments.",
        schema(1, command=_TEXTS, working_directory=_TEXT, timeout_ms=_COUNT),
        "action",
        _LocalShell,
    ),
    "shell": Builtin(
        "Run shell commands, one after another, and return their output.",
        schema(1, commands=_TEXTS, timeout_ms=_COUNT, max_output_length=_COUNT),
        "action",
        _Shell,
    ),
    "apply_patch": Builtin(
        "Create, update or delete one file. To create it, `diff` has each of its lines after a "
        "`+`. To update it, `diff` has hunks that each begin with a line `@@`, followed by "
        "unchanged lines after a space, removed lines after a `-` and added lines after a `+`.",
        schema(
            2,
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT,
        ),
        "operation",
        _Patch,
    ),
    "tool_search": Builtin(
        "Search for more tools. Those that it finds can then be called.",
        schema(1, query=_TEXT),
        "arguments",
        dict[str, Any],
    ),
}


def call_members(kind: str, arguments: str) -> Json | None:
    """What a call's item has for these arguments, or None if they do not fit the tool."""
    tool = BUILTINS[kind]
    try:
        given = msgspec.to_builtins(msgspec.json.decode(arguments or "{}", type=tool.shape))
    except (ValueError, RecursionError):
        return None
    if kind == "tool_search":
        return {"arguments": given, "execution": "client"}
    given = {name: value for name, value in given.items() if value is not None}
    if kind == "apply_patch" and given["type"] != "delete_file" and "diff" not in given:
        return None
    return {tool.member: {"type": "exec", **given} if kind == "local_shell" else given}


def call_arguments(kind: str, given: Json) -> Json:
    """The way back, without what `call_members` or the client filled in."""
    if kind == "tool_search":
        return given
    filled_in = "type" if kind == "local_shell" else None
    return {k: v for k, v in given.items() if v not in (None, {}) and k != filled_in}
