from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Literal

from tokenweir import (
    Event,
    Exchange,
    Reply,
    Stats,
    TokenBypass,
    TokenMetrics,
    carries_output,
    hookimpl,
)

_ANNOTATION = "llm_metrics"


@dataclass
class MetricComments:
    """Report token counts: in a comment after each chunk of a stream, or in headers."""

    when: Literal["requested", "always"] = "requested"

    @hookimpl
    def on_request(self, exchange: Exchange) -> None:
        if self._is_wanted(exchange):
            exchange.running_usage = True

    @hookimpl
    def on_response(self, exchange: Exchange, reply: Reply) -> None:
        stats = exchange.stats
        if not self._is_wanted(exchange) or reply.status >= 300:
            return
        if stats.input_tokens is None and not exchange.generates:
            return
        if stats.input_tokens is not None:
            reply.headers["X-LLM-Input-Tokens"] = str(stats.input_tokens)
        reply.headers["X-LLM-Output-Tokens"] = str(stats.output_tokens)
        reply.headers["X-LLM-Duration-Ms"] = str(_milliseconds(stats.duration))
        if stats.estimated:
            reply.headers["X-LLM-Estimated"] = "true"

    @hookimpl
    def on_stream(self, exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        if not (self._is_wanted(exchange) and exchange.generates):
            return events
        counts = _Counts(exchange.stats)
        bypass = TokenBypass(events, comment=counts.report)
        bypass.is_open = True
        return bypass.around(_with_comments(counts, events))

    def _is_wanted(self, exchange: Exchange) -> bool:
        # Looked for in every hook: an earlier plugin may have answered before our on_request.
        if "nvext" in exchange.body and _take_annotation(exchange.body):
            exchange.state[_ANNOTATION] = True
        return self.when == "always" or _ANNOTATION in exchange.state


def _take_annotation(body: dict[str, Any]) -> bool:
    nvext = body["nvext"]
    annotations = isinstance(nvext, dict) and nvext.get("annotations")
    if not (isinstance(annotations, list) and _ANNOTATION in annotations):
        return False
    nvext["annotations"] = [name for name in annotations if name != _ANNOTATION]
    if not nvext["annotations"]:
        del nvext["annotations"]
    if not nvext:
        del body["nvext"]
    return True


@dataclass(slots=True)
class _Counts:
    stats: Stats
    reported: int = 0

    def report(self) -> str | None:
        """The comment on the tokens since the last, if there are any."""
        stats, before = self.stats, self.reported
        if (total := stats.output_tokens) <= before:
            return None
        self.reported = total
        return TokenMetrics(stats.input_tokens, total, total - before, stats.estimated).to_comment()


async def _with_comments(counts: _Counts, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
    stats = counts.stats
    async for event in events:
        # Read before the yield, since later plugins may edit the event.
        has_tokens = stats.output_tokens > counts.reported and (
            event.continues is not None or carries_output(event.json)
        )
        comment = counts.report() if has_tokens else None
        yield event
        if comment:
            yield Event(comments=[comment])
    last = TokenMetrics(
        stats.input_tokens,
        stats.output_tokens,
        max(0, stats.output_tokens - counts.reported),
        stats.estimated,
        ttft_ms=_milliseconds(stats.ttft),
        itl_ms=_milliseconds(stats.itl),
        duration_ms=_milliseconds(stats.duration),
    )
    yield Event(comments=[last.to_comment()])


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)
