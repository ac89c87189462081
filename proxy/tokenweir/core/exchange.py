"""One request and what is known of its answer: the object that every hook is given."""

import math
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from multidict import CIMultiDict

from tokenweir.apis import dialogue
from tokenweir.apis.base import Api
from tokenweir.apis.endpoints import Endpoint, Target
from tokenweir.apis.stored import HISTORY_FIELDS
from tokenweir.core import caller
from tokenweir.core.store import Store
from tokenweir.net.event import Event
from tokenweir.util import jsonio

if TYPE_CHECKING:
    from tokenweir.core.reply import Reply

Outcome = Literal["ok", "answered", "rejected", "failed", "cancelled"]
_random_ends: list[str] = []


def _new_id() -> str:
    """By the clock, since a counter would tell one client how many requests the others make."""
    if not _random_ends:  # A system call for each would be a sixtieth of a small request.
        _random_ends.extend(os.urandom(1024).hex(" ", 4).split())
    return f"{time.time_ns() // 1000:x}{_random_ends.pop()}"


@dataclass(slots=True)
class Stats:
    """Token counts and times in seconds. During a stream, they cover the events read so far."""

    input_tokens: int | None = None
    output_tokens: int = 0
    cached_tokens: int | None = None
    #: Whether `output_tokens` is the proxy's estimate rather than the backend's count.
    estimated: bool = False
    #: Whether the backend has sent any text, reasoning or tool call.
    has_output: bool = False
    #: From the request's arrival to the first chunk with output. None for whole replies.
    ttft: float | None = None
    #: The mean time for each token after the first chunk.
    itl: float | None = None
    _started: float = field(default_factory=time.monotonic, repr=False)
    _ended: float | None = field(default=None, repr=False)

    @property
    def duration(self) -> float:
        """From the request's arrival to its end, or to now while it runs."""
        return (self._ended or time.monotonic()) - self._started

    def _stop(self) -> None:
        self._ended = time.monotonic()


class Identify(Protocol):
    def __call__(self, insist: bool = True) -> Awaitable[str | None]:
        """The server's dialect, or None if it does not tell. Without `insist`, a server that
        lately failed to is not asked again."""


@dataclass(slots=True)
class Backend:
    """Where an attempt is going."""

    name: str
    #: The replica's base URL; None for an embedded model.
    url: str | None
    identify: Identify = field(repr=False)
    #: The requests that this worker had running there when the attempt began.
    in_flight: int = 0
    #: Whether this attempt will be translated to chat, once `on_forward` has run.
    is_translated: bool = False


class Asker(Protocol):
    def ask(
        self, body: Mapping[str, Any], endpoint: str, sent: Mapping[str, str]
    ) -> Coroutine[Any, Any, "Reply"]: ...

    def ask_stream(
        self, body: Mapping[str, Any], endpoint: str, sent: Mapping[str, str]
    ) -> AsyncGenerator[Event, None]: ...

    def make_way(self) -> None: ...


class Handler(Protocol):
    @property
    def asker(self) -> Asker: ...

    @property
    def further_tokens(self) -> tuple[int, int]:
        """The input and output of the further requests that have ended."""


