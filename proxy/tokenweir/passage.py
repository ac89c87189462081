"""One request's way through the proxy, from its first byte to `on_finish`."""

import asyncio
import contextlib
import logging
import socket
import struct
import time

from aiohttp import web
from multidict import istr

from tokenweir import access, headers, jsonio, origins, shapes, websocket
from tokenweir.account import Account
from tokenweir.backends.answer import Answer, SocketAnswer, StoredAnswer
from tokenweir.backends.catalog import list_models
from tokenweir.backends.routing import Router
from tokenweir.chain import blame
from tokenweir.config import Config
from tokenweir.endpoints import GENERATING, Target
from tokenweir.errors import Failure, Reject, StreamCut
from tokenweir.exchange import Exchange, Outcome
from tokenweir.failover import Failover
from tokenweir.forwarding import Forwarder
from tokenweir.intake import Intake, read_request
from tokenweir.meter import Meter
from tokenweir.relay import Relay, Source
from tokenweir.reply import Reply
from tokenweir.services import Services

log = logging.getLogger("tokenweir")
_REQUEST_ID = istr("X-Request-Id")
_HUNG_UP = 499  # As nginx logs it.
# Beyond this, JSON from a path that we do not know is a download.
_LARGEST_OTHER_JSON = 8 * 2**20


