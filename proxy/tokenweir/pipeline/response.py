"""Give the client its answer or its error, and note how that ended."""

import asyncio
import io
import logging

from aiohttp import hdrs, web
from multidict import istr

from tokenweir.apis.endpoints import GENERATING
from tokenweir.backends.client.aiohttp_response import UpstreamWebSocket
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.config.model import Config
from tokenweir.core.exchange import Exchange, Outcome
from tokenweir.core.reply import Reply
from tokenweir.net import headers, websocket
from tokenweir.net.body_budget import UNCOUNTED, Hold
from tokenweir.pipeline.client_connection import reset
from tokenweir.pipeline.stream import Relay, Resumption, Source, Watcher
from tokenweir.pipeline.token_meter import TokenMeter
from tokenweir.plugin_host.chain import blame
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, Reject, StreamCut

log = logging.getLogger("tokenweir")
_REQUEST_ID = istr("X-Request-Id")
_HUNG_UP = 499  # As nginx logs it.
# Beyond this, JSON from a path that we do not know is a download.
_LARGEST_OTHER_JSON = 8 * 2**20


def wants_stream(exchange: Exchange) -> bool:
    return exchange.endpoint in GENERATING and exchange.body.get("stream") is True


class Delivery:
    def __init__(
        self, config: Config, request: web.BaseRequest, exchange: Exchange, meter: TokenMeter
    ) -> None:
        self._config = config
        self._request = request
        self._exchange = exchange
        self._meter = meter
        self.chain = config.chain
        #: What the client asked for, whatever the plugins then asked the backend for.
        self.client_streams = False
        #: Is shown a whole reply, or each event that is more than a token, before the plugins are.
        self.watcher: Watcher | None = None
        #: The request's part of the memory for bodies, and then the reply's.
        self.holds: list[Hold] = []
        #: For a reply in a format that the plugins know, which must not get round them by its size.
        self.is_always_whole = False
        self.success: Outcome = "ok"
        #: Stands unless the exchange gets to some other end.
        self.ending: tuple[Outcome, int] = ("cancelled", _HUNG_UP)
        self.refused_by: str | None = None
        self.request_id: str | None = None
        self._begun: web.StreamResponse | None = None

    @property
    def has_begun(self) -> bool:
        return self._begun is not None

    def close(self) -> None:
        self.watcher = None  # It refers back to the request.
        for hold in self.holds:
            hold.shrink()

    async def deliver(self, source: Source, resumption: Resumption) -> web.StreamResponse:
        """The answer decides how it is relayed: a request for a stream may get a JSON error."""
        answer, _ = source
        if isinstance(answer, UpstreamWebSocket):
            return await self._deliver_socket(answer)
        exchange = self._exchange
        if exchange.method == "HEAD":
            return await self._deliver_opaque(answer)
        if await self._is_event_stream(answer):
            return await self._deliver_events(source, resumption)
        if exchange.endpoint not in ("audio", "other") or self.is_always_whole:
            limit = self._config.max_reply
            if (answer.length or 0) > limit or len(
                body := await self._read_whole(answer, limit)
            ) > limit:
                message = f"The backend's reply is over {limit / 2**20:g} MiB (max_reply_mib)."
                raise Failure(message, 502, code="backend_reply_too_large")
        else:
            limit = _LARGEST_OTHER_JSON
            body = await self._read_whole(answer, limit) if headers.is_json(answer.headers) else b""
            if not body or len(body) > limit:
                answer.unread(body)
                return await self._deliver_opaque(answer)
        answer.close()
        reply = Reply._from_wire(body, answer.status, answer.headers)
        self._meter.see_reply(reply)
        if self.watcher is not None:
            await self.watcher(reply)
        final = await self.chain.outbound(exchange, reply)
        # A plugin that put its own reply in place of an error, or asked the backend for a whole
        # one, has not changed what the client is waiting for.
        is_plugins_doing = (
            final is not reply or reply.status != answer.status or not wants_stream(self._exchange)
        )
        as_stream = self.client_streams and is_plugins_doing and not final.is_error
        response = self._respond(final, as_stream)
        if len(body) > UNCOUNTED:
            # Sent from here, so that it counts for as long as the client takes to read it.
            self._begun = response
            await response.prepare(self._request)
            await response.write_eof()
        return response

    async def _read_whole(self, answer: UpstreamResponse, limit: int) -> bytes:
        """The body, or a part of it that is over the limit."""
        start = await answer.read_all(UNCOUNTED)
        if len(start) <= UNCOUNTED:
            return start
        # It grows in place, where joining pieces would take twice the memory.
        body, piece = io.BytesIO(), start
        while piece and (size := body.tell() + body.write(piece)) <= limit:
            await self._make_room(size, min(answer.length or limit, limit))
            piece = await answer.read()
        return body.getvalue()

    async def _make_room(self, size: int, may_reach: int) -> None:
        if len(self.holds) == 1:
            self.holds.append(self.holds[0].for_reply())
        # Once as it was read, and once as it is parsed or sent.
        await self.holds[1].grow(2 * size, 2 * may_reach)

    async def _is_event_stream(self, answer: UpstreamResponse) -> bool:
        is_labelled = headers.media_type(answer.headers) == "text/event-stream"
        if is_labelled and answer.status < 300 and self.success == "ok":
            return True
        if not (is_labelled or (answer.status == 200 and wants_stream(self._exchange))):
            return False
        # Some servers mislabel a stream, which must not take it round `on_stream`, or an error.
        answer.unread(start := await answer.read())
        return start.lstrip().startswith((b"d", b"e", b"i", b"r", b":"))

    def _respond(self, reply: Reply, as_stream: bool = False) -> web.Response:
        try:
            body = (
                self._exchange._target.api.as_stream(self._exchange.body, reply.json)
                if as_stream
                else reply._current_bytes()
            )
        except TypeError as error:
            raise blame(self.chain.suspects("on_response"), "on_response", error) from None
        if body is not reply._bytes:
            headers.forget_digests(reply.headers)
            if as_stream or not headers.is_json(reply.headers):
                reply.headers["Content-Type"] = (
                    "text/event-stream" if as_stream else "application/json"
                )
        sent = self._with_added(reply.headers)
        response = web.Response(body=body, status=reply.status, headers=sent)
        self._end_with(reply.status)
        return response

    def _with_added(self, own: headers.Headers) -> headers.Headers:
        own.setdefault(_REQUEST_ID, self._request.headers.get(_REQUEST_ID) or self._exchange.id)
        if added := self._exchange.response_headers:
            own.update(added)
            if hdrs.ACCESS_CONTROL_ALLOW_ORIGIN in added:
                own.add("Vary", "Origin")
        # If a plugin's word on these were wrong, the client would wait for bytes that never come.
        own.popall(hdrs.CONTENT_LENGTH, None)
        own.popall(hdrs.TRANSFER_ENCODING, None)
        self.request_id = own[_REQUEST_ID]
        return headers.sendable(own)

    async def _deliver_events(self, source: Source, resumption: Resumption) -> web.StreamResponse:
        answer, _ = source
        answer.headers["X-Accel-Buffering"] = "no"
        self._begun = response = web.StreamResponse(
            status=answer.status, headers=self._with_added(answer.headers)
        )
        relay = Relay(
            self._exchange,
            source,
            self._meter,
            self._config,
            resumption,
            self.watcher,
            self._make_room,
        )
        try:
            await relay.run(self.chain, self._request, response)
        finally:
            # Clients hang up as soon as they have read the end, which is no cancellation.
            if relay.error is not None:
                self._end_in(relay.error)
            elif relay.ended:
                self._end_with(502 if self._meter.saw_error else answer.status)
        return response

    async def _deliver_opaque(self, answer: UpstreamResponse) -> web.StreamResponse:
        """Audio and files are relayed as they come. Plugins see the status and headers."""
        bodiless = Reply._from_wire(b"", answer.status, answer.headers)
        reply = await self.chain.outbound(self._exchange, bodiless)
        if reply._current_bytes():
            return self._respond(reply)
        sent = self._with_added(reply.headers)
        self._begun = response = web.StreamResponse(status=reply.status, headers=sent)
        response.content_length = answer.length
        await response.prepare(self._request)
        while self._exchange.method != "HEAD" and (data := await answer.read()):
            await response.write(data)
        self._end_with(reply.status)
        return response

    async def _deliver_socket(self, answer: UpstreamWebSocket) -> web.StreamResponse:
        self._begun = response = websocket.accept(answer.socket, self._config.max_body)
        response.headers.update(self._with_added(answer.headers))
        if not response.can_prepare(self._request):
            raise Reject("This is not a valid WebSocket handshake.")
        await response.prepare(self._request)
        self._end_with(answer.status)
        if await websocket.relay(response, answer.socket):
            self._end_with(502)
        return response

    def fail(self, error: Exception) -> web.StreamResponse:
        transport = self._request.transport
        if isinstance(error, ConnectionError) and (transport is None or transport.is_closing()):
            raise asyncio.CancelledError from error
        if not isinstance(error, Reject):
            log.error("Request %s failed", self._exchange.id, exc_info=error)
            error = Failure("The proxy failed; see its log.", 500, code="internal_error")
        self._end_in(error)
        if self._begun is not None and self._begun.prepared:
            # Too late for a status. A body that lacks its end is all that can show the failure.
            if transport is not None and self._request.version < (1, 1):
                reset(transport)  # In HTTP/1.0 an orderly close is how a complete body ends.
            else:
                self._request.protocol.force_close()
            return self._begun
        sent = self._with_added(headers.Headers({"Content-Type": "application/json"}))
        sent.update(headers.sendable(headers.Headers(error.headers)))
        body = jsonio.dumps(self._exchange._target.api.error(error, self._exchange.headers))
        response = web.Response(body=body, status=error.status, headers=sent)
        if error.status == 408:
            response.force_close()
        return response

    def _end_with(self, status: int) -> None:
        failed = status >= 400 or self._meter.saw_error
        self.ending = ("failed" if failed and self.success == "ok" else self.success, status)

    def _end_in(self, error: Reject) -> None:
        self.ending = ("failed" if isinstance(error, Failure) else "rejected", error.status)
        error._forget_origin()
        if isinstance(error, StreamCut):
            log.warning("Request %s: %s", self._exchange.id, error.message)
        elif not isinstance(error, Failure):
            self.refused_by = error._plugin
