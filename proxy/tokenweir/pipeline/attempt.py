"""Send a request to one replica: the `on_forward` hooks, then the wire."""

import functools
import re
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from aiohttp import web

from tokenweir.apis.endpoints import Target
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.embedded import HAS_FALLBACK, Engine
from tokenweir.backends.replica import Replica
from tokenweir.config.engine import CLIENT_HEADER
from tokenweir.config.model import Config
from tokenweir.core.exchange import Backend, Exchange
from tokenweir.core.reply import Reply
from tokenweir.net import headers, websocket
from tokenweir.net.upload import Upload
from tokenweir.pipeline import cache_salt
from tokenweir.pipeline.request_body import LARGE, RequestBody, let_streams_run
from tokenweir.pipeline.usage_injection import ExtraUsage, extra_usage
from tokenweir.plugin_host.chain import Chain, blame
from tokenweir.util.errors import Failure, Reject


class Declined(Exception):
    """A plugin refused this backend. For a fallback that means "skip it", not "tell the client"."""

    def __init__(self, refusal: Reject) -> None:
        self.refusal = refusal


@dataclass(slots=True)
class Forwarder:
    request: web.BaseRequest
    target: Target
    request_body: RequestBody
    exchange: Exchange
    chain: Chain
    config: Config
    #: What the last attempt asked for beyond the client's request.
    extra_usage: ExtraUsage | None = None
    #: The fields that the last attempt sent on top of the body that the plugins saw.
    added: dict[str, Any] | None = None
    #: Whether another backend could be tried after this attempt.
    has_fallback: bool = False

    @property
    def client(self) -> str:
        """Who takes turns with the others."""
        return str(self.exchange.key_name or self.request.remote or "")

    def describe(self, replica: Replica) -> Backend:
        identify = functools.partial(replica.identify, self.exchange.headers)
        return Backend(replica.backend_name, replica.url, identify, replica.load)

    async def attempt(self, replica: Replica) -> UpstreamResponse | Reply:
        exchange = self.exchange
        self.extra_usage = self.added = None
        if replica.holds_key:
            for name in headers.CREDENTIALS:
                exchange.headers.popall(name, None)
        exchange.backend = self.describe(replica)
        try:
            reply = await self.chain.inbound("on_forward", exchange)
        except Reject as refusal:
            if not isinstance(refusal, Failure):
                raise Declined(refusal) from None
            raise
        if reply is not None:
            return reply
        is_stream = exchange.body.get("stream") is True
        asks_usage = is_stream and exchange.endpoint in ("chat", "completions")
        is_salted = exchange.key_name is not None and self._is_salted(replica)
        if asks_usage or is_salted or exchange._chose_max_tokens:
            await self._adapt(replica, asks_usage, is_salted)
        if is_large := self.request.content.total_bytes > LARGE:
            await let_streams_run()
        body = self.encode()
        if is_large:
            await let_streams_run()
        query = self.request.raw_path.partition("?")[2]
        model = exchange.body.get("model")
        if (
            query
            and isinstance(model, str)
            and self.request.query.get("model") == self.request_body.model != model
        ):
            query = re.sub(r"(?<![^&])model=[^&]*", f"model={quote(model, safe='')}", query)
        sent_headers = headers.for_backend(exchange.headers)
        if exchange.endpoint == "other" and websocket.is_handshake(self.request):
            sent_headers["Upgrade"] = "websocket"
        elif not exchange.is_repeatable:
            # A kept connection may close just as a request sets out, which then has to go again.
            sent_headers["Connection"] = "close"
        if isinstance(replica, Engine):
            sent_headers[CLIENT_HEADER] = quote(self.client, errors="replace")
            if self.has_fallback:
                sent_headers[HAS_FALLBACK] = "1"
        return await self.send(replica, query, sent_headers, body)

    def _is_salted(self, replica: Replica) -> bool:
        is_shared = getattr(self.config.backends[replica.backend_name], "shared_cache", False)
        is_json = self.request_body.opaque is None
        return is_json and not is_shared and self.exchange.endpoint in cache_salt.ENDPOINTS

    async def _adapt(self, replica: Replica, asks_usage: bool, is_salted: bool) -> None:
        """What the core itself asks of a server depends on which server it is."""
        exchange, body = self.exchange, self.exchange.body
        dialect = await replica.identify(exchange.headers, insist=False)
        if exchange._chose_max_tokens and dialect == "openai" and "max_tokens" in body:
            # OpenAI's reasoning models take no other spelling.
            body.setdefault("max_completion_tokens", body.pop("max_tokens"))
        self.added = {}
        if asks_usage and (extra := extra_usage(exchange, dialect)):
            self.extra_usage = extra
            self.added |= extra.fields
        if is_salted:
            self.added |= cache_salt.fields(self.config.keys, exchange, dialect, replica.url)

    def send(
        self, replica: Replica, query: str, sent: headers.Headers, body: bytes | Upload
    ) -> Awaitable[UpstreamResponse]:
        """Apart from `attempt`, for tracing to override."""
        return replica.send(self.exchange.method, self.target, query, sent, body)

    def encode(self) -> bytes | Upload:
        try:
            return self.request_body.encode(self.exchange, self.added)
        except (TypeError, RecursionError) as error:
            suspects = self.chain.suspects("on_request", "on_forward")
            raise blame(suspects, "on_request or on_forward", error) from None
