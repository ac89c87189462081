"""Send a request to the first of its route's replicas and fallbacks that can be reached."""

import functools
import re
from dataclasses import dataclass
from urllib.parse import quote

from aiohttp import web

from tokenweir import headers, jsonio, websocket
from tokenweir.backends.answer import Answer
from tokenweir.backends.replica import Replica
from tokenweir.chain import Chain, blame
from tokenweir.endpoints import Target
from tokenweir.errors import Failure, Reject, Unreachable
from tokenweir.exchange import Backend, Exchange
from tokenweir.intake import Intake, let_streams_run
from tokenweir.reply import Reply
from tokenweir.upload import Upload
from tokenweir.usage import ExtraUsage, extra_usage


@dataclass(slots=True)
class Forwarder:
    request: web.BaseRequest
    target: Target
    intake: Intake
    exchange: Exchange
    chain: Chain
    #: What the last attempt asked for beyond the client's request.
    extra_usage: ExtraUsage | None = None

    async def forward(self, attempts: list[tuple[Replica, str | None]]) -> Answer | Reply:
        """Try each replica, under the model name given with it."""
        exchange = self.exchange
        if len(attempts) > 1:
            body, sent_headers = self._encode(), exchange.headers.copy()
        first_failure: tuple[Reject, Backend | None] | None = None
        for replica, upstream_model in attempts:
            if first_failure:
                exchange.headers = sent_headers.copy()
                exchange.body = (
                    jsonio.loads(body)
                    if self.intake.opaque is None and isinstance(body, bytes)
                    else {}
                )
            if upstream_model is not None:
                exchange.body["model"] = upstream_model
            # Counted from now, so that requests which arrive together spread over the replicas.
            replica.in_flight += 1
            try:
                return await self._attempt(replica)
            except Unreachable as failure:
                first_failure = first_failure or (failure, exchange.backend)
            except _Declined as declined:
                # A 5xx is about this backend, not about the request.
                if not first_failure and declined.refusal.status < 500:
                    raise declined.refusal from None
                first_failure = first_failure or (declined.refusal, exchange.backend)
            finally:
                replica.in_flight -= 1
        assert first_failure is not None
        exchange.backend = first_failure[1]
        raise first_failure[0]

    async def _attempt(self, replica: Replica) -> Answer | Reply:
        exchange = self.exchange
        self.extra_usage = None
        if replica.holds_key:
            for name in headers.CREDENTIALS:
                exchange.headers.popall(name, None)
        identify = functools.partial(replica.identify, exchange.headers)
        exchange.backend = Backend(replica.backend_name, replica.url, identify)
        try:
            reply = await self.chain.inbound("on_forward", exchange)
        except Reject as refusal:
            if not isinstance(refusal, Failure):
                raise _Declined(refusal) from None
            raise
        if reply is not None:
            return reply
        if exchange.endpoint in ("chat", "completions") and exchange.body.get("stream") is True:
            dialect = await replica.identify(exchange.headers, insist=False)
            self.extra_usage = extra_usage(exchange, dialect)
        size = self.request.content.total_bytes
        await let_streams_run(size)
        body = self._encode()
        await let_streams_run(size)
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
        return await replica.send(exchange.method, self.target, query, sent_headers, body)

    def _encode(self) -> bytes | Upload:
        try:
            added = self.extra_usage.fields if self.extra_usage else None
            return self.intake.encode(self.exchange, added)
        except (TypeError, RecursionError) as error:
            suspects = self.chain.suspects("on_request", "on_forward")
            raise blame(suspects, "on_request or on_forward", error) from None


class _Declined(Exception):
    """A plugin refused this backend. For a fallback that means "skip it", not "tell the client"."""

    def __init__(self, refusal: Reject) -> None:
        self.refusal = refusal
