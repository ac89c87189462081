"""A chain's hooks for one exchange, each wrapped so that it is timed and its edits are noted."""

import asyncio
import contextlib
import functools
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from tokenweir.core.exchange import Backend, Exchange
from tokenweir.core.reply import Reply
from tokenweir.debug.tracing.recording import Note
from tokenweir.debug.tracing.streams import Assembly, Tap
from tokenweir.debug.tracing.trace import CORE
from tokenweir.debug.tracing.tracer import Tracer, snapshot_of
from tokenweir.net.event import Event
from tokenweir.pipeline.translation_edits import Json, TranslationEdits
from tokenweir.plugin_host import chain
from tokenweir.util.errors import Reject

Hook = Callable[..., Any]


class HookTracer:
    def __init__(self, tracer: Tracer) -> None:
        self.taps: list[Tap] = []
        #: Of a translated stream, in the client's API.
        self.translated: Assembly | None = None
        #: Whether `on_finish` hooks will run, and what to call after them.
        self.will_finish = False
        self.after_finish: Callable[[], None] | None = None
        self._tracer = tracer
        self._tapped: AsyncIterator[Event] | None = None
        self._stream_note = Note(CORE, "on_stream")

    def wrap(self, plain: chain.Chain) -> chain.Chain:
        """Each hook gets a first step of the core's, which notes how things stand before it."""
        first: dict[str, Hook] = {
            "on_request": self._note_request,
            "on_pick": self._note_restored,
            "on_forward": self._note_request,
            "on_response": self._note_reply,
            "on_stream": self._tap_source,
        }
        steps = {hook: [chain.Step(CORE, call)] for hook, call in first.items()}
        for hook, wrapped in steps.items():
            for plugin, call in plain.steps[hook]:
                if hook == "on_stream":
                    connect = functools.partial(self._connect, plugin, call)
                    wrapped += [chain.Step(plugin, connect), chain.Step(plugin, self._tap)]
                else:
                    timed = functools.partial(self._call, plugin, hook, call)
                    wrapped.append(chain.Step(plugin, timed))
        steps["on_stream"].append(chain.Step(CORE, self._tap_translation))
        finishing = plain.steps["on_finish"]
        self.will_finish = bool(finishing)
        if finishing:
            steps["on_finish"] = [
                *(chain.Step(s.plugin, functools.partial(self._finish, *s)) for s in finishing),
                chain.Step(CORE, self._note_finished),
            ]
        return plain.with_steps(steps)

    def _note_request(self, exchange: Exchange) -> None:
        self._tracer.credit_core("prepares", self._tracer.request())

    def _note_restored(self, exchange: Exchange, replicas: list[Backend]) -> None:
        # The last attempt's edits have been taken back, which is no plugin's doing.
        self._tracer.state = self._tracer.request()

    def _note_reply(self, exchange: Exchange, reply: Reply) -> None:
        tracer = self._tracer
        tracer.begin("Reply")
        tracer.state = state = snapshot_of(reply)
        note = tracer.add(CORE, "receives")
        tracer.recording.received = tracer.attach(note, str(reply.status), state)

    async def _call(
        self, plugin: str, hook: str, call: Hook, exchange: Exchange, *more: Any
    ) -> Any:
        tracer, result = self._tracer, None
        note = tracer.add(plugin, hook)
        added = exchange.response_headers.copy()
        try:
            with self._timed(note):
                if inspect.isawaitable(result := call(exchange, *more)):
                    result = await result
        finally:
            if hook == "on_response":
                state = snapshot_of(result if isinstance(result, Reply) else more[0])
            else:
                state = tracer.request()
            tracer.credit(note, state)
            tracer.credit_reply_headers(note, added)
        if isinstance(result, Reject):
            tracer.fault(note, result)
        elif isinstance(result, Backend):
            note.note = f"chose {result.url or result.name}"
        elif isinstance(result, Reply) and hook != "on_response":
            note.verdict, note.note = "answered", "in place of the backend"
        return result

    async def _finish(self, plugin: str, call: Hook, exchange: Exchange) -> None:
        if self._tracer.recording.parts[-1].title != "Afterwards":
            self._tracer.begin("Afterwards")
        note = self._tracer.add(plugin, "on_finish")
        try:
            with self._timed(note):
                if inspect.isawaitable(result := call(exchange)):
                    await result
        except asyncio.CancelledError:
            note.verdict, note.note = "failed", note.note or "it took too long, and was stopped"
            raise

    def _note_finished(self, exchange: Exchange) -> None:
        call, self.after_finish = self.after_finish, None
        if call is not None:
            call()

    @contextlib.contextmanager
    def _timed(self, note: Note) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        except BaseException as error:
            chain.pass_on_cancellation(error)
            self._tracer.fault(note, error)
            raise
        finally:
            note.seconds = time.perf_counter() - began

    def _tap_source(self, exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        self._tracer.begin("Reply")
        self._stream_note = self._tracer.add(CORE, "receives")
        return self._tap(exchange, events)

    async def _connect(self, plugin: str, call: Hook, exchange: Exchange, events: Any) -> Any:
        self._stream_note = note = self._tracer.add(plugin, "on_stream")
        added = exchange.response_headers.copy()
        with self._timed(note):
            if inspect.iscoroutine(result := call(exchange, events)):
                result = await result
        self._tracer.credit_reply_headers(note, added)
        if result is events:
            note.note = "stayed out of this stream"
        return result

    def _tap(self, exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        if events is not self._tapped:
            before = self.taps[-1] if self.taps else None
            self.taps.append(Tap(self._tracer, self._stream_note, before))
            self._tapped = self.taps[-1].watch(events)
        return self._tapped

    def _tap_translation(
        self, exchange: Exchange, events: AsyncIterator[Event]
    ) -> AsyncIterator[Event]:
        if exchange._client_target:
            self.translated = assembly = Assembly()

            def see(json: Json) -> Json:
                with contextlib.suppress(Exception):  # As at the other taps.
                    assembly.add(Event(json=json))
                return json

            TranslationEdits.of(exchange).event.append(see)
        return events
