"""What a translator does. Chat JSON is the common form; there is no further one."""

import abc
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ChatServer:
    """What a translation may depend on of the server that gets it."""

    dialect: str | None = None


class Translator(abc.ABC):
    """One for each request. It does no I/O, and never changes the JSON that it is given."""

    #: Whether the proxy keeps its replies, for later requests to name.
    is_stored = False
    #: If it is set to the chat request, a usage that the server does not report is estimated.
    prompt: Json | None = None

    def __init__(self, body: Json, id: str) -> None:
        """`body` is the client's request, and `id` is unique to it."""
        self.body = body
        self.id = id

    @abc.abstractmethod
    def request(self, server: ChatServer, is_lenient: bool = False) -> Json:
        """The chat request. It may share parts with `body`.

        Raises Reject for what is malformed, and for what chat cannot carry and would change the
        answer. If `is_lenient`, those parts are left out instead.
        """

    @abc.abstractmethod
    def reply(self, chat_reply: Json) -> Json:
        """A whole reply."""

    @abc.abstractmethod
    def error(self, status: int, chat_error: Any) -> tuple[int, bytes, str]:
        """The status, body and content type for an error that comes before any stream.

        `chat_error` is the JSON of any server's error or of our own, or else its text.
        """


class StreamTranslator(Translator):
    """Its methods give the frames of a stream, ready to send. Any may give none."""

    #: Whether a chunk has said why the reply ends.
    has_finish_reason = False

    @abc.abstractmethod
    def open(self) -> bytes:
        """The opening events, once. The other methods begin with them if they are still owed."""

    @abc.abstractmethod
    def feed(self, chunk: Json) -> bytes:
        """For any chat chunk but an error."""

    @abc.abstractmethod
    def text(self, text: str) -> bytes:
        """As `feed`, for a chunk that only adds this to the answer. It runs for every token."""

    @abc.abstractmethod
    def reasoning(self, text: str) -> bytes:
        """As `text`, for the reasoning."""

    @abc.abstractmethod
    def keepalive(self) -> bytes:
        """An event that says nothing, and that the clients count as a sign of life."""

    @abc.abstractmethod
    def end(self) -> bytes:
        """The chat stream is complete."""

    @abc.abstractmethod
    def fail(self, status: int, chat_error: Any) -> bytes:
        """The chat stream ends in an error, given as for `error`."""
