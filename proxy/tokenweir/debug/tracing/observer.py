"""Record one request, as the request path reports each turn that it takes."""

import dataclasses
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from tokenweir.apis.endpoints import Target
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.replica import Replica
from tokenweir.config.describe import describe_destinations
from tokenweir.config.model import Route
from tokenweir.core.exchange import Exchange
from tokenweir.debug.tracing.hooks import HookTracer
from tokenweir.debug.tracing.masking import MASK, Masker, scheme_of
from tokenweir.debug.tracing.recording import BodyKind, Note, Recording, Snapshot
from tokenweir.debug.tracing.trace import CORE
from tokenweir.debug.tracing.tracer import HasRoom, Tracer
from tokenweir.net.headers import Headers, for_client, sendable
from tokenweir.net.upload import Upload
from tokenweir.pipeline.failover import ServerError
from tokenweir.pipeline.observer import Observer
from tokenweir.pipeline.request_body import RequestBody
from tokenweir.plugin_host.chain import Chain
from tokenweir.text.prefixes import Served
from tokenweir.util.errors import Reject

_MOST_OF_ERROR = 64 * 1024
# Of a body that is not JSON: how large a one is kept, and how much of a larger one.
_MOST_OF_OTHER, _START_OF_OTHER = 2**20, 4096
_BODY_NOTES: dict[BodyKind, str] = {
    "unread": "its body was not read",
    "other": "its body is not a JSON object",
    "start": "its body is not JSON, and only the start of it is recorded",
}


