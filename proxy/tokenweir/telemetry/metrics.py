"""The Prometheus series: the proxy's own, and those that plugins add."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from tokenweir.core.exchange import Exchange
from tokenweir.telemetry.series import Buckets, Counts, Histograms

PREFIX = "tokenweir_"
REPLICA_UP = "replica_up"
MAX_UNLISTED_MODELS = 64
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
TOKEN_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 5)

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
        if any(name.removesuffix("_total") == own.name for own in Metrics().own_series()):
            raise ValueError(f"{name} is one of the proxy's own series")
        made = kind(name, description, labels, registry=_plugin_registry, **more)
        _plugin_series[name] = (made, tuple(labels))
    series, its_labels = _plugin_series[name]
    if not isinstance(series, kind) or its_labels != tuple(labels):
        raise ValueError(f"{name} already exists, with another type or other labels")
    return series


class Metrics:
    def __init__(self) -> None:
        self._series: list[Counts | Histograms] = []
        served, by_key = ("model", "backend"), ("key", "model")

        def counts(name: str, text: str, *labels: str) -> Counts:
            self._series.append(made := Counts(PREFIX + name, text, *labels))
            return made

        def seconds(name: str, text: str, *labels: str, bounds: Any = _SECONDS) -> Histograms:
            self._series.append(
                made := Histograms(f"{PREFIX}{name}_seconds", text, bounds, *labels)
            )
            return made

        self._requests = counts("requests", "Finished requests.", *served, "endpoint", "status")
        self._duration = seconds("request_duration", "From arrival to end.", *served, "endpoint")
        self._ttft = seconds("time_to_first_token", "From arrival to first output.", *served)
        self._gaps = seconds("inter_token_latency", "For each token.", *served, bounds=TOKEN_GAPS)
        self._input = counts("input_tokens", "Prompt tokens.", *served)
        self._cached = counts("cached_tokens", "Prompt tokens not computed.", *served)
        self._output = counts("output_tokens", "Generated tokens.", *served)
        self._blank = counts("blank_replies", "Replies with no output.", *served)
        self.rejections = counts("rejections", "Refusals by plugins.", "plugin")
        self.retries = counts("retries", "Attempts after the first.", "backend")
        self.queue_time = seconds("queue", "Time waiting for a place.", "backend")
        self.key_requests = counts("key_requests", "Finished requests.", *by_key, "status")
        self._key_input = counts("key_input_tokens", "Prompt tokens charged.", *by_key)
        self._key_output = counts("key_output_tokens", "Generated tokens charged.", *by_key)
        self.in_flight = 0
        #: Each server's backend and URL, and whether it is up.
        self.replicas: Callable[[], list[tuple[str, str, bool]]] = list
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
        self, exchange: Exchange, model: str, status: int, blank: bool, gaps: Buckets | None
    ) -> None:
        stats = exchange.stats
        served = model, backend = (model, exchange.backend.name if exchange.backend else "")
        endpoint = exchange.client_endpoint
        self._requests[model, backend, endpoint, status] += 1
        self._duration[model, backend, endpoint].add(stats.duration)
        if stats.ttft is not None:
            self._ttft[served].add(stats.ttft)
        if stats.input_tokens:
            self._input[served] += stats.input_tokens
        if stats.cached_tokens:
            self._cached[served] += stats.cached_tokens
        if stats.output_tokens:
            self._output[served] += stats.output_tokens
        if blank:
            self._blank[served] += 1
        if gaps:
            self._gaps[served].merge(gaps)

    def record_charge(self, key: str, model: str, prompt: int, output: int) -> None:
        self._key_input[key, model] += prompt
        self._key_output[key, model] += output

    def own_series(self) -> list[Metric]:
        in_flight = GaugeMetricFamily(
            PREFIX + "requests_in_flight", "Being served.", self.in_flight
        )
        up = GaugeMetricFamily(PREFIX + REPLICA_UP, "Thought up.", labels=("backend", "replica"))
        for (backend, url), is_up in {each[:2]: each[2] for each in self.replicas()}.items():
            up.add_metric((backend, url), is_up)
        return [in_flight, up, *(series.collect() for series in self._series)]

    def collect(self) -> list[Metric]:
        return [*self.own_series(), *_plugin_registry.collect()]

    def render(self) -> bytes:
        return generate_latest(self)


def only_of_key(rendered: bytes, key: str) -> bytes:
    """The samples with this `key` label. Even a total would show what the other keys have used."""
    families = list(text_string_to_metric_families(rendered.decode()))
    for family in families:
        family.samples = [each for each in family.samples if each.labels.get("key") == key]
    own = render(families)
    return b"# These are this key's own series. A key with `all_metrics: true` sees all.\n" + own


def render(families: list[Metric]) -> bytes:
    return generate_latest(_Families(family for family in families if family.samples))


class _Families(list[Metric]):
    def collect(self) -> list[Metric]:
        return self
