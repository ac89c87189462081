"""What the core needs to know of an API."""

from collections.abc import Container
from typing import Any

from tokenweir.apis import replies, stream_errors
from tokenweir.apis.endpoints import GENERATING, Endpoint, Target
from tokenweir.net.event import Event
from tokenweir.util.errors import Reject

Json = dict[str, Any]


class Api:
    def __init__(self, target: Target) -> None:
        self.endpoint: Endpoint = target.endpoint
        self._path = target.path
        #: Whether it makes text, and so can stream.
        self.generates = self.endpoint in GENERATING
        #: Whether a model works on it. Only those requests wait in queues.
        self.is_inference = self.endpoint not in ("models", "other", "tokenize")
        self.lists_models = self.endpoint == "models"
        #: Whether the body is JSON whatever its label says.
        self.takes_json = self.endpoint not in ("models", "other")
        #: Whether the body may be a form or a sound instead.
        self.takes_uploads = self.endpoint == "audio"
        #: Whether a reply that is not a stream is always read whole, for the plugins.
        self.replies_in_json = self.endpoint not in ("audio", "other") or (
            target.stored_id is not None and not target.passthrough
        )
        #: Whether a stream reports its usage only when it is asked to.
        self.usage_is_optional = self.endpoint in ("chat", "completions")
        self.terminator = replies.stream_ending(self.endpoint)

    def as_stream(self, request: Json, reply: Json) -> bytes:
        """The stream that a server would have sent in place of this whole reply."""
        return replies.as_stream(self.endpoint, request, reply)

    def error(self, error: Reject, request_headers: Container[str]) -> Json:
        return replies.error_reply(self.endpoint, self._path, request_headers, error)

    def error_event(self, error: Reject, last_sent: bytes) -> Event:
        """`last_sent` holds the last event that the client was given, if any."""
        return replies.error_event(self.endpoint, self._path, error, last_sent)

    def is_server_error(self, event: Event) -> bool:
        """Whether an event reports the like of a 429 or 5xx, and no fault of the request."""
        return event.is_error and stream_errors.is_servers_fault(event)

    def respell_limit(self, request: Json, dialect: str | None) -> None:
        """A limit that a plugin added, in the spelling that this server takes."""
        if dialect == "openai" and "max_tokens" in request:
            # OpenAI's reasoning models take no other spelling.
            request.setdefault("max_completion_tokens", request.pop("max_tokens"))