class TracingObserver(Observer):
    def __init__(
        self,
        request: web.BaseRequest,
        exchange: Exchange,
        masker: Masker,
        on_end: Callable[["TracingObserver"], None],
        has_room: HasRoom = lambda *_: True,
    ) -> None:
        path, sent = request.rel_url.raw_path_qs, sendable(request.headers.copy())
        if exchange.parent is not None:
            path, sent = exchange.path, sendable(exchange.headers.copy())
        self.tracer = tracer = Tracer(exchange, path, sent, masker, has_room)
        self._exchange = exchange
        self._client = "client" if exchange.parent is None else "(plugin)"
        self._on_end = on_end
        self._hooks = HookTracer(tracer)
        self._is_routed = False
        self._watched: tuple[Chain, Chain] | None = None
        #: The body's bytes and whether that is all of them, until it is clear what they are.
        self._data: tuple[bytes, bool] | None = None
        #: The request as each attempt starts from it, and how many versions led to that.
        self._requested = tracer.state, 0
        tracer.begin("Request")
        self._first = tracer.add(self._client, "sends")
        self._note_body("unread" if request.body_exists else "none", b"")

    def recording(self) -> Recording:
        """As it is so far."""
        recording, hooks = self.tracer.recording, self._hooks
        if not recording.is_final:
            self.tracer.summary()
            if hooks.taps and self._exchange.outcome is None:
                self._note_stream(is_over=False)
                recording.reply = (hooks.translated or hooks.taps[-1].assembly).whole()[0]
                recording.received = hooks.taps[0].assembly.whole()[0]
        return recording

    def watch(self, chain: Chain) -> Chain:
        # A route's chain is usually the config's, which has been wrapped already.
        if self._watched is None or self._watched[0] is not chain:
            self._watched = chain, self._hooks.wrap(chain)
        return self._watched[1]

    def received(self, data: bytes, is_whole: bool) -> None:
        self._data = data, is_whole

    def read(self, body: RequestBody) -> None:
        tracer, exchange = self.tracer, self._exchange
        tracer.recording.summary.model = body.model and body.model[:16_000]
        if exchange.content:  # On a plugin's own path.
            self._data = exchange.content, True
        if body.opaque is not None:
            return self._note_other_body()
        tracer.state, self._data = tracer.request(self._data[0] if self._data else None), None
        self._note_body("json", tracer.state.body)
        return tracer.note_version(self._client, exchange.endpoint, tracer.recording.request.body)

    def _note_other_body(self) -> None:
        (data, is_whole), self._data = self._data or (b"", True), None
        if data and is_whole and len(data) <= _MOST_OF_OTHER:
            self._note_body("other", data)
        elif data:
            # Masked now, while a secret that the cut would halve can still be recognised.
            masker = self.tracer.recording.learnt_masker()
            masker.learn_fields(text := data[: 2 * _START_OF_OTHER].decode(errors="replace"))
            cut = max(min(_START_OF_OTHER, len(text) - masker.longest), 0)
            self._note_body("start", masker.pieces([text[:cut], text[cut:]])[0].encode())

    def _note_body(self, kind: BodyKind, data: bytes) -> None:
        recording = self.tracer.recording
        recording.body_kind, self._first.note = kind, _BODY_NOTES.get(kind, "")
        line, sent = f"{recording.summary.method} {recording.path}", recording.request.headers
        kept = self.tracer.attach(self._first, line, Snapshot(sent, data))
        recording.request, recording.is_request_shortened = Snapshot(sent, kept), kept is not data

    def routed(self, model: str | None, route: Route | Reject) -> None:
        tracer = self.tracer
        step, self._is_routed = tracer.add(CORE, "reroutes" if self._is_routed else "routes"), True
        if isinstance(route, Reject):
            return tracer.fault(step, route)
        rule = f" (route {', '.join(route.models)})" if route.models else ""
        asked = "a request without a model" if model is None else _name(model)
        step.note = f"{asked} to backend {describe_destinations(route)}{rule}"
        return None

    def translated(self) -> None:
        tracer, exchange = self.tracer, self._exchange
        step = tracer.add(CORE, "translates", f"from {exchange.client_endpoint}")
        tracer.state = tracer.request()
        line = f"{exchange.method} {exchange.path}"
        kept = tracer.attach(step, line, Snapshot(Headers(), tracer.state.body))
        tracer.note_version(CORE, exchange.endpoint, kept)

    def attempting(self, replica: Replica) -> None:
        tracer, recording = self.tracer, self.tracer.recording
        if not recording.summary.attempts:
            self._requested = tracer.state, len(recording.versions)
        recording.summary.attempts += 1
        earlier = tracer.notes
        place = f" at {replica.url}" if replica.url else ""
        tracer.begin(f"Attempt {recording.summary.attempts}: {replica.backend_name}{place}")
        while earlier and earlier[-1].what == "on_pick":
            tracer.notes.insert(0, earlier.pop())
        tracer.state, count = self._requested
        del recording.versions[count:]

    def send(
        self, replica: Replica, target: Target, query: str, sent: Headers, body: bytes | Upload
    ) -> Awaitable[UpstreamResponse]:
        self._note_request(replica, target, query, sent, body)
        sending = replica.send(self._exchange.method, target, query, sent, body)
        return self._timed(self.tracer.add(replica.backend_name, "answers"), sending)

    async def _timed(self, step: Note, sending: Awaitable[UpstreamResponse]) -> UpstreamResponse:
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
        if answer.status >= 400:
            step.verdict = "failed"
            _copy_error(answer, step)
        return answer

    def _note_request(
        self, replica: Replica, target: Target, query: str, sent: Headers, body: bytes | Upload
    ) -> Note:
        tracer, exchange = self.tracer, self._exchange
        is_json = tracer.recording.body_kind == "json"
        data = body if is_json and isinstance(body, bytes) else b""
        if data == tracer.state.body:
            data = tracer.state.body  # One copy in memory.
        if target is not exchange._target and not exchange._client_target:
            tracer.add(CORE, "translates", f"{exchange.endpoint} to chat, and the answer back")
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
        note = "the client's body, which is not JSON" if body and not is_json else ""
        step = tracer.add(replica.backend_name, "gets", note)
        if kept := tracer.attach(step, f"{exchange.method} {url}", Snapshot(shown, data)):
            tracer.note_version(CORE, target.endpoint, kept)
        return step

    def attempt_failed(self, replica: Replica, error: Reject) -> None:
        # A stream that fails before it has said anything has begun a part for its reply.
        parts = reversed(self.tracer.recording.parts)
        notes = next(part.notes for part in parts if part.title != "Reply")
        if not (notes and notes[-1].verdict):
            notes.append(note := Note(replica.backend_name, "fails"))
            self.tracer.fault(note, error)
            if isinstance(error, ServerError):
                note.error = self.tracer.keep(error.event._bytes or error.event._encode())

    def asks(self, further: Exchange, plugin: str) -> None:
        self.tracer.add(plugin, "asks", f"a further request to {further.path}").further = further.id

    def finished(self, response: web.StreamResponse | None) -> None:
        try:
            self._note_end(response)
        finally:
            if self._hooks.will_finish:
                self._hooks.after_finish = self._end
            else:
                self._end()

    def _end(self) -> None:
        self.tracer.summary()
        self.tracer.recording.is_final = True
        self._on_end(self)

    def _note_stream(self, is_over: bool) -> None:
        recording, taps = self.tracer.recording, self._hooks.taps
        for tap in taps:
            tap.report(is_over)
        recording.said_in, recording.said_out = taps[0].said, taps[-1].said

    def _note_end(self, response: web.StreamResponse | None) -> None:
        tracer, exchange, hooks = self.tracer, self._exchange, self._hooks
        tracer.recording.served = Served.of(exchange)
        self._note_other_body()  # If it was refused for not being JSON.
        if tracer.recording.parts[-1].title != "Reply":
            tracer.begin("Reply")
        has_hung_up = exchange.outcome == "cancelled"
        back = None
        if exchange._client_target:
            back = tracer.add(CORE, "translates", f"to {exchange.client_endpoint}")
        step = tracer.add(self._client, "hangs up" if has_hung_up else "gets")
        body = getattr(response, "body", None)
        if hooks.taps:
            self._note_stream(is_over=True)
            tracer.recording.received = tracer.keep(hooks.taps[0].assembly.whole()[0])
        if hooks.taps and not isinstance(body, bytes):
            body, step.note = hooks.taps[-1].assembly.whole()
            if back and hooks.translated:
                back.note += f", event by event: {step.note}"
                tracer.attach(back, "", Snapshot(Headers(), body))
                body, step.note = hooks.translated.whole()
        if exchange.outcome in ("rejected", "failed"):
            step.verdict = "refused" if exchange.outcome == "rejected" else "failed"
            if step.note:
                step.note += ", which ends in an error"
        if response is not None or body:
            status = "" if response is None else f"{response.status} {response.reason}"
            sent = Headers() if response is None else for_client(response.headers)
            content = Snapshot(sent, body if isinstance(body, bytes) else b"")
            tracer.recording.reply = tracer.attach(step, status, content)


def _name(model: str) -> str:
    """It is not masked yet, so cutting it could leave half a secret."""
    return model if len(model) <= 200 else "a model with a very long name"


def _copy_error(answer: UpstreamResponse, note: Note) -> None:
    """Keep what is read of an error's body, which the client never gets if a retry succeeds."""
    read, unread = answer.read, answer.unread

    async def copying() -> bytes:
        data = await read()
        if len(note.error) + len(data) <= _MOST_OF_ERROR:
            note.error += data
        return data

    def uncopying(data: bytes) -> None:
        note.error = note.error.removesuffix(data)
        unread(data)

    def let_go() -> None:
        # These refer back to the answer, which should not have to wait for the collector.
        for name in ("read", "unread", "on_close"):
            del vars(answer)[name]

    vars(answer).update(read=copying, unread=uncopying)
    answer.on_close += (let_go,)
