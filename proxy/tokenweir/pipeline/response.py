"""Write to the client: a whole reply, a relayed body, the start of a stream, or an error."""

import asyncio
import logging
from typing import Any

from aiohttp import hdrs, web
from multidict import istr

from tokenweir.apis.base import Api
from tokenweir.backends.client.aiohttp_response import UpstreamWebSocket
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.net import headers, websocket
from tokenweir.net.direct_response import DirectResponse, may_be_direct, write_message
from tokenweir.pipeline.client_connection import reset
from tokenweir.pipeline.translation import Translation
from tokenweir.plugin_host.chain import Chain, blame
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, Reject, StreamCut

log = logging.getLogger("tokenweir")
_REQUEST_ID = istr("X-Request-Id")


class Responder:
    #: How it ended. Both stay None if the client hangs up first.
    status: int | None = None
    error: Reject | None = None
    request_id: str | None = None
    #: Set if the chain sees chat, and the client spoke another API.
    translation: Translation | None = None
    _begun: web.StreamResponse | None = None

    def __init__(self, request: web.BaseRequest, exchange: Exchange, api: Api) -> None:
        self.request = request
        #: Where a stream is written.
        self.connection = request
        self._exchange = exchange
        self._api = api

    def translate(self, translation: Translation) -> None:
        self.translation = translation

    async def send_whole(
        self, reply: Reply, chain: Chain, as_stream: bool = False
    ) -> web.StreamResponse:
        status = reply.status
        try:
            if as_stream:
                body = await self._as_stream(reply)
            else:
                reply = await self.translation.reply(reply) if self.translation else reply
                body = reply._current_bytes() or b""
        except TypeError as error:
            raise blame(chain.suspects("on_response"), "on_response", error) from None
        if body is not reply._bytes:
            headers.forget_digests(reply.headers)
            if as_stream or not headers.is_json(reply.headers):
                kind = "text/event-stream" if as_stream else "application/json"
                reply.headers[hdrs.CONTENT_TYPE] = kind
        # A translated error may go out with a 200, if only an event makes its client act on it.
        self.status = max(status, reply.status)
        # It is sent now, so that it counts for as long as the client takes to read it.
        if (direct := self._direct(reply.status, reply.headers, body)) is None:
            sent = self._with_added(reply.headers)
            response = web.Response(body=body, status=reply.status, headers=sent)
            await self._send_now(response)
            return response
        protocol = self.request.protocol
        if (transport := protocol.transport) is None or transport.is_closing():
            raise ConnectionResetError
        write_message(transport, direct.head, body)
        if protocol.writing_paused:
            await self.request.writer.drain()
        return direct  # type: ignore[no-any-return]

    async def _send_now(self, response: web.Response) -> None:
        self._begun = response
        await response.prepare(self.request)
        await response.write_eof()

    async def _as_stream(self, reply: Reply) -> bytes:
        exchange, api = self._exchange, self._exchange._target.api
        if (translation := self.translation) is None:
            return api.as_stream(exchange.body, reply.json)
        events = api.events({"stream_options": {"include_usage": True}}, reply.json)
        return b"".join(map(translation.frames, events)) + await translation.last_frames(None)

    async def begin(
        self, status: int, sent: headers.Headers, length: int | None = None
    ) -> web.StreamResponse:
        self._begun = response = web.StreamResponse(status=status, headers=self._with_added(sent))
        if length is not None:
            response.content_length = length
        await response.prepare(self.request)
        return response

    async def begin_events(self, status: int, sent: headers.Headers) -> web.StreamResponse:
        """The head may be left for the `StreamWriter`, to go with the first events."""
        return self._direct(status, sent, None) or await self.begin(status, sent)

    def _direct(self, status: int, sent: headers.Headers, body: bytes | None) -> Any:
        """A `DirectResponse`, or None for the rare reply that is left to aiohttp."""
        if (request := self.request) is not self.connection or not may_be_direct(request, status):
            return None
        is_kept = request.keep_alive and not request.protocol.is_last  # type: ignore[attr-defined]
        direct: Any = DirectResponse(status, self._with_added(sent), body, is_kept)
        self._begun = direct
        return direct

    async def relay_body(self, head: Reply, upstream: UpstreamResponse) -> web.StreamResponse:
        response = await self.begin(head.status, head.headers, upstream.length)
        while self._exchange.method != "HEAD" and (data := await upstream.read()):
            await response.write(data)
        self.status = head.status
        return response

    async def relay_socket(self, upstream: UpstreamWebSocket, limit: int) -> web.StreamResponse:
        upstream.headers.update(websocket.UPGRADE)
        response = await self.begin(upstream.status, upstream.headers)
        response.force_close()
        protocol: Any = self.request.protocol
        protocol.set_parser(client := websocket.Side(protocol))
        self.end(upstream.status)
        await websocket.relay(client, upstream.side, limit, lambda: self.end(502))
        return response

    def send_error(self, error: Exception) -> web.StreamResponse:
        request, transport = self.request, self.request.transport
        if isinstance(error, ConnectionError) and (transport is None or transport.is_closing()):
            raise asyncio.CancelledError from error
        if not isinstance(error, Reject):
            log.error("Request %s failed", self._exchange.id, exc_info=error)
            error = Failure("The proxy failed; see its log.", 500, code="internal_error")
        self.end(error)
        if self._begun is not None and self._begun.prepared:
            # Too late for a status. A body that lacks its end is all that can show the failure.
            if transport is not None and request.version < (1, 1):
                reset(transport)  # In HTTP/1.0 an orderly close is how a complete body ends.
            else:
                request.protocol.force_close()
            return self._begun
        sent = self._with_added(headers.Headers({hdrs.CONTENT_TYPE: "application/json"}))
        sent.update(headers.sendable(headers.Headers(error.headers)))
        if self.translation:
            reply = self.translation.error_reply(error.status, error.json, sent)
            response = web.Response(body=reply._bytes, status=reply.status, headers=reply.headers)
        else:
            body = jsonio.dumps(self._api.error(error, self._exchange.headers))
            response = web.Response(body=body, status=error.status, headers=sent)
        if error.status == 408:
            response.force_close()
        return response

    def end(self, ending: int | Reject) -> None:
        """Note the status or the error that the client has been given."""
        if isinstance(ending, int):
            self.status = ending
            return
        self.error = ending
        ending._forget_origin()
        if isinstance(ending, StreamCut):
            log.warning("Request %s: %s", self._exchange.id, ending.message)

    def _with_added(self, own: headers.Headers) -> headers.Headers:
        if _REQUEST_ID not in own:
            given = None if self._exchange._parent else self.request.headers.get(_REQUEST_ID)
            own[_REQUEST_ID] = given or self._exchange.id
        if added := self._exchange.response_headers:
            own.update(added)
            if hdrs.ACCESS_CONTROL_ALLOW_ORIGIN in added:
                own.add(hdrs.VARY, "Origin")
        # If a plugin's word on these were wrong, the client would wait for bytes that never come.
        own.popall(hdrs.CONTENT_LENGTH, None)
        own.popall(hdrs.TRANSFER_ENCODING, None)
        self.request_id = own[_REQUEST_ID]
        return headers.sendable(own)
