"""What came of one request, at the client's end and at the backend's."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenweir.apis.shapes import Assembler, read_event
from tokenweir.apis.texts import Kind, of_first_choice, reply_texts
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.net import sse
from tokenweir.net.event import Event
from tokenweir.net.headers import Headers, media_type
from tokenweir.util import jsonio


class ToolCall(NamedTuple):
    name: str
    #: Parsed, or as they came if they are not JSON.
    arguments: Any


@dataclass
class Asked:
    """A further request."""

    plugin: str
    exchange: Exchange
    #: As in `Result`.
    sent: dict[str, Any] | None = None
    sent_headers: Headers | None = None
    sent_path: str | None = None


@dataclass(repr=False)
class Result:
    #: None if the client hung up before there was one.
    status: int | None
    headers: Headers
    body: bytes
    #: As `on_finish` saw it. None for /health and /metrics, which the chain does not see.
    exchange: Exchange | None
    #: The JSON, headers and path that the backend got, or None if it was not asked.
    sent: dict[str, Any] | None
    sent_headers: Headers | None
    sent_path: str | None = None
    #: The further requests that plugins made, at any depth, in the order that they began.
    asked: list[Asked] = field(default_factory=list)

    @property
    def is_stream(self) -> bool:
        return media_type(self.headers) == "text/event-stream"

    @functools.cached_property
    def events(self) -> list[Event]:
        """A stream's events and comments, without `[DONE]` and keep-alives."""
        if not self.is_stream:
            return []
        framer = sse.Framer(len(self.body))
        events = framer.feed(self.body) + framer.finish()
        return [event for event in events if not (sse.is_done(event) or sse.is_keepalive(event))]

    @functools.cached_property
    def json(self) -> Any:
        """The reply. That of a stream is put together from its events."""
        if not self.is_stream:
            return Reply._from_wire(self.body, 200, self.headers).json
        assembler = Assembler()
        for event in self.events:
            assembler.add(event)
        return assembler.json

    @property
    def error(self) -> Any:
        """The error object of the reply or of the stream's error event, or None."""
        failed = [each.json.get("response") or each.json for each in self.events if each.is_error]
        if not self.is_stream and self.status and Reply(self.json, self.status).is_error:
            failed = [self.json]
        return failed[0].get("error") or failed[0] if failed else None

    @property
    def pieces(self) -> list[str]:
        """The first choice's text, as the events brought it."""
        return self._said("text")

    @property
    def text(self) -> str:
        return "".join(self._said("text"))

    @property
    def reasoning(self) -> str:
        return "".join(self._said("reasoning"))

    @property
    def tool_calls(self) -> list[ToolCall]:
        calls = []
        for text in of_first_choice(reply_texts(self.json), "arguments"):
            arguments: Any = text.value
            with contextlib.suppress(ValueError):
                arguments = jsonio.loads(arguments.encode(errors="backslashreplace"))
            calls.append(ToolCall(text._trail[-1][0].get("name"), arguments))
        return calls

    def __repr__(self) -> str:
        said = f"error={self.error!r}" if self.error else f"text={self.text!r}"
        return f"Result(status={self.status}, {said})"

    def _said(self, kind: Kind) -> list[str]:
        if self.is_stream:
            texts = [each.text for event in self.events for each in read_event(event.json).pieces]
        else:
            texts = [] if self.error else reply_texts(self.json)
        return [text.value for text in of_first_choice(texts, kind)]
