"""One application's figures, for Prometheus. No label holds anything that a client chose."""

from __future__ import annotations

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ranvier.core.compilation import compile_stats
from ranvier.serving.models.language import Language
from ranvier.serving.models.served import Served

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics(Collector):
    """They have their own registry, so a process may hold several applications."""

    def __init__(self, model: Served | Language) -> None:
        self._model, self._registry = model, prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "ranvier_requests", "Requests that ended.", ["route", "status"], registry=self._registry
        )
        self._seconds = prometheus.Histogram(
            "ranvier_request_seconds",
            "From a request's headers to the end of its answer.",
            ["route"],
            buckets=_SECONDS,
            registry=self._registry,
        )
        prometheus.ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def note(self, route: str, status: int, seconds: float) -> None:
        """Count a request that has ended."""
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def page(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._model.worker.stats
        yield GaugeMetricFamily("ranvier_queue_length", "Work that waits.", stats.waiting)
        yield CounterMetricFamily("ranvier_batches", "Batches, or steps of texts.", stats.batches)
        yield CounterMetricFamily("ranvier_cancelled", "Work that was abandoned.", stats.cancelled)
        yield CounterMetricFamily("ranvier_traces", "Shapes traced.", compile_stats().traces)
        if isinstance(self._model, Language):
            tokens = self._model.worker.tokens
            yield CounterMetricFamily("ranvier_generated_tokens", "Tokens written.", tokens)