@dataclass(slots=True, eq=False)
class Exchange:
    # Read through properties, so that a plugin which assigns to one is told that it cannot.
    _method: str
    _target: Target
    headers: CIMultiDict[str] = field(default_factory=CIMultiDict, repr=False)
    #: The request's JSON, or `{}` when it has none.
    body: dict[str, Any] = field(default_factory=dict, repr=False)
    id: str = field(default_factory=_new_id)
    #: The name of the client's key. Without `keys:`, a plugin that authenticates may set it.
    key_name: str | None = None
    #: Set from `on_forward` onwards.
    backend: Backend | None = None
    #: Added to whatever the client is sent, errors included.
    response_headers: CIMultiDict[str] = field(default_factory=CIMultiDict, repr=False)
    #: Room for plugins' notes on this exchange. All plugins share it.
    state: dict[Any, Any] = field(default_factory=dict, repr=False)
    stats: Stats = field(default_factory=Stats)
    #: Set this before the request is sent to have exact `stats` at every chunk of a stream.
    running_usage: bool = False
    #: None until `on_finish`.
    outcome: Outcome | None = None
    #: The HTTP status that the request counts under. None until `on_finish`.
    status: int | None = None
    #: The request's body as bytes, on a path from `register_routes`.
    content: bytes = field(default=b"", repr=False)
    _query: str = field(default="", repr=False)
    _model: str | None = field(default=None, repr=False)
    _rerouted_to: str | None = field(default=None, repr=False)
    #: Whether `max_tokens` is our choice of spelling, and not the client's.
    _chose_max_tokens: bool = field(default=False, repr=False)
    #: What the client called, once the request has been translated for `_target`.
    _client_target: Target | None = field(default=None, repr=False)
    _parent: "Exchange | None" = field(default=None, repr=False)
    #: None once the request is over.
    _handler: Handler | None = field(default=None, repr=False)

    @property
    def parent(self) -> "Exchange | None":
        """The request that a plugin asked this one for. None for a client's own."""
        return self._parent

    @property
    def model(self) -> str | None:
        """The name that the request is routed by, whether JSON, a form or `reroute` gave it."""
        return self._rerouted_to or self._model

    @property
    def method(self) -> str:
        return self._method

    @property
    def path(self) -> str:
        return self._target.path

    @property
    def endpoint(self) -> Endpoint:
        return self._target.endpoint

    @property
    def client_endpoint(self) -> Endpoint:
        """What the client spoke. It differs from `endpoint` when the request is translated."""
        return (self._client_target or self._target).endpoint

    @property
    def generates(self) -> bool:
        """Whether the endpoint makes text, and so can stream."""
        return self._target.api.generates

    @property
    def query(self) -> str:
        """The URL's query as it was sent, without the "?"."""
        return self._query

    @property
    def store(self) -> Store:
        """The calling plugin's own values and counters, which all workers share."""
        return caller.of("exchange.store").store

    @property
    def is_repeatable(self) -> bool:
        """Whether a second run of the request, as it is now, would change nothing at a server."""
        return self._target.api.is_repeatable(self._method, self.body)

    @property
    def max_output_tokens(self) -> int | None:
        """The limit on output, in whichever fields the endpoint uses. None is unlimited.

        Servers differ on which of several fields wins, so this is the largest.
        """
        limits = self._target.api.output_limits(self.body)
        largest = max(limits.values(), default=math.inf)
        return None if largest == math.inf else int(largest)

    @max_output_tokens.setter
    def max_output_tokens(self, limit: int | None) -> None:
        api = self._target.api
        limits = api.output_limits(self.body)
        if api.newer_limit_field and limits.get(api.limit_fields[0]) == math.inf:
            self._chose_max_tokens = True
        is_lowered = limit is not None and limit <= max(limits.values(), default=0)
        for name, present in limits.items():
            if limit is None:
                self.body.pop(name, None)
            elif not is_lowered or present > limit:
                self.body[name] = limit

    @property
    def system_prompt(self) -> str:
        """The instructions that open the request, joined by blank lines. "" is none."""
        return dialogue.system_prompt(self._prompt_api, self.body)

    @system_prompt.setter
    def system_prompt(self, prompt: str | None) -> None:
        dialogue.set_system_prompt(self._prompt_api, self.body, prompt or "")

    @property
    def tools(self) -> dialogue.Tools:
        """The request's tools in chat's shape, with `add(tool)` and `remove(name)`."""
        return dialogue.Tools._of(self._prompt_api, self.body)

    def as_chat(self) -> dict[str, Any]:
        """A copy of the request in chat's shape, without what chat has no place for."""
        chat = self._prompt_api.as_chat(self.body, self.id)
        if self.endpoint == "responses":  # They show that the messages are not all of the prompt.
            chat = chat | {name: self.body[name] for name in HISTORY_FIELDS if self.body.get(name)}
        return dict(jsonio.loads(jsonio.dumps(chat)))

    @property
    def _prompt_api(self) -> Api:
        return self._target.api.api_of_prompt(self.body)

    def _show_as(self, target: Target, body: dict[str, Any]) -> None:
        """From here on, the chain sees the request in another API."""
        self._client_target, self._target, self.body = self._target, target, body

    def ask(
        self,
        body: Mapping[str, Any],
        *,
        endpoint: Endpoint = "chat",
        headers: Mapping[str, str] | None = None,
    ) -> Coroutine[Any, Any, "Reply"]:
        """Await this for the whole reply to a further request. An error is a reply too."""
        return self._asker.ask(body, endpoint, headers or {})

    def ask_stream(
        self,
        body: Mapping[str, Any],
        *,
        endpoint: Endpoint = "chat",
        headers: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[Event, None]:
        """The events of a further request. An error, at any point, is raised as `Reject`."""
        return self._asker.ask_stream(body, endpoint, headers or {})

    @property
    def _asker(self) -> Asker:
        if self._handler is None:
            raise RuntimeError("ask() works only until the request is over, so not in on_finish")
        return self._handler.asker

    def reroute(self, model: str) -> None:
        """From `on_request`: send the request to wherever `model` is served. The chain stays."""
        if self.backend is not None:
            raise RuntimeError("reroute() works in on_request only")
        self.body["model"] = self._rerouted_to = model
