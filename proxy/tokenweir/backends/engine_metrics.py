"""The Prometheus series of the embedded engines that are loaded."""

import asyncio

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tokenweir.backends.embedded import Engine
from tokenweir.backends.router import Router
from tokenweir.telemetry.metrics import PREFIX, render

_PREFIX = PREFIX + "engine_"
_BY_SOURCE = {
    "draft_tokens": "Drafted tokens that were checked.",
    "accepted_draft_tokens": "Drafted tokens that were right.",
}
_GAUGES = {
    "running_sequences": "Choices being generated.",
    "waiting_sequences": "Choices waiting for a slot or for room in the KV cache.",
    "cache_tokens": "Tokens in the KV cache, of running and finished requests.",
    "cache_capacity_tokens": "Tokens that the KV cache can hold.",
    "host_cache_bytes": "Host memory in prefixes that have left the KV cache.",
    "threads": "CPU threads in the last step.",
}


async def engine_metrics(router: Router) -> bytes:
    engines = [each for each in router.replicas if isinstance(each, Engine)]
    answers = zip(engines, await asyncio.gather(*(each.figures() for each in engines)), strict=True)
    by_backend = {engine.backend_name: figures for engine, figures in answers if figures}
    series: list[Metric] = []
    for name, description in _BY_SOURCE.items():
        counter = CounterMetricFamily(_PREFIX + name, description, labels=("backend", "source"))
        for backend, figures in by_backend.items():
            for source, count in figures[name].items():
                counter.add_metric((backend, source), count)
        series.append(counter)
    for name, description in _GAUGES.items():
        gauge = GaugeMetricFamily(_PREFIX + name, description, labels=("backend",))
        for backend, figures in by_backend.items():
            gauge.add_metric((backend,), figures[name])
        series.append(gauge)
    return render(series)
