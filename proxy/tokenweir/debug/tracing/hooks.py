"""A chain's hooks for one exchange, each wrapped so that it is timed and its edits are noted."""

import contextlib
import functools
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from tokenweir.core.exchange import Backend, Exchange
from tokenweir.core.reply import Reply
from tokenweir.debug.tracing.diff import Snapshot
from tokenweir.debug.tracing.streams import Tap
from tokenweir.debug.tracing.trace import CORE, Step
from tokenweir.debug.tracing.tracer import Tracer
from tokenweir.net.event import Event
from tokenweir.plugin_host import chain
from tokenweir.util.errors import Reject

Hook = Callable[..., Any]


class HookTracer:
    def __init__(self, tracer: Tracer) -> None:
        self.taps: list[Tap] = []
        self._tracer = tracer
        self._tapped: AsyncIterator[Event] | None = None
        self._stream_step = Step(CORE, "on_stream")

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
        return plain.with_steps(steps)

    def _note_request(self, exchange: Exchange) -> None:
        self._tracer.credit_core("prepares", Snapshot.of_request(exchange))

    def _note_restored(self, exchange: Exchange, replicas: list[Backend]) -> None:
        # The last attempt's edits have been taken back, which is no plugin's doing.
        self._tracer.state = Snapshot.of_request(exchange)

    def _note_reply(self, exchange: Exchange, reply: Reply) -> None:
        tracer = self._tracer
        tracer.begin("Reply")
        tracer.state = Snapshot.of_reply(reply)
        tracer.add(CORE, "receives").message = tracer.message(str(reply.status), tracer.state)

    async def _call(
        self, plugin: str, hook: str, call: Hook, exchange: Exchange, *more: Any
    ) -> Any:
        tracer, result = self._tracer, None
        step = tracer.add(plugin, hook)
        added = exchange.response_headers.copy()
        try:
            with self._timed(step):
                if inspect.isawaitable(result := call(exchange, *more)):
                    result = await result
        finally:
            if hook == "on_response":
                state = Snapshot.of_reply(result if isinstance(result, Reply) else more[0])
            else:
                state = Snapshot.of_request(exchange)
            tracer.credit(step, state)
            tracer.credit_reply_headers(step, added)
        if isinstance(result, Reject):
            tracer.fault(step, result)
        elif isinstance(result, Backend):
            step.note = f"chose {result.url or result.name}"
        elif isinstance(result, Reply) and hook != "on_response":
            step.verdict, step.note = "answered", "in place of the backend"
        return result

    @contextlib.contextmanager
    def _timed(self, step: Step) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        except BaseException as error:
            chain.pass_on_cancellation(error)
            self._tracer.fault(step, error)
            raise
        finally:
            step.seconds = time.perf_counter() - began

    def _tap_source(self, exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        self._tracer.begin("Reply")
        self._stream_step = self._tracer.add(CORE, "receives")
        return self._tap(exchange, events)

    async def _connect(self, plugin: str, call: Hook, exchange: Exchange, events: Any) -> Any:
        self._stream_step = step = self._tracer.add(plugin, "on_stream")
        added = exchange.response_headers.copy()
        with self._timed(step):
            if inspect.iscoroutine(result := call(exchange, events)):
                result = await result
        self._tracer.credit_reply_headers(step, added)
        if result is events:
            step.note = "stayed out of this stream"
        return result

    def _tap(self, exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        if events is not self._tapped:
            before = self.taps[-1] if self.taps else None
            self.taps.append(Tap(self._tracer, self._stream_step, before))
            self._tapped = self.taps[-1].watch(events)
        return self._tapped
