"""Send a request to one replica: the `on_forward` hooks, then the wire."""

import functools
import re
from collections.abc import Awaitable
from dataclasses import dataclass
from urllib.parse import quote

from aiohttp import web

from tokenweir import headers, websocket
from tokenweir.backends.answer import Answer
from tokenweir.backends.replica import Replica
from tokenweir.chain import Chain, blame
from tokenweir.endpoints import Target
from tokenweir.errors import Failure, Reject
from tokenweir.exchange import Backend, Exchange
from tokenweir.intake import LARGE, Intake, let_streams_run
from tokenweir.reply import Reply
from tokenweir.upload import Upload
from tokenweir.usage import ExtraUsage, extra_usage


class Declined(Exception):
    """A plugin refused this backend. For a fallback that means "skip it", not "tell the client"."""

    def __init__(self, refusal: Reject) -> None:
        self.refusal = refusal


@dataclass(slots=True)
class Forwarder:
    request: web.BaseRequest
    target: Target
    intake: Intake
    exchange: Exchange
    chain: Chain
    #: What the last attempt asked for beyond the client's request.
    extra_usage: ExtraUsage | None = None

    def describe(self, replica: Replica) -> Backend:
        identify = functools.partial(replica.identify, self.exchange.headers)
        return Backend(replica.backend_name, replica.url, identify, replica.load)

    async def attempt(self, replica: Replica) -> Answer | Reply:
        exchange = self.exchange
        self.extra_usage = None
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
        if exchange.endpoint in ("chat", "completions") and exchange.body.get("stream") is True:
            dialect = await replica.identify(exchange.headers, insist=False)
            self.extra_usage = extra_usage(exchange, dialect)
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
            and self.request.query.get("model") == self.intake.model != model
        ):
            query = re.sub(r"(?<![^&])model=[^&]*", f"model={quote(model, safe='')}", query)
        sent_headers = headers.for_backend(exchange.headers)
        if exchange.endpoint == "other" and websocket.is_handshake(self.request):
            sent_headers["Upgrade"] = "websocket"
        return await self.send(replica, query, sent_headers, body)

    def send(
        self, replica: Replica, query: str, sent: headers.Headers, body: bytes | Upload
    ) -> Awaitable[Answer]:
        """Apart from `attempt`, for tracing to override."""
        return replica.send(self.exchange.method, self.target, query, sent, body)

    def encode(self) -> bytes | Upload:
        try:
            added = self.extra_usage.fields if self.extra_usage else None
            return self.intake.encode(self.exchange, added)
        except (TypeError, RecursionError) as error:
            suspects = self.chain.suspects("on_request", "on_forward")
            raise blame(suspects, "on_request or on_forward", error) from None
