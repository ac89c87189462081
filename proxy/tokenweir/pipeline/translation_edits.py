"""A plugin's way to the side of a translation that its hooks do not see."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Self

from tokenweir.core.exchange import Exchange

Json = dict[str, Any]


@dataclass(slots=True)
class TranslationEdits:
    """Functions that run after a translation, in the order in which they were added."""

    #: The request in the client's API, if the hooks see chat. It is only to be read.
    client_body: Json | None = None
    #: Each edits in place the chat request of one attempt. Add it in `on_forward`, if
    #: `exchange.backend.is_translated`.
    request: list[Callable[[Json], Awaitable[None]]] = field(default_factory=list)
    #: Each gives the JSON to send for a reply, or an event, in the client's API. They run if
    #: `exchange.endpoint` is not `exchange.client_endpoint`, and not for errors.
    reply: list[Callable[[Json], Awaitable[Json]]] = field(default_factory=list)
    event: list[Callable[[Json], Json]] = field(default_factory=list)

    @classmethod
    def of(cls, exchange: Exchange) -> Self:
        edits: Self = exchange.state.get(cls) or exchange.state.setdefault(cls, cls())
        return edits
