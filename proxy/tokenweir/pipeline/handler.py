"""One request's way through the proxy, from its first byte to `on_finish`."""

import contextlib
import time
from collections.abc import Awaitable

from aiohttp import web

from tokenweir.apis.endpoints import Target
from tokenweir.backends.client.response import BufferedResponse, UpstreamResponse
from tokenweir.backends.reports import list_models
from tokenweir.backends.router import Router
from tokenweir.config.model import Config, Route
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.net import headers
from tokenweir.net.body_budget import UNCOUNTED, Hold
from tokenweir.net.payload import Payload
from tokenweir.pipeline import access, origins
from tokenweir.pipeline.attempt import Forwarder
from tokenweir.pipeline.failover import Failover
from tokenweir.pipeline.quota import Account
from tokenweir.pipeline.request_body import RequestBody, read_request
from tokenweir.pipeline.response import Delivery, wants_stream
from tokenweir.pipeline.services import Services
from tokenweir.pipeline.stored_responses import StoredIds
from tokenweir.pipeline.stream import Source
from tokenweir.pipeline.token_meter import TokenMeter
from tokenweir.telemetry.access_log import entry_for
from tokenweir.util.errors import Reject, StreamCut


class RequestHandler:
    def __init__(
        self,
        config: Config,
        router: Router,
        services: Services,
        request: web.BaseRequest,
        target: Target,
    ) -> None:
        self._config = config
        self._router = router
        self._services = services
        self._metrics = services.metrics
        self._request = request
        self._target = target
        query = request.raw_path.partition("?")[2]
        self._exchange = Exchange(request.method, target, request.headers.copy(), _query=query)
        self._meter = TokenMeter(self._exchange)
        self._delivery = Delivery(config, request, self._exchange, self._meter)
        self._model: str | None = None
        self._account: Account | None = None
        self._failover: Failover | None = None
        self._request_body: RequestBody | None = None
        self._answer: UpstreamResponse | None = None
        self._stored: StoredIds | None = None

    async def run(self) -> web.StreamResponse:
        self._metrics.in_flight += 1
        try:
            self._answer = await self._obtain_answer()
            while True:
                try:
                    return await self._delivery.deliver(self._source(), self)
                except StreamCut as cut:
                    if not await self._ask_elsewhere(cut, is_unseen=not self._delivery.has_begun):
                        raise
        except Exception as error:
            return self._delivery.fail(error)
        finally:
            self._metrics.in_flight -= 1
            if self._answer is not None:
                self._answer.close()
            if self._failover is not None:
                self._failover.close()
            if self._request_body is not None:
                self._request_body.close()
            self._delivery.close()
            self._finish()

    def cut_short(self) -> None:
        if self._answer is not None:
            self._answer.interrupt(StreamCut("The proxy is shutting down.", 503))

    async def _obtain_answer(self) -> UpstreamResponse:
        request, exchange, delivery = self._request, self._exchange, self._delivery
        router, config, hub = self._router, self._config, self._services.hub
        if cors := origins.admit(config, request):
            exchange.response_headers.update(cors)
        account = limited = None
        if config.keys:
            self._account = account = Account(config, exchange)
            limited = account.key if account.key.models is not None else None
            await account.open(hub, self._target)
        hold = Hold(
            self._services.body_budget,
            exchange.key_name or request.remote or "",
            config.body_memory,
            config.timeouts.queue,
        )
        delivery.holds.append(hold)
        self._request_body = request_body = await read_request(
            request, exchange, config, hold, needs_model=bool(limited) or not router.is_trivial
        )
        self._model = request_body.model
        delivery.client_streams = wants_stream(exchange)
        if limited:
            access.check_models(limited, request, exchange, request_body)
        if exchange.endpoint == "models" and (limited or not router.own_listing):
            return await self._list_models()
        if exchange.path == "/v1/models" and router.own_listing:
            delivery.watcher = self._remember_listing
        if self._target.may_store:
            self._stored = StoredIds(config, router, hub, self._target, exchange)
        route = await self._first_route(request_body.model)
        delivery.chain = route.chain
        access.check_path(config, request, self._target, router.holds_key(route))
        if account is not None and account.counts_tokens:
            await account.reserve(hub)
        reply = await route.chain.inbound("on_request", exchange)
        if reply is not None:
            return self._answer_with(reply)
        if exchange._rerouted_to is not None:
            if limited:
                limited.check(exchange._rerouted_to)
            route = await self._route(exchange._rerouted_to)
            access.check_path(config, request, self._target, router.holds_key(route))
        home = None
        if (stored := self._stored) is not None:
            delivery.is_always_whole = not self._target.passthrough
            if stored.matters:
                # Again, since a plugin may have named the key or changed the ids.
                await stored.check()
                home, delivery.watcher = stored.home(route), self._note_stored
        self._failover = Failover(self._forwarder(request_body), router, route, self._metrics, home)
        answer = await self._forward(self._failover)
        if request_body.size > UNCOUNTED:
            hold.shrink(
                max(hold.size - request_body.size, request_body.size)
            )  # The copy that was sent.
        return answer

    async def _list_models(self) -> UpstreamResponse:
        if any(pool.holds_key for pool in self._router.pools.values()):
            origins.guard_held_key(self._config, self._request)
        reply = await self._delivery.chain.inbound("on_request", self._exchange)
        if reply is not None:
            return self._answer_with(reply)
        return await list_models(self._router, self._exchange)

    async def _remember_listing(self, listing: Payload) -> None:
        if isinstance(listing, Reply) and (pool := self._router.own_listing):
            pool.remember(listing)

    async def _first_route(self, model: str | None) -> Route:
        """A request that names only a stored response takes the route that the response took."""
        if (stored := self._stored) is not None and model is None and stored.matters:
            await stored.check()
            if (origin := stored.origin) is not None:
                self._model = model = origin.model
                if self._router.match(model) is None:
                    model = origin.backend
        return await self._route(model)

    async def _note_stored(self, seen: Payload) -> None:
        assert self._stored is not None and self._failover is not None
        is_plugins = self._delivery.success == "answered"
        if is_plugins or (replica := self._failover.replica) is None:
            return
        await self._stored.note(json := seen._peek(), self._model, replica)
        if self._account is not None:
            self._account.see(json, self._services.unseen_output)

    # Tracing overrides these two.
    def _route(self, model: str | None) -> Awaitable[Route]:
        return self._router.route(model, self._exchange)

    def _forwarder(self, request_body: RequestBody) -> Forwarder:
        return Forwarder(
            self._request,
            self._target,
            request_body,
            self._exchange,
            self._delivery.chain,
            self._config,
        )

    async def _forward(self, failover: Failover) -> UpstreamResponse:
        answer = await failover.forward()
        return self._answer_with(answer) if isinstance(answer, Reply) else answer

    async def _ask_elsewhere(self, cut: StreamCut, is_unseen: bool) -> bool:
        """The answer broke off. If the client has seen none of it, another may take its place."""
        assert self._answer is not None
        self._answer.close()
        if self._failover is None or not (self._failover.may_follow(cut) and is_unseen):
            return False
        self._answer = await self._forward(self._failover)
        return True

    def can_move_on(self) -> bool:
        return self._failover is not None and self._failover.can_move_on()

    async def resume(self, cut: StreamCut, is_unseen: bool) -> Source | None:
        """The status has gone out, so only another stream will do."""
        with contextlib.suppress(Reject):
            if await self._ask_elsewhere(cut, is_unseen):
                answer, _ = source = self._source()
                is_stream = headers.media_type(answer.headers) == "text/event-stream"
                return source if is_stream and answer.status == 200 else None
        return None

    def _source(self) -> Source:
        assert self._answer is not None
        return self._answer, self._failover.forwarder.extra_usage if self._failover else None

    def _answer_with(self, reply: Reply) -> UpstreamResponse:
        """A plugin's reply as a backend would have sent it, which leaves the plugin's own as is."""
        self._delivery.success = "answered"
        exchange, reply_headers = self._exchange, headers.for_client(reply.headers)
        if wants_stream(exchange) and not reply.is_error:
            reply_headers["Content-Type"] = "text/event-stream"
            body = exchange._target.api.as_stream(exchange.body, reply.json)
        else:
            body = reply._current_bytes() or b""
        return BufferedResponse(reply.status, reply_headers, body)

    def _finish(self) -> None:
        exchange, meter, delivery = self._exchange, self._meter, self._delivery
        exchange.outcome, status = delivery.ending
        exchange.status = status
        exchange.stats._ended = time.monotonic()
        served = exchange.outcome == "ok" or exchange.stats.has_output
        model = self._metrics.model_label(self._model, self._router.knows, served)
        self._metrics.record(exchange, model, status, meter.blank, meter.gaps)
        if delivery.refused_by:
            self._metrics.rejections[delivery.refused_by,] += 1
        if account := self._account:
            self._metrics.key_requests[account.name, model, status] += 1
            failover = self._failover if delivery.success == "ok" else None
            account.close(self._services, model, failover.sent_at if failover else None)
        if (form := self._config.access_log) != "off":
            attempts = self._failover.attempts if self._failover else 0
            client = self._request.remote
            entry = entry_for(exchange, self._model, client, delivery.request_id, attempts)
            self._services.access_log.add(form, entry)
        delivery.chain.finish(exchange)
