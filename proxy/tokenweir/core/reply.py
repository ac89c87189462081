"""A whole reply, from a backend or from a plugin."""

from collections.abc import AsyncIterable, AsyncIterator, Mapping
from typing import Any, Self

from multidict import CIMultiDict

from tokenweir.apis.texts import of_first_choice, reply_texts
from tokenweir.core import caller
from tokenweir.core.exchange import Exchange
from tokenweir.net.event import Event
from tokenweir.net.payload import Payload
from tokenweir.util import jsonio
from tokenweir.util.errors import error_in, reports_error


class Reply(Payload):
    """A reply that is not a stream. One that no plugin changed is sent on byte for byte."""

    _json_types = (dict, list)

    def __init__(
        self, json: Any, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        check_status(status)
        self._bytes = jsonio.dumps(json)
        self.json = json
        self.status = status
        self.headers: CIMultiDict[str] = CIMultiDict(headers or {})
        self.headers.setdefault("Content-Type", "application/json")

    @classmethod
    def text(cls, exchange: Exchange, text: str) -> Self:
        """A finished answer that says `text`, in the shape of the exchange's endpoint."""
        model = exchange.body.get("model") or ""
        return cls(exchange._target.api.text_reply(exchange.id, model, text))

    @classmethod
    def content(
        cls,
        content: str | bytes,
        content_type: str,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> Self:
        """A reply that is not JSON, such as a page or an image. Text is sent as UTF-8."""
        check_status(status)
        if isinstance(content, str):
            content = content.encode()
            content_type += "" if "charset" in content_type.lower() else "; charset=utf-8"
        sent = CIMultiDict(headers or {})
        sent["Content-Type"] = content_type
        return cls._from_wire(bytes(memoryview(content)), status, sent)

    @staticmethod
    def stream(
        events: AsyncIterable[Event | dict[str, Any] | str],
        headers: Mapping[str, str] | None = None,
    ) -> "Reply":
        """A live answer, of events or of pieces of text. It is assembled for a client that asked
        for a whole reply."""
        return LiveReply(events, headers)

    @property
    def output_text(self) -> str:
        """What the first choice says, in any API. Raises `Reject` if the reply is an error."""
        if self.is_error:
            raise error_in(self._peek(), self.status, self.headers)
        return "".join(text.value for text in of_first_choice(reply_texts(self._peek()), "text"))

    @property
    def is_error(self) -> bool:
        """Whether this reply is anything but a success, by its status or by its JSON."""
        return self.status >= 300 or reports_error(self._peek())

    def __repr__(self) -> str:
        return f"Reply({self._peek()!r}, status={self.status})"

    @classmethod
    def _from_wire(cls, body: bytes, status: int, headers: CIMultiDict[str]) -> Self:
        self = cls.__new__(cls)
        self._bytes = body
        self.status = status
        self.headers = headers
        return self


class LiveReply(Reply):
    def __init__(self, events: AsyncIterable[Any], headers: Mapping[str, str] | None) -> None:
        if not isinstance(events, AsyncIterable):
            raise TypeError(f"Reply.stream takes an async iterator, not {type(events).__name__}")
        self.status = 200
        self.headers = CIMultiDict(headers or {})
        self._events: AsyncIterable[Any] | None = events
        self._caller = caller.current.get()

    def _take_events(self) -> AsyncIterator[Any]:
        events, self._events = self._events, None
        if events is None:
            raise RuntimeError("a Reply.stream answers one request; make a new one for each")
        return aiter(events)

    def _current_bytes(self) -> bytes:
        raise TypeError("Reply.stream answers from on_request, on_forward or a route's handler")


def check_status(status: object) -> None:
    """After a 1xx, for one, the client would go on waiting for the reply."""
    if not (isinstance(status, int) and 200 <= status <= 599):
        raise ValueError(f"a reply's status must be a number from 200 to 599, got {status!r}")