class Passage:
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
        self._exchange = Exchange(
            request.method, target.path, target.endpoint, request.headers.copy()
        )
        self._meter = Meter(self._exchange)
        self._chain = config.chain
        self._model: str | None = None
        self._request_id: str | None = None
        self._client_streams = False
        self._account: Account | None = None
        self._failover: Failover | None = None
        self._intake: Intake | None = None
        self._answer: Answer | None = None
        self._stream: web.StreamResponse | None = None
        self._success: Outcome = "ok"
        # Stands unless the exchange gets to some other end.
        self._ending: tuple[Outcome, int] = ("cancelled", _HUNG_UP)

    async def run(self) -> web.StreamResponse:
        self._metrics.in_flight += 1
        try:
            self._answer = await self._obtain_answer()
            while True:
                try:
                    return await self._deliver(self._answer)
                except StreamCut as cut:
                    if not await self._ask_elsewhere(cut, is_unseen=self._stream is None):
                        raise
        except Exception as error:
            return self._fail(error)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # Nobody cancelled the request, so a hook awaited something that had been.
            suspects = self._chain.suspects("on_request", "on_forward", "on_response", "on_stream")
            return self._fail(blame(suspects, "a hook", error))
        finally:
            self._metrics.in_flight -= 1
            if self._answer is not None:
                self._answer.close()
            if self._failover is not None:
                self._failover.close()
            if self._intake is not None:
                self._intake.close()
            self._finish()

    def cut_short(self) -> None:
        if self._answer is not None:
            self._answer.interrupt(StreamCut("The proxy is shutting down.", 503))

    async def _obtain_answer(self) -> Answer:
        request, exchange, router, config = (
            self._request,
            self._exchange,
            self._router,
            self._config,
        )
        if config.cors:
            exchange.response_headers.update(origins.cors_headers(config, request))
        limited = None
        if config.keys:
            self._account = account = Account(config, exchange)
            limited = account.key if account.key.models is not None else None
        self._intake = intake = await read_request(
            request, exchange, config, needs_model=bool(limited) or not router.is_trivial
        )
        self._model = intake.model
        self._client_streams = self._wants_stream()
        if limited:
            access.check_models(limited, request, exchange, intake)
        if exchange.endpoint == "models" and (limited or not router.own_listing):
            origins.check(config, request, any(pool.holds_key for pool in router.pools.values()))
            reply = await self._chain.inbound("on_request", exchange)
            if reply is not None:
                return self._answer_with(reply)
            return await list_models(router, exchange)
        route = await router.route(intake.model, exchange)
        self._chain = route.chain
        access.check_path(config, request, self._target, router.holds_key(route))
        if self._account is not None:
            await self._account.open(self._services.hub)
        reply = await route.chain.inbound("on_request", exchange)
        if reply is not None:
            return self._answer_with(reply)
        if exchange._rerouted_to is not None:
            if limited:
                limited.check(exchange._rerouted_to)
            route = await router.route(exchange._rerouted_to, exchange)
            access.check_path(config, request, self._target, router.holds_key(route))
        forwarder = Forwarder(request, self._target, intake, exchange, self._chain)
        self._failover = Failover(forwarder, router, route, self._metrics)
        return await self._forward(self._failover)

    async def _forward(self, failover: Failover) -> Answer:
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

    async def _after_cut_stream(self, cut: StreamCut, is_unseen: bool) -> Source | None:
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

    def _answer_with(self, reply: Reply) -> Answer:
        """A plugin's reply as a backend would have sent it, which leaves the plugin's own as is."""
        self._success = "answered"
        exchange, reply_headers = self._exchange, headers.for_client(reply.headers)
        if self._wants_stream() and not reply.is_error:
            reply_headers["Content-Type"] = "text/event-stream"
            body = shapes.as_stream(exchange, reply.json)
        else:
            body = reply._current_bytes() or b""
        return StoredAnswer(reply.status, reply_headers, body)

    def _wants_stream(self) -> bool:
        return self._exchange.endpoint in GENERATING and self._exchange.body.get("stream") is True

    async def _deliver(self, answer: Answer) -> web.StreamResponse:
        """The answer decides how it is relayed: a request for a stream may get a JSON error."""
        if isinstance(answer, SocketAnswer):
            return await self._deliver_socket(answer)
        exchange = self._exchange
        if exchange.method == "HEAD":
            return await self._deliver_opaque(answer)
        if await self._is_event_stream(answer):
            return await self._deliver_events(answer)
        if exchange.endpoint not in ("audio", "other"):
            body = await answer.read_all()
        else:
            body = (
                await answer.read_all(_LARGEST_OTHER_JSON)
                if headers.is_json(answer.headers)
                else b""
            )
            if not body or len(body) > _LARGEST_OTHER_JSON:
                answer.unread(body)
                return await self._deliver_opaque(answer)
        answer.close()
        reply = Reply._from_wire(body, answer.status, answer.headers)
        self._meter.see_reply(reply)
        if exchange.path == "/v1/models" and (pool := self._router.own_listing):
            pool.remember(reply)
        final = await self._chain.outbound(exchange, reply)
        # A plugin that put its own reply in place of an error, or asked the backend for a whole
        # one, has not changed what the client is waiting for.
        is_plugins_doing = (
            final is not reply or reply.status != answer.status or not self._wants_stream()
        )
        return self._respond(
            final, self._client_streams and is_plugins_doing and not final.is_error
        )

    async def _is_event_stream(self, answer: Answer) -> bool:
        is_labelled = headers.media_type(answer.headers) == "text/event-stream"
        if is_labelled and answer.status < 300:
            return True
        if not (is_labelled or (answer.status == 200 and self._wants_stream())):
            return False
        # Some servers mislabel a stream, which must not take it round `on_stream`, or an error.
        answer.unread(start := await answer.read())
        return start.lstrip().startswith((b"d", b"e", b"i", b"r", b":"))

    def _respond(self, reply: Reply, as_stream: bool = False) -> web.Response:
        try:
            body = (
                shapes.as_stream(self._exchange, reply.json)
                if as_stream
                else reply._current_bytes()
            )
        except TypeError as error:
            raise blame(self._chain.suspects("on_response"), "on_response", error) from None
        if body is not reply._bytes:
            headers.forget_digests(reply.headers)
            if as_stream or not headers.is_json(reply.headers):
                reply.headers["Content-Type"] = (
                    "text/event-stream" if as_stream else "application/json"
                )
        reply.headers.popall("Content-Length", None)
        sent = self._with_added(reply.headers)
        response = web.Response(body=body, status=reply.status, headers=sent)
        self._end_with(reply.status)
        return response

    def _with_added(self, own: headers.Headers) -> headers.Headers:
        own.setdefault(_REQUEST_ID, self._request.headers.get(_REQUEST_ID) or self._exchange.id)
        own.update(self._exchange.response_headers)
        self._request_id = own[_REQUEST_ID]
        return headers.sendable(own)

    async def _deliver_events(self, answer: Answer) -> web.StreamResponse:
        answer.headers["X-Accel-Buffering"] = "no"
        self._stream = response = web.StreamResponse(
            status=answer.status, headers=self._with_added(answer.headers)
        )
        relay = Relay(
            self._exchange, self._source(), self._meter, self._config, self._after_cut_stream
        )
        try:
            await relay.run(self._chain, self._request, response)
        finally:
            # Clients hang up as soon as they have read the end, which is no cancellation.
            if relay.error is not None:
                self._end_in(relay.error)
            elif relay.ended:
                self._end_with(502 if self._meter.saw_error else answer.status)
        return response

    async def _deliver_opaque(self, answer: Answer) -> web.StreamResponse:
        """Audio and files are relayed as they come. Plugins see the status and headers."""
        bodiless = Reply._from_wire(b"", answer.status, answer.headers)
        reply = await self._chain.outbound(self._exchange, bodiless)
        if reply._current_bytes():
            return self._respond(reply)
        sent = self._with_added(reply.headers)
        self._stream = response = web.StreamResponse(status=reply.status, headers=sent)
        response.content_length = answer.length
        await response.prepare(self._request)
        while data := await answer.read():
            await response.write(data)
        self._end_with(reply.status)
        return response

    async def _deliver_socket(self, answer: SocketAnswer) -> web.StreamResponse:
        self._stream = response = websocket.accept(answer.socket, self._config.max_body)
        response.headers.update(self._with_added(answer.headers))
        if not response.can_prepare(self._request):
            raise Reject("This is not a valid WebSocket handshake.")
        await response.prepare(self._request)
        self._end_with(answer.status)
        if await websocket.relay(response, answer.socket):
            self._end_with(502)
        return response

    def _fail(self, error: Exception) -> web.StreamResponse:
        transport = self._request.transport
        if isinstance(error, ConnectionError) and (transport is None or transport.is_closing()):
            raise asyncio.CancelledError from error
        if not isinstance(error, Reject):
            log.error("Request %s failed", self._exchange.id, exc_info=error)
            error = Failure("The proxy failed; see its log.", 500, code="internal_error")
        self._end_in(error)
        if self._stream is not None and self._stream.prepared:
            # Too late for a status. A body that lacks its end is all that can show the failure.
            if transport is not None:
                _break_off(transport, reset=self._request.version < (1, 1))
            return self._stream
        sent = self._with_added(headers.Headers({"Content-Type": "application/json"}))
        sent.update(headers.sendable(headers.Headers(error.headers)))
        response = web.Response(body=jsonio.dumps(error.json), status=error.status, headers=sent)
        if error.status == 408:
            response.force_close()
        return response

    def _end_with(self, status: int) -> None:
        failed = status >= 400 or self._meter.saw_error
        self._ending = ("failed" if failed and self._success == "ok" else self._success, status)

    def _end_in(self, error: Reject) -> None:
        self._ending = ("failed" if isinstance(error, Failure) else "rejected", error.status)
        if isinstance(error, StreamCut):
            log.warning("Request %s: %s", self._exchange.id, error.message)
        elif error._plugin and not isinstance(error, Failure):
            self._metrics.rejections.labels(error._plugin).inc()

    def _finish(self) -> None:
        exchange, meter = self._exchange, self._meter
        exchange.outcome, status = self._ending
        exchange.status = status
        exchange.stats._ended = time.monotonic()
        served = exchange.outcome == "ok" or exchange.stats.has_output
        model = self._metrics.model_label(self._model, self._router.knows, served)
        self._metrics.record(exchange, model, status, meter.blank, meter.gaps)
        if account := self._account:
            self._metrics.record_key(account.name, model, status, account.close())
        if self._config.access_log != "off":
            self._services.access_log.add(self._config.access_log, self._log_entry())
        self._chain.finish(exchange)

    def _log_entry(self) -> dict[str, object]:
        exchange, stats, backend = self._exchange, self._exchange.stats, self._exchange.backend
        attempts = self._failover.attempts if self._failover else 0
        return {
            "method": exchange.method,
            "path": exchange.path,
            "status": exchange.status,
            "outcome": exchange.outcome,
            "id": exchange.id,
            "x_request_id": None if self._request_id == exchange.id else self._request_id,
            "client": self._request.remote,
            "key": exchange.key_name,
            "model": self._model,
            "backend": backend and backend.name,
            "replica": backend and backend.url,
            "retries": attempts - 1 if attempts > 1 else None,
            "input_tokens": stats.input_tokens,
            "cached_tokens": stats.cached_tokens,
            "output_tokens": stats.output_tokens,
            "ttft_ms": stats.ttft and round(stats.ttft * 1000),
            "duration_ms": round(stats.duration * 1000),
        }


def _break_off(transport: asyncio.Transport, reset: bool) -> None:
    if reset:
        # In HTTP/1.0 an orderly close is how a complete body ends.
        no_linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, no_linger
        )
        transport.abort()
    else:
        transport.close()
