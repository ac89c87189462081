"""The proxy's own request path, with a tracer told of each turn that it takes."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable

from aiohttp import web

from tokenweir.apis.endpoints import Target
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.replica import Replica
from tokenweir.backends.router import Router
from tokenweir.config.describe import describe_destinations
from tokenweir.config.model import Config, Route
from tokenweir.core.reply import Reply
from tokenweir.debug.tracing.chain import TracedChain
from tokenweir.debug.tracing.diff import Snapshot
from tokenweir.debug.tracing.display import Display
from tokenweir.debug.tracing.masking import MASK, scheme_of
from tokenweir.debug.tracing.streams import Tap
from tokenweir.debug.tracing.trace import CORE, Step, Trace
from tokenweir.debug.tracing.tracer import Tracer
from tokenweir.net.headers import Headers, for_client, sendable
from tokenweir.net.upload import Upload
from tokenweir.pipeline.attempt import Forwarder
from tokenweir.pipeline.handler import RequestHandler
from tokenweir.pipeline.request_body import RequestBody
from tokenweir.pipeline.services import Services
from tokenweir.plugin_host.chain import Chain
from tokenweir.text.fields import request_texts
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject

_NOT_JSON = "its body is not JSON, and is not recorded"


class TracedForwarder(Forwarder):
    def __init__(self, plain: Forwarder, tracer: Tracer) -> None:
        super().__init__(
            plain.request,
            plain.target,
            plain.request_body,
            plain.exchange,
            plain.chain,
            plain.config,
        )
        self.tracer = tracer
        self._requested = tracer.state
        self._attempts = 0

    async def attempt(self, replica: Replica) -> UpstreamResponse | Reply:
        tracer = self.tracer
        self._attempts += 1
        earlier = tracer.trace.sections[-1].steps
        place = f" at {replica.url}" if replica.url else ""
        tracer.begin(f"Attempt {self._attempts}: {replica.backend_name}{place}")
        steps = tracer.trace.sections[-1].steps
        while earlier and earlier[-1].what == "on_pick":
            steps.insert(0, earlier.pop())
        tracer.state = self._requested
        try:
            return await super().attempt(replica)
        except Reject as error:
            if not (steps and steps[-1].verdict):
                tracer.fault(tracer.add(replica.backend_name, "fails"), error)
            raise

    async def send(
        self, replica: Replica, query: str, sent: Headers, body: bytes | Upload
    ) -> UpstreamResponse:
        self.note_request(replica, query, sent, body)
        step, began = self.tracer.add(replica.backend_name, "answers"), time.perf_counter()
        try:
            answer = await super().send(replica, query, sent, body)
        except Reject as error:
            step.what = "fails"
            self.tracer.fault(step, error)
            raise
        finally:
            step.seconds = time.perf_counter() - began
        step.note = f"status {answer.status}"
        step.verdict = "failed" if answer.status >= 400 else None
        return answer

    def note_request(
        self, replica: Replica, query: str, sent: Headers, body: bytes | Upload
    ) -> Step:
        tracer, is_json = self.tracer, self.request_body.opaque is None
        data = body if is_json and isinstance(body, bytes) else b""
        if is_json:
            tracer.credit_core("adds", tracer.state._replace(body=data))
        shown = sent.copy()
        if replica._api_key and self.target.endpoint == "messages":
            shown.setdefault("x-api-key", MASK)
        replica.add_own_headers(shown)
        # Any header that the config gave may be a credential, whatever it is called.
        for name in {*replica.headers, *(name for name in shown if name not in sent)}:
            shown[name] = scheme_of(shown[name]) + MASK
        # What the config has in the URL's query is a held key, whatever it is called.
        held = [f"{each.partition('=')[0]}={MASK}" for each in replica.address.query.split("&")]
        address = dataclasses.replace(replica.address, query="")
        url = str(address.join(self.target.wire_path)) if replica.url else self.target.wire_path
        if query := "&".join(filter(None, [*(held if replica.address.query else ()), query])):
            url += f"?{query}"
        step = tracer.add(replica.backend_name, "gets", _NOT_JSON if body and not is_json else "")
        step.message = tracer.message(f"{self.exchange.method} {url}", Snapshot(shown, data))
        return step


class TracedPassage(RequestHandler):
    def __init__(
        self,
        config: Config,
        router: Router,
        services: Services,
        request: web.BaseRequest,
        target: Target,
        display: Display,
        on_end: Callable[["TracedPassage"], None],
    ) -> None:
        super().__init__(config, router, services, request, target)
        self.tracer = tracer = Tracer(self._exchange, display)
        self.path = request.rel_url.raw_path_qs
        #: The request as it came. Its body is empty until it is read, or if it is not JSON.
        self.sent = Snapshot(sendable(request.headers.copy()), b"")
        self.has_other_body = request.body_exists
        #: Whether the first step shows all of the body, with nothing cut or masked.
        self.is_shown_whole = not request.body_exists
        self._on_end = on_end
        self._chains: list[TracedChain] = []
        self._delivery.chain = self._traced(config.chain)
        self._has_arrived = False
        tracer.begin("Request")
        self._first = tracer.add("client", "sends")
        self._first.message = tracer.message(f"{request.method} {self.path}", self.sent)

    async def run(self) -> web.StreamResponse:
        response = None
        try:
            return (response := await super().run())
        finally:
            try:
                self._note_arrival()
                self._note_end(response)
            finally:
                for chain in self._chains:
                    chain.release()
                self._on_end(self)

    def view(self) -> Trace:
        """The trace so far."""
        trace = self.tracer.trace
        trace.summary = self.tracer.summary()
        if taps := self._taps:
            for tap in taps:
                tap.report(is_over=self._exchange.outcome is not None)
            trace.tokens_in, trace.tokens_out = taps[0].tokens(), taps[-1].tokens()
            trace.has_more_tokens = taps[0].is_full or taps[-1].is_full
        return trace

    async def _route(self, model: str | None) -> Route:
        tracer, is_first = self.tracer, not self._has_arrived
        self._note_arrival()
        step = tracer.add(CORE, "routes" if is_first else "reroutes")
        try:
            route = await super()._route(model)
        except Reject as error:
            tracer.fault(step, error)
            raise
        rule = f" (route {', '.join(route.models)})" if route.models else ""
        asked = "a request without a model" if model is None else model[:200]
        step.note = tracer.display.line(f"{asked} to backend {describe_destinations(route)}{rule}")
        return dataclasses.replace(route, chain=self._traced(route.chain))

    def _traced(self, chain: Chain) -> TracedChain:
        self._chains.append(TracedChain(chain, self.tracer))
        return self._chains[-1]

    @property
    def _taps(self) -> list[Tap]:
        return [tap for chain in self._chains for tap in chain.taps]

    def _forwarder(self, request_body: RequestBody) -> Forwarder:
        return TracedForwarder(super()._forwarder(request_body), self.tracer)

    def _note_arrival(self) -> None:
        """Once the body has been read, and before any plugin has had it."""
        if self._has_arrived:
            return
        self._has_arrived = True
        tracer, summary, line = self.tracer, self.tracer.trace.summary, self.tracer.display.line
        if self._request_body is not None and self._request_body.opaque is None:
            self.has_other_body = False
            tracer.state = self.sent = self.sent._replace(body=jsonio.dumps(self._exchange.body))
            assert self._first.message is not None
            self._first.message.body = shown = tracer.display.json(self._exchange.body, indent=2)
            with contextlib.suppress(ValueError):
                self.is_shown_whole = json.loads(shown) == self._exchange.body
            asked = [text for text in request_texts(self._exchange) if text.role == "user"]
            summary.prompt = line(asked[-1].value, 200) if asked else ""
        elif self.has_other_body:
            self._first.note = (
                _NOT_JSON if self._request_body else "refused before its body was recorded"
            )
        summary.model = self._model and line(self._model, 200)

    def _note_end(self, response: web.StreamResponse | None) -> None:
        tracer, exchange = self.tracer, self._exchange
        if tracer.trace.sections[-1].title != "Reply":
            tracer.begin("Reply")
        has_hung_up = exchange.outcome == "cancelled"
        step = tracer.add("client", "hangs up" if has_hung_up else "gets")
        body = getattr(response, "body", None)
        content = Snapshot(Headers() if response is None else for_client(response.headers), b"")
        if isinstance(body, bytes):
            content = content._replace(body=body)
        elif self._taps:
            whole, step.note = self._taps[-1].whole()
            content = content._replace(body=jsonio.dumps(whole) if whole else b"")
        if exchange.outcome in ("rejected", "failed"):
            step.verdict = "refused" if exchange.outcome == "rejected" else "failed"
            if step.note:
                step.note += ", which ends in an error"
        if response is not None or content.body:
            status = "" if response is None else f"{response.status} {response.reason}"
            step.message = tracer.message(status, content)
