"""The hooks. Each may be `def` or `async def`, and takes only the arguments it uses."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import pluggy

from tokenweir.core.exchange import Backend, Exchange
from tokenweir.core.reply import Reply
from tokenweir.core.store import Store
from tokenweir.net.event import Event

PROJECT = "tokenweir"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)
RouteHandler = Callable[[Exchange], Reply | Awaitable[Reply]]


@hookspec
def on_startup(store: Store) -> None:
    """Open resources. Runs once in each worker, before this instance's first request."""


@hookspec
def register_routes() -> Mapping[str, RouteHandler]:
    """Give the plugin's own paths, as in `{"GET /status": handler}`. Runs after `on_startup`."""
    return {}


@hookspec
def on_request(exchange: Exchange) -> Reply | None:
    """Edit `exchange.body` and `.headers`, raise `Reject`, or answer with a `Reply`."""


@hookspec
def on_pick(exchange: Exchange, replicas: list[Backend]) -> Backend | None:
    """Return the replica for the next attempt, or None to leave the choice to others."""


@hookspec
def on_forward(exchange: Exchange) -> Reply | None:
    """As `on_request`, before each attempt, with `exchange.backend` set. Edits last one attempt."""


@hookspec
def on_response(exchange: Exchange, reply: Reply) -> Reply | None:
    """Edit a whole reply, or return another. Runs in reverse order."""


@hookspec
def on_stream(exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
    """Edit, drop, hold or add events; return `events` to stay out. Runs in reverse order."""
    return events


@hookspec
def on_finish(exchange: Exchange) -> None:
    """Read `exchange.stats` and `.outcome`. Runs exactly once, however the exchange ended."""


@hookspec
def on_shutdown() -> None:
    """Close resources. Runs once, after the last request, in reverse order."""


HOOKS = (
    "on_startup",
    "register_routes",
    "on_request",
    "on_pick",
    "on_forward",
    "on_response",
    "on_stream",
    "on_finish",
    "on_shutdown",
)
REVERSED = frozenset({"on_response", "on_stream", "on_shutdown"})
