"""A way to watch one request, for tracing and the test kit. Ordinary requests have none."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from tokenweir.apis.endpoints import Target
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.replica import Replica
from tokenweir.config.model import Config, Route
from tokenweir.core.exchange import Exchange
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.pipeline.request_body import RequestBody
from tokenweir.plugin_host.chain import Chain
from tokenweir.util.errors import Reject


class Observer:
    """The methods are in the order of their calls. Each does nothing unless it is overridden."""

    def watch(self, chain: Chain) -> Chain:
        """The chain to run in this one's place."""
        return chain

    def received(self, data: bytes, is_whole: bool) -> None:
        """The body's bytes, before they are parsed. Of an upload, only the first."""

    def read(self, body: RequestBody) -> None:
        """The body has been read, and no plugin has had it."""

    def routed(self, model: str | None, route: Route | Reject) -> None:
        pass

    def translated(self) -> None:
        """The exchange has become one in chat."""

    def attempting(self, replica: Replica) -> None:
        """`exchange.backend` is set, and `on_forward` is next."""

    def send(
        self, replica: Replica, target: Target, query: str, sent: Headers, body: bytes | Upload
    ) -> Awaitable[UpstreamResponse] | None:
        """Send the request in the proxy's place, or return None to leave that to it."""
        return None

    def attempt_failed(self, replica: Replica, error: Reject) -> None:
        pass

    def asks(self, further: Exchange, plugin: str) -> None:
        """At any point, a plugin begins a further request. That gets an observer of its own."""

    def finished(self, response: web.StreamResponse | None) -> None:
        """The outcome is known. `response` is None after a hang-up."""


#: Gives the observer for a request that has just arrived, if it is to have one. A further request
#: has `exchange.parent`, and comes with the client's `web.BaseRequest`.
NewObserver = Callable[[Config, web.BaseRequest, Exchange], Observer | None]
