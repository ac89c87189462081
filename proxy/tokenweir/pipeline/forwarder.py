"""One attempt at one replica: the `on_forward` hooks, the request, and the start of its answer."""

import functools
import io
import re
from collections.abc import Awaitable, Callable
from typing import Any, cast
from urllib.parse import quote

from aiohttp import hdrs, web
from msgspec import msgpack

from tokenweir.apis.endpoints import Target
from tokenweir.apis.messages import for_chat_server
from tokenweir.apis.optional_usage import ExtraUsage, ask_for_usage
from tokenweir.apis.translate.base import Json
from tokenweir.backends.client.aiohttp_response import UpstreamWebSocket
from tokenweir.backends.client.response import BufferedResponse, UpstreamResponse
from tokenweir.backends.embedded import Engine
from tokenweir.backends.on_demand import HAS_FALLBACK, OnDemand
from tokenweir.backends.replica import Replica
from tokenweir.config.engine import CLIENT_HEADER
from tokenweir.config.model import Config
from tokenweir.core.exchange import Backend, Exchange
from tokenweir.core.reply import Reply
from tokenweir.net import headers, websocket
from tokenweir.net.body_budget import UNCOUNTED
from tokenweir.net.upload import Upload
from tokenweir.pipeline import cache_salt
from tokenweir.pipeline.chat_requests import count_tokens, lacks_the_path, send_chat
from tokenweir.pipeline.observer import Observer
from tokenweir.pipeline.plugin_answers import EVENT_STREAM, Answer, as_if_sent, wants_stream
from tokenweir.pipeline.request_body import LARGE, RequestBody, let_streams_run
from tokenweir.pipeline.translation import (
    Keep,
    TranslatingFramer,
    Translation,
    check_is_chat,
    describe_server,
    speaks,
)
from tokenweir.pipeline.translation_edits import TranslationEdits
from tokenweir.plugin_host.chain import Chain, blame
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, Reject, Unreachable

# Beyond this, JSON from a path that we do not know is a download.
_LARGEST_OTHER_JSON = 8 * 2**20


class Declined(Exception):
    """A plugin refused this backend. For a fallback that means "skip it", not "tell the client"."""

    def __init__(self, refusal: Reject) -> None:
        self.refusal = refusal


