"""Write the trace of one request, as the request path reports each turn that it takes."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from tokenweir.apis.endpoints import Target
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.replica import Replica
from tokenweir.config.describe import describe_destinations
from tokenweir.config.model import Route
from tokenweir.core.exchange import Exchange
from tokenweir.debug.tracing.diff import Snapshot
from tokenweir.debug.tracing.display import Display
from tokenweir.debug.tracing.hooks import HookTracer
from tokenweir.debug.tracing.masking import MASK, scheme_of
from tokenweir.debug.tracing.trace import CORE, Step, Trace
from tokenweir.debug.tracing.tracer import Tracer
from tokenweir.net.headers import Headers, for_client, sendable
from tokenweir.net.upload import Upload
from tokenweir.pipeline.observer import Observer
from tokenweir.pipeline.request_body import RequestBody
from tokenweir.plugin_host.chain import Chain
from tokenweir.text.fields import request_texts
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject

_NOT_JSON = "its body is not JSON, and is not recorded"


class TracingObserver(Observer):
    def __init__(
        self,
        request: web.BaseRequest,
        exchange: Exchange,
        display: Display,
        on_end: Callable[["TracingObserver"], None],
    ) -> None:
        self.tracer = tracer = Tracer(exchange, display)
        self.path = request.rel_url.raw_path_qs
        #: The request as it came. Its body is empty until it is read, or if it is not JSON.
        self.sent = Snapshot(sendable(request.headers.copy()), b"")
        self.has_other_body = request.body_exists
        #: Whether the first step shows all of the body, with nothing cut or masked.
        self.is_shown_whole = not request.body_exists
        self._exchange = exchange
        self._on_end = on_end
        self._hooks = HookTracer(tracer)
        self._is_routed = False
        self._attempts = 0
        self._requested = tracer.state
        tracer.begin("Request")
        self._first = tracer.add("client", "sends")
        self._first.message = tracer.message(f"{request.method} {self.path}", self.sent)
        if request.body_exists:
            self._first.note = "refused before its body was recorded"

    def view(self) -> Trace:
        """The trace so far."""
        trace = self.tracer.trace
        trace.summary = self.tracer.summary()
        if taps := self._hooks.taps:
            for tap in taps:
                tap.report(is_over=self._exchange.outcome is not None)
            trace.tokens_in, trace.tokens_out = taps[0].tokens(), taps[-1].tokens()
            trace.has_more_tokens = taps[0].is_full or taps[-1].is_full
        return trace

    def watch(self, chain: Chain) -> Chain:
        return self._hooks.wrap(chain)

    def read(self, body: RequestBody) -> None:
        tracer, summary, line = self.tracer, self.tracer.trace.summary, self.tracer.display.line
        summary.model = body.model and line(body.model, 200)
        if body.opaque is not None:
            self._first.note = _NOT_JSON if self.has_other_body else ""
            return
        self.has_other_body, self._first.note = False, ""
        tracer.state = self.sent = self.sent._replace(body=jsonio.dumps(self._exchange.body))
        assert self._first.message is not None
        self._first.message.body = shown = tracer.display.json(self._exchange.body, indent=2)
        with contextlib.suppress(ValueError):
            self.is_shown_whole = json.loads(shown) == self._exchange.body
        asked = [text for text in request_texts(self._exchange) if text.role == "user"]
        summary.prompt = line(asked[-1].value, 200) if asked else ""

    def routed(self, model: str | None, route: Route | Reject) -> None:
        tracer = self.tracer
        step, self._is_routed = tracer.add(CORE, "reroutes" if self._is_routed else "routes"), True
        if isinstance(route, Reject):
            return tracer.fault(step, route)
        rule = f" (route {', '.join(route.models)})" if route.models else ""
        asked = "a request without a model" if model is None else model[:200]
        step.note = tracer.display.line(f"{asked} to backend {describe_destinations(route)}{rule}")
        return None

    def translated(self) -> None:
        tracer, exchange = self.tracer, self._exchange
        step = tracer.add(CORE, "translates", f"from {exchange.client_endpoint}")
        tracer.state = Snapshot.of_request(exchange)
        body = Snapshot(Headers(), tracer.state.body)
        step.message = tracer.message(f"{exchange.method} {exchange.path}", body)

    def attempting(self, replica: Replica) -> None:
        tracer = self.tracer
        if not self._attempts:
            self._requested = tracer.state
        self._attempts += 1
        earlier = tracer.trace.sections[-1].steps
        place = f" at {replica.url}" if replica.url else ""
        tracer.begin(f"Attempt {self._attempts}: {replica.backend_name}{place}")
        while earlier and earlier[-1].what == "on_pick":
            tracer.trace.sections[-1].steps.insert(0, earlier.pop())
        tracer.state = self._requested

    def send(
        self, replica: Replica, target: Target, query: str, sent: Headers, body: bytes | Upload
    ) -> Awaitable[UpstreamResponse]:
        self._note_request(replica, target, query, sent, body)
        sending = replica.send(self._exchange.method, target, query, sent, body)
        return self._timed(self.tracer.add(replica.backend_name, "answers"), sending)

    async def _timed(self, step: Step, sending: Awaitable[UpstreamResponse]) -> UpstreamResponse:
        began = time.perf_counter()
        try:
            answer = await sending
        except Reject as error:
            step.what = "fails"
            self.tracer.fault(step, error)
            raise
        finally:
            step.seconds = time.perf_counter() - began
        step.note = f"status {answer.status}"
        step.verdict = "failed" if answer.status >= 400 else None
        return answer

    def _note_request(
        self, replica: Replica, target: Target, query: str, sent: Headers, body: bytes | Upload
    ) -> Step:
        tracer, is_json = self.tracer, not self.has_other_body and bool(self.sent.body)
        data = body if is_json and isinstance(body, bytes) else b""
        if target is not self._exchange._target and not self._exchange._client_target:
            tracer.add(
                CORE, "translates", f"{self._exchange.endpoint} to chat, and the answer back"
            )
        elif is_json:
            tracer.credit_core("adds", tracer.state._replace(body=data))
        shown = sent.copy()
        if replica._api_key and target.api.key_header:
            shown.setdefault(target.api.key_header, MASK)
        replica.add_own_headers(shown)
        # Any header that the config gave may be a credential, whatever it is called.
        for name in {*replica.headers, *(name for name in shown if name not in sent)}:
            shown[name] = scheme_of(shown[name]) + MASK
        # What the config has in the URL's query is a held key, whatever it is called.
        held = [f"{each.partition('=')[0]}={MASK}" for each in replica.address.query.split("&")]
        address = dataclasses.replace(replica.address, query="")
        url = str(address.join(target.wire_path)) if replica.url else target.wire_path
        if query := "&".join(filter(None, [*(held if replica.address.query else ()), query])):
            url += f"?{query}"
        step = tracer.add(replica.backend_name, "gets", _NOT_JSON if body and not is_json else "")
        step.message = tracer.message(f"{self._exchange.method} {url}", Snapshot(shown, data))
        return step

    def attempt_failed(self, replica: Replica, error: Reject) -> None:
        steps = self.tracer.trace.sections[-1].steps
        if not (steps and steps[-1].verdict):
            self.tracer.fault(self.tracer.add(replica.backend_name, "fails"), error)

    def finished(self, response: web.StreamResponse | None) -> None:
        try:
            self._note_end(response)
        finally:
            self._on_end(self)

    def _note_end(self, response: web.StreamResponse | None) -> None:
        tracer, exchange = self.tracer, self._exchange
        if tracer.trace.sections[-1].title != "Reply":
            tracer.begin("Reply")
        has_hung_up = exchange.outcome == "cancelled"
        back = None
        if exchange._client_target:
            back = tracer.add(CORE, "translates", f"to {exchange.client_endpoint}")
        step = tracer.add("client", "hangs up" if has_hung_up else "gets")
        body = getattr(response, "body", None)
        content = Snapshot(Headers() if response is None else for_client(response.headers), b"")
        if isinstance(body, bytes):
            content = content._replace(body=body)
        elif self._hooks.taps:
            whole, step.note = self._hooks.taps[-1].whole()
            assembled = jsonio.dumps(whole) if whole else b""
            if back is None:
                content = content._replace(body=assembled)
            else:
                back.note += f", event by event: {step.note}"
                back.message = tracer.message("", Snapshot(Headers(), assembled))
                step.note = f"that stream, as the events of {exchange.client_endpoint}"
        if exchange.outcome in ("rejected", "failed"):
            step.verdict = "refused" if exchange.outcome == "rejected" else "failed"
            if step.note:
                step.note += ", which ends in an error"
        if response is not None or content.body:
            status = "" if response is None else f"{response.status} {response.reason}"
            step.message = tracer.message(status, content)
