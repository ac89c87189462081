"""OpenTelemetry spans: one for the client's request, and one within it for the backend's work."""

from __future__ import annotations

import asyncio
import importlib.metadata
import importlib.util
import logging
import os
import re
import threading
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from tokenweir import Event, Exchange, Reply, choices_of, hookimpl

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

# Without the extra this file must still load, to be listed and to say what is missing.
try:
    from opentelemetry import propagate, trace
    from opentelemetry.context import Context

    _HAS_EXTRA = all(
        importlib.util.find_spec(f"opentelemetry.{part}")
        for part in ("sdk", "exporter.otlp.proto.http")
    )
except ModuleNotFoundError:
    _HAS_EXTRA = False

log = logging.getLogger("tokenweir")
Attributes = dict[str, Any]

_OPERATIONS = {
    "chat": "chat",
    "responses": "chat",
    "messages": "chat",
    "completions": "text_completion",
    "native": "text_completion",
    **dict.fromkeys(("embeddings", "native_embeddings"), "embeddings"),
}
_FRACTIONS = ("temperature", "top_p", "frequency_penalty", "presence_penalty")
# Searching a chunk's text is much cheaper than reading `event.json`, which is then encoded again.
_MAY_END = re.compile(r'_reason": ?"|"stop_type"|"response\.(?:completed|incomplete)"')
_LAST_EXPORT = 3.0
_LONGEST_TEXT = 256


