"""Prometheus metrics. The Lua library keeps the counters in Redis, so one scrape covers the whole fleet.

This module needs the `prometheus` extra, so only the dashboard and `observability.metrics` import it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from funcgraph_dist.operations.fleet_view import read_fleet
from funcgraph_dist.storage.redis.reader import Reader

_BOUNDS = ("5", "25", "100", "500", "2500", "10000", "60000", "300000", "inf")  # These are in ms, as in calls.lua.
_OUTCOMES = ("done", "failed", "paused", "cancelled")
_EVENTS = {
    "retry": ("retries", "Attempts that failed and were given another."),
    "takeover": ("takeovers", "Attempts that were lost with their worker."),
    "cached": ("cache_hits", "Calls that were answered from the cache."),
}


class FleetCollector(Collector):
    def __init__(self, reader: Reader | None = None) -> None:
        self._reader = reader or Reader()

    def collect(self) -> Iterator[Metric]:
        yield from self._queues()
        yield from self._calls()

    def _queues(self) -> Iterator[Metric]:
        depth = GaugeMetricFamily("funcgraph_queue_depth", "Calls waiting to start.", labels=["queue"])
        age = GaugeMetricFamily("funcgraph_queue_age_seconds", "How long the oldest has waited.", labels=["queue"])
        workers = GaugeMetricFamily("funcgraph_queue_workers", "Live workers.", labels=["queue"])
        for queue in read_fleet(self._reader).queues:
            depth.add_metric([queue.name], queue.depth)
            age.add_metric([queue.name], (queue.oldest_ms or 0) / 1000)
            workers.add_metric([queue.name], len(queue.workers))
        yield from (depth, age, workers)

    def _calls(self) -> Iterator[Metric]:
        tasks: dict[str, Counter[str]] = defaultdict(Counter)
        for field, value in self._reader.ask(["HGETALL", self._reader.keys("stats")])[0].items():
            what, _, task = field.decode().partition(" ")
            tasks[task][what] = int(value)
        calls = CounterMetricFamily("funcgraph_calls", "Calls that ran, by how they ended.", labels=["task", "outcome"])
        durations = HistogramMetricFamily("funcgraph_call_seconds", "How long last attempts ran.", labels=["task"])
        events = {
            what: CounterMetricFamily(f"funcgraph_{name}", text, labels=["task"])
            for what, (name, text) in _EVENTS.items()
        }
        bounds = [str(int(bound) / 1000) for bound in _BOUNDS[:-1]] + ["+Inf"]
        for task, counts in sorted(tasks.items()):
            for outcome in _OUTCOMES:
                calls.add_metric([task, outcome], counts[outcome])
            for what, family in events.items():
                family.add_metric([task], counts[what])
            buckets = list(zip(bounds, accumulate(counts[bound] for bound in _BOUNDS), strict=True))
            durations.add_metric([task], buckets, counts["ms"] / 1000)
        yield from (calls, durations, *events.values())


def exposition(reader: Reader) -> bytes:
    """The metrics as Prometheus's text."""
    registry = CollectorRegistry(auto_describe=False)
    registry.register(FleetCollector(reader))
    return generate_latest(registry)
