"""A request of any API as the parts that a chat template writes out, in the usual order."""

import functools
import itertools
import zlib
from typing import Any, Literal, NamedTuple

from tokenweir.apis.prompts import SYSTEM_ROLES
from tokenweir.apis.usage import as_object
from tokenweir.util import jsonio

#: "said" is a turn of the user or of a tool, and "raw" a prompt that has no turns.
Kind = Literal["setting", "system", "tool", "said", "reply", "raw"]

_SETTINGS = ("cache_salt", "chat_template", "chat_template_kwargs", "reasoning_effort")
# Clients add and drop these from turn to turn, and no template shows them to the model.
_UNREAD = frozenset({"cache_control", "type", "status", "annotations", "logprobs", "index"})
# Their members have names of the client's choosing, which must not show in a path.
_OPAQUE = frozenset({"input", "arguments", "action", "operation"})
_DEEPEST = 6
# All the names in an object of any API are shorter together. It bounds a path, and what is cached.
_LONGEST_NAMES = 200


class Part(NamedTuple):
    kind: Kind
    path: str
    #: Each string in the part, by its path from the part.
    texts: list[tuple[str, str]]
    digests: list[int]
    digest: int


def digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


def parts_of(body: dict[str, Any]) -> list[Part]:
    field = next((name for name in ("messages", "input", "prompt") if body.get(name)), "")
    turns = body.get(field)
    if field == "prompt":
        return [_part("raw", field, turns)] if isinstance(turns, str) else []
    if isinstance(turns, str):
        said = [_part("said", field, {"role": "user", "content": turns})]
    else:
        said = [_part(_kind(turn), path, turn) for path, turn in _listed(body, field)]
    while said and said[-1].kind == "reply":  # The start of a reply, for the model to go on with.
        said.pop()
    opening = list(itertools.takewhile(lambda part: part.kind == "system", said))
    tools = [*_listed(body, "tools"), *_listed(body, "functions")]
    return [
        *(_part("setting", name, _as_json(body[name])) for name in _SETTINGS if body.get(name)),
        *(_part("system", name, body[name]) for name in ("system", "instructions") if name in body),
        *opening,
        *(_part("tool", path, _as_json(_without_mark(tool))) for path, tool in tools),
        *said[len(opening) :],
    ]


def _listed(body: dict[str, Any], name: str) -> list[tuple[str, Any]]:
    items = body.get(name)
    return [(f"{name}[{n}]", each) for n, each in enumerate(items)] if type(items) is list else []


def _kind(turn: Any) -> Kind:
    turn = as_object(turn)
    if (role := turn.get("role")) is not None:
        return "system" if role in SYSTEM_ROLES else "reply" if role == "assistant" else "said"
    return "reply" if str(turn.get("type")).endswith(("_call", "reasoning")) else "said"


def _without_mark(tool: Any) -> Any:
    return {k: v for k, v in tool.items() if k != "cache_control"} if type(tool) is dict else tool


def _as_json(value: Any) -> str:
    return jsonio.dumps(value).decode()


def _part(kind: Kind, path: str, value: Any) -> Part:
    texts: list[tuple[str, str]] = []
    _collect(value, "", texts, _DEEPEST)
    digests = [digest(text) for _, text in texts]
    # A hash of integers is the same in every process.
    return Part(kind, path, texts, digests, hash(tuple(digests)) & 0xFFFFFFFF)


@functools.lru_cache(maxsize=256)
def _members(names: tuple[str, ...]) -> list[tuple[str, str, bool]]:
    """Each member that counts, its step in a path, and whether it is taken as one text."""
    return [
        (name, f".{name}", name in _OPAQUE) if name.isidentifier() else (name, "", True)
        for name in sorted(names)
        if name not in _UNREAD
    ]


def _collect(value: Any, path: str, texts: list[tuple[str, str]], depth: int) -> None:
    """Only the strings count, so that "hi" and [{"type": "text", "text": "hi"}] are the same."""
    if not value:
        return
    if type(value) is str:
        texts.append((path, value))
    elif type(value) is dict and depth and len("".join(value)) < _LONGEST_NAMES:
        for name, step, is_opaque in _members(tuple(value)):
            if type(member := value[name]) is not str:
                _collect(member, path + step, texts, 0 if is_opaque else depth - 1)
            elif member:
                texts.append((path + step, member))
    elif type(value) is list and depth:
        for position, each in enumerate(value):
            _collect(each, f"{path}[{position}]", texts, depth - 1)
    else:
        texts.append((path, _as_json(value)))
