"""The servers under test, and how a figure is taken."""

import contextlib
import gc
import os
import statistics
import sys
import time
from typing import NamedTuple

import kombu.pools

from benchmarks import stock
from funcgraph_dist import configure
from tests.harness import Fleet, Process

FINALISTS = 2


class Figure(NamedTuple):
    measure: str
    ours: float
    unit: str
    peer: float | None = None
    against: str = ""
    setup: str = ""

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
        if result != expected:
            raise AssertionError(f"A benchmark gave a wrong result: {result!r:.200}")
    return statistics.median(times)


def once(work, expected):
    """A side of a race, which times `work(size)` and checks it against `expected(size)`."""
    return lambda size: seconds(lambda: work(size), expected(size), 1)


def race(fleet, ours, peers, size, heat, rounds=5):
    """The median seconds per item of each of `ours`, then that of the best of `peers`, and its name.

    Both map a name to a side: a function that does one round of so many items, and returns its seconds. Every side
    runs a heat of `heat` items, which also warms it up. Ours and the fastest peers then take turns at the full size,
    so that a machine which drifts slows them alike.
    """

    def connections():
        return fleet.redis.client.info("stats")["total_connections_received"]

    sides = ours | peers
    heats = {name: side(heat) for name, side in sides.items()}
    # The first heat pays for connections and imports, so those who are close to the lead get another.
    for name in [*ours, *sorted(peers, key=heats.get)[: 3 * FINALISTS]]:
        heats[name] = min(heats[name], sides[name](heat))
    finalists = sorted(peers, key=heats.get)[:FINALISTS]

    times = {name: [] for name in [*ours, *finalists]}
    opened = {name: [] for name in times}
    for _ in range(rounds):
        for name in times:
            before = connections()
            times[name].append(sides[name](size) / size)
            opened[name].append(connections() - before)
    for name, counts in opened.items():
        # A pool may still grow now and then, but a side that has none connects at least once for each item.
        if statistics.median_low(counts) > size / 4:
            raise AssertionError(
                f"{name!r} does not reuse its connections: it opened {counts} in rounds of {size}. "
                "Give it a pool, or the comparison is not fair."
            )
    medians = {name: statistics.median(each) for name, each in times.items()}
    best = min(finalists, key=medians.get)
    return *(medians[name] for name in ours), medians[best], best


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


@contextlib.contextmanager
def both_fleets(*redis_args):
    """Our fleet, and the URL of another database on its Redis, where a stock worker of each pool stands by."""
    with our_fleet(*redis_args) as fleet:
        url = fleet.redis.url.removesuffix("/0") + "/1"
        # Redis drops a subscriber that is sent over 32 MB, which is how Celery delivers a result.
        fleet.redis.client.config_set("client-output-buffer-limit", "pubsub 0 0 0")
        celery = [sys.executable, "-m", "celery", "-A", "benchmarks.stock", "-b", url, "--result-backend", url]
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        for pool, flags in stock.POOLS.items():
            fleet.enter_context(Process()).launch([*celery, "worker", "-Q", pool, *flags, *quiet])
        try:
            for echo in echoes(stock.make_app(url, url)).values():
                for result in [echo.delay(n) for n in range(64)]:  # so that every thread and child has worked
                    result.get(timeout=60)
            del result
            yield fleet, url
        finally:
            gc.collect()  # A result that is dropped after its Redis has gone blocks for many seconds.
            kombu.pools.reset()


def echoes(app):
    """The stock task that each pool serves."""
    return {pool: app.tasks[pool] for pool in stock.POOLS}