class Forwarder:
    #: Of the last attempt: whether a plugin answered it, and what usage we asked for ourselves.
    is_answered = False
    extra_usage: ExtraUsage | None = None
    #: From the end of the `on_forward` hooks until the backend's answer begins.
    is_sending = False
    #: Set once the request has given up its place in the backend's queue while a hook waited.
    regain_place: Callable[[], Awaitable[None]] | None = None

    def __init__(
        self,
        config: Config,
        request: web.BaseRequest,
        exchange: Exchange,
        body: RequestBody,
        chain: Chain,
        observer: Observer | None,
        keep: Keep | None,
    ) -> None:
        self._keep = keep
        self._config = config
        self._request = request
        self.observer = observer
        self.exchange = exchange
        self.body = body
        self.chain = chain

    @property
    def client(self) -> str:
        """Who takes turns with the others."""
        return str(self.exchange.key_name or self._request.remote or "")

    def describe(self, replica: Replica) -> Backend:
        identify = functools.partial(replica.identify, self.exchange.headers)
        return Backend(replica.backend_name, replica.url, identify, replica.load)

    async def attempt(self, replica: Replica, is_unsure: bool, has_fallback: bool) -> Answer:
        """A plugin's answer, or else the replica's, which `receive` takes next."""
        exchange, observer = self.exchange, self.observer
        self.extra_usage = None
        if replica.holds_key:
            for name in headers.CREDENTIALS:
                exchange.headers.popall(name, None)
        exchange.backend = backend = self.describe(replica)
        if observer:
            observer.attempting(replica)
        try:
            target = exchange._target
            if may_translate := target.api.translator and not target.passthrough:
                backend.is_translated = await self._needs_translation(replica, is_unsure)
            try:
                reply = await self.chain.inbound("on_forward", exchange)
            except Reject as refusal:
                raise refusal if isinstance(refusal, Failure) else Declined(refusal) from None
            if reply is not None:
                self.is_answered = True
                return await as_if_sent(exchange, reply, self._config, self._keep)
            if self.regain_place:
                await self.regain_place()
            self.is_sending = True
            if backend.is_translated:
                return await self._send_translated(replica, has_fallback)
            json = target.api.without_translated_parts(exchange.body)
            if wants_stream(exchange) or exchange.key_name or exchange._chose_max_tokens:
                json = json | added if (added := await self._adapt(replica)) else json
            if exchange._client_target:
                return await self._send_chat(replica, json, has_fallback)
            answer = await self._send(replica, has_fallback, target, json)
            # Many a server has an API, but not its path for counting tokens.
            if may_translate and not target.api.generates and await lacks_the_path(answer):
                return await self._send_translated(replica, has_fallback)
            return answer
        except Reject as error:
            if observer:
                observer.attempt_failed(replica, error)
            raise
        finally:
            self.is_sending = False

    async def _send(
        self, replica: Replica, has_fallback: bool, target: Target, json: Json
    ) -> UpstreamResponse:
        exchange, observer = self.exchange, self.observer
        if is_large := self.body.size > LARGE:
            await let_streams_run()
        body = self._encode(json)
        if is_large:
            await let_streams_run()
        sent = self._headers_for(replica, has_fallback)
        query = self._query() if exchange._query else ""
        if exchange._client_target or target is not exchange._target:
            sent, query = for_chat_server(sent, query)
        sending = observer and observer.send(replica, target, query, sent, body)
        return await (sending or replica.send(exchange._method, target, query, sent, body))

    async def _needs_translation(self, replica: Replica, is_unsure: bool) -> bool:
        TranslationEdits.of(self.exchange).request.clear()
        if is_unsure and replica.health.is_up:  # It has just been asked, and did not say.
            is_spoken = replica.apis.known(self.exchange._prompt_api.endpoint)
        else:
            is_spoken = await speaks(replica, self.exchange)
        if is_spoken is False and is_unsure:
            # The chain was not shown chat, as a guard for this backend may count on.
            message = f"Backend {replica.backend_name} has only now said what it speaks; try again."
            raise Unreachable(message, 503, code="api_unknown", headers={"Retry-After": "1"})
        return is_spoken is False

    async def _send_translated(self, replica: Replica, has_fallback: bool) -> UpstreamResponse:
        """This attempt alone gets chat. Its answer comes back in the client's API."""
        exchange, make = self.exchange, self.exchange._target.api.translator
        assert make is not None
        translation = Translation(make(exchange.body, exchange.id), self._keep)
        server = await describe_server(replica, exchange.headers)
        try:
            json = translation.request(server)
            for edit in TranslationEdits.of(exchange).request:
                await edit(json)
        except Reject as refusal:
            raise Declined(refusal) from None
        chat = await self._send_chat(replica, json | await self._adapt(replica), has_fallback)
        try:
            if not isinstance(answer := await self.receive(chat), Reply):
                answer.framer = TranslatingFramer(translation, self._config.max_body)
                answer.headers[hdrs.CONTENT_TYPE] = EVENT_STREAM
                return answer
        except BaseException:
            chat.close()
            raise
        if exchange.generates:
            check_is_chat(answer)
        reply = await translation.reply(answer)
        return BufferedResponse(reply.status, reply.headers, reply._bytes or b"")

    async def _send_chat(
        self, replica: Replica, json: Json, has_fallback: bool
    ) -> UpstreamResponse:
        send = functools.partial(self._send, replica, has_fallback)
        if self.exchange.generates:
            return await send_chat(send, json)
        server = await describe_server(replica, self.exchange.headers)
        return await count_tokens(send, json, server.dialect)

    async def _adapt(self, replica: Replica) -> dict[str, Any]:
        """The fields that the core itself adds, which depend on the kind of server."""
        exchange, added = self.exchange, dict[str, Any]()
        api, options = exchange._target.api, self._config.backends[replica.backend_name]
        asks_usage = api.usage_is_optional and wants_stream(exchange)
        is_salted = exchange.key_name is not None and api.caches_prompts
        is_salted = is_salted and not getattr(options, "shared_cache", False)
        if not (asks_usage or is_salted or exchange._chose_max_tokens):
            return added
        assert exchange.backend is not None
        dialect = await exchange.backend.identify(insist=False)
        if exchange._chose_max_tokens:
            api.respell_limit(exchange.body, dialect)
        if asks_usage:
            running = exchange.running_usage
            self.extra_usage = ask_for_usage(api, exchange.body, dialect, replica.url, running)
            added |= self.extra_usage.fields if self.extra_usage else {}
        if is_salted:
            added |= cache_salt.fields(self._config.keys, exchange, dialect, replica.url)
        return added

    def snapshot(self) -> Callable[[], Json]:
        """What gives a new copy of the body as it is now."""
        if self.body.opaque is not None:
            return dict
        try:  # MessagePack escapes nothing, so it is written five times as quickly as JSON.
            return functools.partial(msgpack.decode, msgpack.encode(self.exchange.body))
        except (TypeError, ValueError, OverflowError, RecursionError):
            return functools.partial(jsonio.loads, cast(bytes, self._encode(self.exchange.body)))

    def _encode(self, json: Json) -> bytes | Upload:
        try:
            return self.body.encode(self.exchange, json)
        except (TypeError, RecursionError) as error:
            suspects = self.chain.suspects("on_request", "on_forward")
            raise blame(suspects, "on_request or on_forward", error) from None

    def _headers_for(self, replica: Replica, has_fallback: bool) -> headers.Headers:
        exchange = self.exchange
        sent = headers.for_backend(exchange.headers)
        if exchange._target.passthrough and websocket.is_handshake(self._request):
            sent[hdrs.UPGRADE] = "websocket"
        elif not exchange.is_repeatable:
            # A kept connection may close just as a request sets out, which then has to go again.
            sent[hdrs.CONNECTION] = "close"
        if type(replica) is Engine:
            sent[CLIENT_HEADER] = quote(self.client, errors="replace")
        if has_fallback and isinstance(replica, OnDemand):
            sent[HAS_FALLBACK] = "1"
        return sent

    def _query(self) -> str:
        """If the query named the model, it names the one that is sent."""
        query, model = self.exchange.query, self.exchange.body.get("model")
        if isinstance(model, str) and self._request.query.get("model") == self.body.model != model:
            return re.sub(r"(?<![^&])model=[^&]*", f"model={quote(model, safe='')}", query)
        return query

    async def receive(self, upstream: UpstreamResponse) -> Answer:
        """Read a whole reply. What it is decides that: a request for a stream may get an error."""
        exchange, kind = self.exchange, headers.media_type(upstream.headers)
        if self.body.size > UNCOUNTED:
            self.body.note_sent()
        if exchange._method == "HEAD" or type(upstream) is UpstreamWebSocket:
            return upstream
        if kind == EVENT_STREAM and upstream.status < 300:
            upstream.is_event_stream = True
        elif kind == EVENT_STREAM or (upstream.status == 200 and wants_stream(exchange)):
            # Some servers mislabel a stream, which must not take it round `on_stream`, or an error.
            upstream.unread(start := await upstream.read())
            upstream.is_event_stream = start.lstrip().startswith((b"d", b"e", b"i", b"r", b":"))
        is_known = exchange._target.api.replies_in_json
        if upstream.is_event_stream or not (is_known or headers.is_json(upstream.headers)):
            return upstream
        limit = self._config.max_reply if is_known else _LARGEST_OTHER_JSON
        is_too_large = (upstream.length or 0) > limit
        body = b"" if is_too_large else await upstream.read_all(UNCOUNTED)
        if len(body) > UNCOUNTED:
            body = await self._read_rest(upstream, body, limit)
        is_too_large = is_too_large or len(body) > limit
        if not is_known and (is_too_large or not body):
            upstream.unread(body)
            return upstream
        upstream.close()
        if is_too_large:
            message = f"The backend's reply is over {limit / 2**20:g} MiB (max_reply_mib)."
            raise Failure(message, 502, code="backend_reply_too_large")
        return Reply._from_wire(body, upstream.status, upstream.headers)

    async def _read_rest(self, upstream: UpstreamResponse, piece: bytes, limit: int) -> bytes:
        """The body, or a part of it that is over the limit."""
        # It grows in place, where joining pieces would take twice the memory.
        body, objects = io.BytesIO(), 0
        while piece and (size := body.tell() + body.write(piece)) <= limit:
            objects += jsonio.size_of_objects(piece)
            await self.body.hold.grow_reply(size, upstream.length, limit, objects)
            piece = await upstream.read()
        return body.getvalue()
