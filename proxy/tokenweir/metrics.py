"""The Prometheus series: the proxy's own, and those that plugins add."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenweir.exchange import Exchange

PREFIX = "tokenweir_"
REPLICA_UP = "replica_up"
MAX_UNLISTED_MODELS = 64
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 5)

Series = TypeVar("Series", Counter, Gauge, Histogram)
_plugin_registry = CollectorRegistry()
_plugin_series: dict[str, tuple[Any, tuple[str, ...]]] = {}


def counter(name: str, description: str, labels: Sequence[str] = ()) -> Counter:
    """The counter `tokenweir_NAME`, made on the first call and shared by later ones."""
    return _shared(Counter, name, description, labels)


def gauge(name: str, description: str, labels: Sequence[str] = ()) -> Gauge:
    """As `counter`, for a gauge."""
    return _shared(Gauge, name, description, labels)


def histogram(
    name: str, description: str, labels: Sequence[str] = (), buckets: Sequence[float] = _SECONDS
) -> Histogram:
    """As `counter`, for a histogram."""
    return _shared(Histogram, name, description, labels, buckets=buckets)


def _shared(
    kind: type[Series], name: str, description: str, labels: Sequence[str], **more: Any
) -> Series:
    name = PREFIX + name.removeprefix(PREFIX)
    if name not in _plugin_series:
        if any(name.removesuffix("_total") == own.name for own in Metrics().registry.collect()):
            raise ValueError(f"{name} is one of the proxy's own series")
        made = kind(name, description, labels, registry=_plugin_registry, **more)
        _plugin_series[name] = (made, tuple(labels))
    series, its_labels = _plugin_series[name]
    if not isinstance(series, kind) or its_labels != tuple(labels):
        raise ValueError(f"{name} already exists, with another type or other labels")
    return series


class TokenGaps:
    """A histogram of the time between tokens, to which many tokens can be added in one step."""

    __slots__ = ("buckets", "seconds")

    def __init__(self) -> None:
        self.buckets = [0] * (len(_TOKEN_GAPS) + 1)
        self.seconds = 0.0

    def add(self, seconds: float, tokens: int) -> None:
        self.buckets[bisect.bisect_left(_TOKEN_GAPS, seconds / tokens)] += tokens
        self.seconds += seconds

    def merge(self, other: "TokenGaps") -> None:
        self.buckets = [sum(pair) for pair in zip(self.buckets, other.buckets, strict=True)]
        self.seconds += other.seconds


class _TokenGapCollector(Collector):
    def __init__(self) -> None:
        self.by_labels: dict[tuple[str, str], TokenGaps] = {}

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(
            PREFIX + "inter_token_latency_seconds",
            "Time between tokens of a stream, once for each token.",
            labels=("model", "backend"),
        )
        bounds = [*(str(float(bound)) for bound in _TOKEN_GAPS), "+Inf"]
        for labels, gaps in self.by_labels.items():
            counts = list(zip(bounds, itertools.accumulate(gaps.buckets), strict=True))
            family.add_metric(labels, counts, gaps.seconds)
        yield family


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        served = ("model", "backend")

        def series(kind: type[Series], name: str, text: str, *labels: str, **more: Any) -> Series:
            return kind(PREFIX + name, text, labels, registry=self.registry, **more)

        self.in_flight = 0
        series(Gauge, "requests_in_flight", "Requests being served.").set_function(
            lambda: self.in_flight
        )
        self._requests = series(
            Counter, "requests_total", "Finished requests.", *served, "endpoint", "status"
        )
        self._duration = series(
            Histogram,
            "request_duration_seconds",
            "Time from a request's arrival to its end.",
            *served,
            "endpoint",
            buckets=_SECONDS,
        )
        self._ttft = series(
            Histogram,
            "time_to_first_token_seconds",
            "Time from a request's arrival to the first output of its stream.",
            *served,
            buckets=_SECONDS,
        )
        self._input = series(Counter, "input_tokens_total", "Prompt tokens.", *served)
        self._cached = series(
            Counter, "cached_tokens_total", "Prompt tokens not computed.", *served
        )
        self._output = series(Counter, "output_tokens_total", "Generated tokens.", *served)
        self._blank = series(Counter, "blank_replies_total", "Replies with no output.", *served)
        self.rejections = series(Counter, "rejections_total", "Refusals by plugins.", "plugin")
        self.retries = series(Counter, "retries_total", "Attempts after the first.", "backend")
        self.queue_time = series(
            Histogram, "queue_seconds", "Time waiting for a place.", "backend", buckets=_SECONDS
        )
        by_key = ("key", "model")
        self._key_requests = series(Counter, "key_requests_total", "Requests.", *by_key, "status")
        self._key_input = series(Counter, "key_input_tokens_total", "Prompt tokens.", *by_key)
        self._key_output = series(Counter, "key_output_tokens_total", "Generated tokens.", *by_key)
        self._up = series(Gauge, REPLICA_UP, "Whether it is thought up.", "backend", "replica")
        #: Each server's backend and URL, and whether it is up.
        self.replicas: Callable[[], list[tuple[str, str, bool]]] = list
        self._gaps = _TokenGapCollector()
        self.registry.register(self._gaps)
        self._unlisted_models: set[str] = set()

    def model_label(self, model: str | None, is_listed: Callable[[str], bool], served: bool) -> str:
        """Clients choose the names, so only so many that no backend lists get a label."""
        if not model or model in self._unlisted_models or is_listed(model):
            return model or ""
        has_room = len(self._unlisted_models) < MAX_UNLISTED_MODELS
        if served and has_room and len(model) <= 128 and model.isprintable():
            self._unlisted_models.add(model)
            return model
        return "other"

    def record(
        self, exchange: Exchange, model: str, status: int, blank: bool, gaps: TokenGaps | None
    ) -> None:
        stats = exchange.stats
        served = (model, exchange.backend.name if exchange.backend else "")
        self._requests.labels(*served, exchange.endpoint, status).inc()
        self._duration.labels(*served, exchange.endpoint).observe(stats.duration)
        if stats.ttft is not None:
            self._ttft.labels(*served).observe(stats.ttft)
        if stats.input_tokens:
            self._input.labels(*served).inc(stats.input_tokens)
        if stats.cached_tokens:
            self._cached.labels(*served).inc(stats.cached_tokens)
        if stats.output_tokens:
            self._output.labels(*served).inc(stats.output_tokens)
        if blank:
            self._blank.labels(*served).inc()
        if gaps:
            self._gaps.by_labels.setdefault(served, TokenGaps()).merge(gaps)

    def record_key(self, key: str, model: str, status: int, charged: tuple[int, int]) -> None:
        self._key_requests.labels(key, model, status).inc()
        self._key_input.labels(key, model).inc(charged[0])
        self._key_output.labels(key, model).inc(charged[1])

    def collect(self) -> list[Metric]:
        self._up.clear()
        for backend, url, is_up in self.replicas():
            self._up.labels(backend, url).set(is_up)
        return [*self.registry.collect(), *_plugin_registry.collect()]

    def render(self) -> bytes:
        return generate_latest(self)