@dataclass
class Otel:
    """Send OpenTelemetry spans with the GenAI conventions, over OTLP/HTTP."""

    #: The collector's whole URL, up to /v1/traces.
    endpoint: str | None = field(default=None, repr=False)
    service_name: str | None = None
    #: `gen_ai.provider.name`, by backend.
    providers: dict[str, str] = field(default_factory=dict)
    #: Whether backends are sent our span as their parent.
    propagate: bool = True

    def __post_init__(self) -> None:
        if not _HAS_EXTRA:
            raise ValueError("otel needs the `otel` extra; in a clone: pip install '.[otel]'")
        if self.endpoint is not None and not re.match(r"https?://[^/\s]+/\S", self.endpoint):
            raise ValueError("endpoint: must be a URL such as http://localhost:4318/v1/traces")
        exporters = _variable("TRACES_EXPORTER") or "otlp"
        self._is_on = _variable("SDK_DISABLED") != "true" and exporters != "none"
        protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL")
        is_ours = "otlp" in re.split(r"\s*,\s*", exporters) and protocol in ("", "http/protobuf")
        if self._is_on and not (is_ours or self.endpoint):
            raise ValueError(
                "otel sends OTLP as http/protobuf only, but OTEL_TRACES_EXPORTER or "
                "OTEL_EXPORTER_OTLP_PROTOCOL asks for something else; change it, or set `endpoint`"
            )
        self._provider: TracerProvider | None = None
        self._tracer: trace.Tracer | None = None

    @hookimpl
    async def on_startup(self) -> None:
        if self._is_on:
            # At a reload streams are running, and importing the SDK would stall them.
            await asyncio.to_thread(self._open)

    def _open(self) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create()
        if self.service_name or str(resource.attributes["service.name"]).startswith("unknown_"):
            resource = resource.merge(Resource({"service.name": self.service_name or "tokenweir"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(self.endpoint)))
        version = importlib.metadata.version("tokenweir")
        self._tracer = self._provider.get_tracer("tokenweir", version)

    @hookimpl
    async def on_shutdown(self) -> None:
        if self._provider is None:
            return
        # A daemon, so that a collector which is down cannot hold up the process's exit.
        closing = threading.Thread(target=self._provider.shutdown, name="otel", daemon=True)
        closing.start()
        await asyncio.to_thread(closing.join, _LAST_EXPORT)
        if closing.is_alive():
            log.warning("The OpenTelemetry collector has not taken the last spans")

    @hookimpl(tryfirst=True)
    def on_request(self, exchange: Exchange) -> None:
        if self._tracer is not None:
            exchange.state[id(self)] = _Spans(self._tracer, exchange)

    @hookimpl(trylast=True)
    def on_forward(self, exchange: Exchange) -> None:
        if spans := self._spans(exchange):
            assert exchange.backend is not None
            call = spans.note_attempt(self.providers.get(exchange.backend.name))
            if self.propagate:
                # From an empty context, which leaves the client's baggage header as it came.
                propagate.inject(exchange.headers, trace.set_span_in_context(call, Context()))

    @hookimpl(tryfirst=True)
    def on_response(self, exchange: Exchange, reply: Reply) -> None:
        if (spans := self._spans(exchange)) and spans.call.is_recording():
            spans.read_reply(reply)

    @hookimpl(tryfirst=True)
    def on_stream(self, exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        spans = self._spans(exchange)
        if spans and spans.call.is_recording() and exchange.generates:
            return spans.read_stream(events)
        return events

    @hookimpl(tryfirst=True)
    def on_finish(self, exchange: Exchange) -> None:
        if self._tracer is not None:
            # A request that the core refused has not been through on_request.
            (exchange.state.pop(id(self), None) or _Spans(self._tracer, exchange)).end()

    def _spans(self, exchange: Exchange) -> _Spans | None:
        return exchange.state.get(id(self))


class _Spans:
    """The spans of one exchange. Every time is its arrival plus `stats.duration`."""

    def __init__(self, tracer: trace.Tracer, exchange: Exchange) -> None:
        self._tracer = tracer
        self._exchange = exchange
        self._arrived = time.time_ns() - _nanoseconds(exchange.stats.duration)
        sent = {name.lower(): exchange.headers.getall(name) for name in exchange.headers}
        attributes = {
            "http.request.method": exchange.method,
            "url.path": _text(exchange.path),
            "tokenweir.request.id": exchange.id,
            "tokenweir.model": _text(exchange.body.get("model")),
        }
        self._request = tracer.start_span(
            f"{exchange.method} {exchange.endpoint}",
            propagate.extract(sent, Context()),
            trace.SpanKind.SERVER,
            _known(attributes),
            start_time=self._arrived,
        )
        #: Covers all attempts, as the conventions ask.
        self.call: trace.Span = trace.INVALID_SPAN
        self._called_after = 0.0
        self._attempts = 0
        self._finish_reasons: dict[int, str] = {}
        self._was_answered = False

    def _now(self) -> int:
        return self._arrived + _nanoseconds(self._exchange.stats.duration)

    def note_attempt(self, provider: str | None) -> trace.Span:
        exchange = self._exchange
        place = _place(exchange)
        attributes = place | _parameters(exchange, provider)
        operation = attributes.get("gen_ai.operation.name", exchange.method)
        name = f"{operation} {attributes.get('gen_ai.request.model', '')}".rstrip()
        if self._attempts:
            self.call.update_name(name)
            self.call.set_attributes(attributes)
        else:
            self._called_after = exchange.stats.duration
            parent = trace.set_span_in_context(self._request, Context())
            self.call = self._tracer.start_span(
                name, parent, trace.SpanKind.CLIENT, attributes, start_time=self._now()
            )
        self._attempts += 1
        self.call.add_event("tokenweir.attempt", place, self._now())
        return self.call

    def read_reply(self, reply: Reply) -> None:
        self._was_answered = True
        # Embeddings are left unread: parsing them costs more than the rest of the request.
        is_read = self._exchange.generates
        if reply.status >= 400:
            _mark_failed(self.call, reply.status)
        elif is_read and reply.is_error:
            _mark_failed(self.call, None)
        elif is_read:
            self._read(reply.json)

    async def read_stream(self, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        async for event in events:
            if is_first := event.data is not None:
                waited = self._exchange.stats.duration - self._called_after
                self.call.set_attribute("gen_ai.response.time_to_first_chunk", waited)
                self._read(event.json)
            yield event
            if is_first:
                break
        may_end = _MAY_END.search
        async for event in events:
            if may_end(event.data or ""):
                self._read(event.json)
            yield event

    def _read(self, json: Any) -> None:
        """A whole reply or a chunk, in any endpoint's format."""
        json = _object(json)
        for choice in choices_of(json):
            if reason := _text(choice.get("finish_reason")):
                self._finish_reasons[_integer(choice.get("index")) or 0] = reason
        whole = _object(json.get("response")) or _object(json.get("message")) or json
        if reason := _text(
            (_object(json.get("delta")) or whole).get("stop_reason")
            or whole.get("stop_type")
            or _object(whole.get("incomplete_details")).get("reason")
            or (whole.get("status") == "completed" and "stop")
        ):
            self._finish_reasons[_integer(json.get("index")) or 0] = reason
        names = {f"gen_ai.response.{name}": _text(whole.get(name)) for name in ("id", "model")}
        self.call.set_attributes(_known(names))

    def end(self) -> None:
        exchange, stats = self._exchange, self._exchange.stats
        status, has_failed = exchange.status or 0, exchange.outcome == "failed"
        if self.call.is_recording():
            if exchange.endpoint in _OPERATIONS:
                self.call.set_attributes(self._results())
            if has_failed and not self._was_answered:
                _mark_failed(self.call, status)
            self.call.end(self._now())
        attributes = {
            "http.response.status_code": status,
            "tokenweir.outcome": exchange.outcome,
            "tokenweir.key": _text(exchange.key_name),
            "tokenweir.backend": exchange.backend and exchange.backend.name,
            "tokenweir.attempts": self._attempts,
            "tokenweir.time_to_first_token": stats.ttft,
        }
        self._request.set_attributes(_known(attributes))
        # To a server, a 4xx is the client's mistake.
        if status >= 500 or (has_failed and status < 400):
            _mark_failed(self._request, status if status >= 500 else None)
        self._request.end(self._now())

    def _results(self) -> Attributes:
        stats = self._exchange.stats
        reasons = [reason for _, reason in sorted(self._finish_reasons.items())]
        return _known(
            {
                "gen_ai.response.finish_reasons": reasons or None,
                "gen_ai.usage.input_tokens": stats.input_tokens,
                "gen_ai.usage.cache_read.input_tokens": stats.cached_tokens or None,
                "gen_ai.usage.output_tokens": stats.output_tokens or None,
                "tokenweir.usage.estimated": stats.estimated or None,
            }
        )


def _place(exchange: Exchange) -> Attributes:
    assert exchange.backend is not None
    url = urlsplit(exchange.backend.url or "")
    return _known(
        {
            "tokenweir.backend": exchange.backend.name,
            "server.address": url.hostname,
            "server.port": url.port or {"http": 80, "https": 443}.get(url.scheme),
        }
    )


def _parameters(exchange: Exchange, provider: str | None) -> Attributes:
    """Stop strings are left out, since they are the client's text."""
    if exchange.endpoint not in _OPERATIONS:
        return {"http.request.method": exchange.method}
    body = exchange.body
    request = {
        "model": _text(body.get("model")),
        "stream": body.get("stream") is True or None,
        "max_tokens": _integer(exchange.max_output_tokens),
        "seed": _integer(body.get("seed")),
        "top_k": _integer(body.get("top_k")),
        "choice.count": None if body.get("n") == 1 else _integer(body.get("n")),
        **{name: _fraction(body.get(name)) for name in _FRACTIONS},
    }
    api = "anthropic" if exchange.endpoint == "messages" else "openai"
    return {
        "gen_ai.operation.name": _OPERATIONS[exchange.endpoint],
        "gen_ai.provider.name": provider or api,
        **{f"gen_ai.request.{name}": value for name, value in _known(request).items()},
    }


def _mark_failed(span: trace.Span, status: int | None) -> None:
    """With no description, since an error's message may quote the prompt or a key."""
    span.set_attribute("error.type", str(status or "_OTHER"))
    span.set_status(trace.StatusCode.ERROR)


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _known(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: object) -> str | None:
    """Peers choose these, and OTLP has no room for a lone surrogate or a 65-bit integer."""
    if not (value and isinstance(value, str)):
        return None
    return value[:_LONGEST_TEXT].encode(errors="replace").decode()


def _integer(value: object) -> int | None:
    return value if type(value) is int and abs(value) < 2**63 else None


def _fraction(value: object) -> float | None:
    number = value if type(value) is float else _integer(value)
    return None if number is None else float(number)


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
