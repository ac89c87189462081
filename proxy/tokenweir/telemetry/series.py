"""Counters and histograms for the request path, without the library's locks and label checks."""

import bisect
import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

Labels = tuple[Any, ...]


class Buckets:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, total: float, count: int = 1) -> None:
        """That many equal observations, which add up to `total`."""
        self.counts[bisect.bisect_left(self.bounds, total / count)] += count
        self.total += total

    def merge(self, other: "Buckets") -> None:
        self.counts = list(map(int.__add__, self.counts, other.counts))
        self.total += other.total


class Counts(collections.defaultdict[Labels, int]):
    def __init__(self, name: str, description: str, *labels: str) -> None:
        super().__init__(int)
        self._family = functools.partial(CounterMetricFamily, name, description, labels=labels)

    def collect(self) -> Metric:
        family = self._family()
        for labels, count in self.items():
            family.add_metric([*map(str, labels)], count)
        return family


class Histograms(collections.defaultdict[Labels, Buckets]):
    def __init__(self, name: str, description: str, bounds: Sequence[float], *labels: str) -> None:
        super().__init__(functools.partial(Buckets, bounds))
        self._family = functools.partial(HistogramMetricFamily, name, description, labels=labels)
        self._bounds = [*(str(float(bound)) for bound in bounds), "+Inf"]

    def collect(self) -> Metric:
        family = self._family()
        for labels, buckets in self.items():
            counts = list(zip(self._bounds, itertools.accumulate(buckets.counts), strict=True))
            family.add_metric(labels, counts, buckets.total)
        return family
