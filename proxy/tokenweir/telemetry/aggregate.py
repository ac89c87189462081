"""The workers' Prometheus series, added up."""

import copy
from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.samples import Sample

from tokenweir.telemetry.metrics import PREFIX, REPLICA_UP


class Aggregate:
    def __init__(self) -> None:
        #: What each living worker last reported.
        self.reports: dict[object, list[Metric]] = {}
        self._of_the_dead: list[Metric] = []

    def bury(self, worker: object) -> None:
        """Its counts stay, so that no counter ever falls."""
        counted = [each for each in self.reports.pop(worker, []) if each.type != "gauge"]
        self._of_the_dead = _added([*self._of_the_dead, *counted])

    def collect(self) -> list[Metric]:
        living = [family for report in self.reports.values() for family in report]
        return _added([*living, *self._of_the_dead])

    def render(self) -> bytes:
        return generate_latest(self)


def _added(families: Iterable[Metric]) -> list[Metric]:
    merged: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for family in families:
        _, samples = merged.setdefault(family.name, (copy.copy(family), {}))
        combine = min if family.name == PREFIX + REPLICA_UP else sum
        for sample in family.samples:
            series = (sample.name, frozenset(sample.labels.items()))
            if series in samples:
                sample = sample._replace(value=combine([samples[series].value, sample.value]))
            samples[series] = sample
    for family, samples in merged.values():
        family.samples = list(samples.values())
    return [family for family, _ in merged.values()]
