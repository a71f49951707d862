"""The servers under test, and how a figure is taken."""

import contextlib
import gc
import importlib
import os
import statistics
import sys
import time
from typing import NamedTuple

from funcgraph_dist import configure
from tests.harness import Fleet, Process, RedisServer

# Stock Celery is measured on each of these, and its best figure is the one reported.
STOCK_POOLS = {
    "solo": ["-P", "solo", "--prefetch-multiplier", "256"],
    "threads": ["-P", "threads", "-c", "4", "--prefetch-multiplier", "64"],
    "prefork": ["-P", "prefork", "-c", "2", "--prefetch-multiplier", "128"],
}


class Figure(NamedTuple):
    measure: str
    ours: float
    unit: str
    peer: float | None = None
    against: str = ""

    @property
    def ratio(self):
        """Above 1, ours is the better."""
        if self.peer is None:
            return None
        return self.ours / self.peer if self.unit.endswith("/s") else self.peer / self.ours


def seconds(work, expected, rounds=5, prepare=tuple, collect=True):
    """The median time of `work(*prepare())`, which has to give what is expected."""
    times = []
    for _ in range(rounds):
        arguments = prepare()
        if collect:
            gc.collect()
        began = time.perf_counter()
        result = work(*arguments)
        times.append(time.perf_counter() - began)
        assert result == expected, f"A benchmark gave a wrong result: {result!r:.200}"
    return statistics.median(times)


@contextlib.contextmanager
def our_fleet(*redis_args, workers=1, include=()):
    """Default workers, with the default lease."""
    with Fleet(*redis_args, lease_seconds=10) as fleet:
        configure(**fleet.settings)
        os.environ.update(fleet.env)
        fleet.start_workers(workers, include=["benchmarks.flows", *include])
        try:
            yield fleet
        finally:
            configure(redis_url="memory://")


class Stock(contextlib.ExitStack):
    """Stock Celery on a Redis of its own."""

    def __init__(self):
        super().__init__()
        self.redis = self.enter_context(RedisServer())
        os.environ["BENCH_STOCK_URL"] = self.redis.url
        self.module = importlib.import_module("benchmarks.stock")

    def best(self, measure):
        """The least that `measure(echo task)` gives on any pool, and which pool that was."""
        times = {}
        for name, flags in STOCK_POOLS.items():
            with Process() as worker:
                quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
                worker.launch([sys.executable, "-m", "celery", "-A", "benchmarks.stock", "worker", *flags, *quiet])
                self.module.echo.delay(0).get(timeout=60)
                times[name] = measure(self.module.echo)
                worker.terminate()
            self.redis.client.flushall()
        name = min(times, key=times.get)
        return times[name], f"Celery, {name}"
