"""Write the trace of one exchange, as its parts report to it."""

import dataclasses
import time

from tokenweir.core.exchange import Exchange
from tokenweir.debug.tracing.diff import Snapshot, add_changes, compare, compare_headers
from tokenweir.debug.tracing.display import Display
from tokenweir.debug.tracing.trace import CORE, Message, Section, Step, Summary, Trace
from tokenweir.net.headers import Headers, sendable
from tokenweir.plugin_host.chain import describe
from tokenweir.util.errors import Failure, Reject


class Tracer:
    def __init__(self, exchange: Exchange, display: Display) -> None:
        self.exchange = exchange
        self.display = display
        method, path = display.line(exchange.method, 20), display.line(exchange.path, 200)
        self.trace = Trace(Summary(exchange.id, time.time(), method, path))
        #: The request or reply as the last step left it.
        self.state = Snapshot.of_request(exchange)

    def begin(self, title: str) -> None:
        self.trace.sections.append(Section(self.display.line(title)))

    def add(self, who: str, what: str, note: str = "") -> Step:
        step = Step(who, what, self.display.line(note))
        self.trace.sections[-1].steps.append(step)
        return step

    def message(self, line: str, content: Snapshot) -> Message:
        display = self.display
        line, headers = display.line(display.masker.url(line)), display.headers(content.headers)
        return Message(line, headers, display.body(content.body) if content.body else "")

    def credit(self, step: Step, state: Snapshot) -> None:
        """Put down to this step whatever has changed since the last one."""
        add_changes(step, compare(self.state, state, self.display), self.display)
        self.state = state

    def credit_reply_headers(self, step: Step, before: Headers) -> None:
        """`before` is a copy of `exchange.response_headers` from before the step."""
        after = self.exchange.response_headers
        changes = compare_headers(sendable(before), sendable(after), self.display, "reply header")
        add_changes(step, changes, self.display)

    def credit_core(self, what: str, state: Snapshot) -> None:
        """The core gets a step only if it changed something."""
        self.credit(step := Step(CORE, what), state)
        if step.changes:
            self.trace.sections[-1].steps.append(step)

    def fault(self, step: Step, error: BaseException) -> None:
        if isinstance(error, Reject):
            step.verdict = "failed" if isinstance(error, Failure) else "refused"
            step.note = self.display.line(f"{error.status} {error.message}")
        else:
            step.verdict, step.note = "failed", self.display.line(describe(error))

    def summary(self) -> Summary:
        exchange, stats = self.exchange, self.exchange.stats
        return dataclasses.replace(
            self.trace.summary,
            key=exchange.key_name and self.display.line(str(exchange.key_name), 200),
            backend=exchange.backend.name if exchange.backend else None,
            outcome=exchange.outcome,
            status=exchange.status,
            seconds=stats.duration,
            ttft=stats.ttft,
            input_tokens=stats.input_tokens,
            output_tokens=stats.output_tokens,
            estimated=stats.estimated,
        )
