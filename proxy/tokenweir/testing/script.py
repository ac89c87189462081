"""What the backend does with a request."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokenweir.apis.shapes import Assembler, carries_output
from tokenweir.backends.mock import ScriptedResponse, Step, json_headers, stream_headers, words_of
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.net.event import Event
from tokenweir.testing import builders
from tokenweir.util import jsonio
from tokenweir.util.errors import StreamCut


class Mishap(enum.Enum):
    CUT = "the backend's connection breaks"
    STALL = "the backend says no more, until timeouts.idle ends the wait"
    HANG_UP = "the client hangs up"


CUT, STALL, HANG_UP = Mishap.CUT, Mishap.STALL, Mishap.HANG_UP


@dataclass(frozen=True)
class Pause:
    """The backend says nothing for a while, and then goes on."""

    seconds: float


Json = dict[str, Any]
Line = str | Json | Event | bytes | Pause | Mishap
Script = str | Json | Reply | Sequence[Line]


def play(
    script: Script, request: Exchange, hang_up: Callable[[], None], idle: float
) -> ScriptedResponse:
    if isinstance(script, Reply):
        body = script._current_bytes() or b""
        return ScriptedResponse(script.status, script.headers.copy(), [body], idle)
    is_stream = request.body.get("stream") is True
    lines: Sequence[Line]
    if isinstance(script, dict) and not is_stream:
        lines = [jsonio.dumps(script)]
    elif isinstance(script, dict):
        lines = request._target.api.events(request.body, script, words_of)
    else:
        lines = words_of(script) if isinstance(script, str) else script
        if all(isinstance(line, str | Pause | Mishap) for line in lines):
            lines = _spoken(lines, request, is_stream)
        elif any(isinstance(line, str) for line in lines):
            raise TypeError("a script has either pieces of text or events; try chunk(text)")
    lines = [_as_event(line) if isinstance(line, dict) else line for line in lines]
    if not is_stream:
        lines = _as_whole(lines)
    elif not any(isinstance(line, bytes) for line in lines):
        lines.append(request._target.api.terminator)
    steps = [step for line in lines for step in _steps(line, hang_up) if step != b""]
    return ScriptedResponse(200, stream_headers() if is_stream else json_headers(), steps, idle)


def _spoken(lines: Sequence[Line], request: Exchange, is_stream: bool) -> list[Line]:
    """Pieces of text become a reply with its opening and closing, around the script's mishaps."""
    pieces = [line for line in lines if line and isinstance(line, str)]
    whole = builders.reply("".join(pieces), endpoint=request.endpoint)
    whole |= request._target.api.usage(1, len(pieces))
    if not is_stream:
        return [*(line for line in lines if not isinstance(line, str)), jsonio.dumps(whole)]
    events = request._target.api.events(request.body, whole, lambda _: pieces)
    first = next((n for n, event in enumerate(events) if carries_output(event.json)), 1)
    rest = iter(events[first:])
    middle = [next(rest) if isinstance(line, str) else line for line in lines if line]
    return [*events[:first], *middle, *rest]


def _as_event(json: Json) -> Event:
    return Event(json=json, event=json.get("type"))


def _as_whole(lines: Sequence[Line]) -> list[Line]:
    assembler = Assembler()
    for line in lines:
        if isinstance(line, Event):
            assembler.add(line)
    others: list[Line] = [line for line in lines if not isinstance(line, Event)]
    return others if len(others) == len(lines) else [*others, jsonio.dumps(assembler.json)]


def _steps(line: Line, hang_up: Callable[[], None]) -> Iterator[Step]:
    if isinstance(line, Event | bytes):
        yield line._encode() if isinstance(line, Event) else line
    elif isinstance(line, Pause):
        yield float(line.seconds)
    elif line is CUT:
        yield _cut
    elif line is STALL:
        yield math.inf
    elif line is HANG_UP:
        yield from (hang_up, math.inf)
    else:
        raise TypeError(f"{line!r} cannot be part of a script")


def _cut() -> None:
    raise StreamCut("The backend's reply broke off before its end.")
