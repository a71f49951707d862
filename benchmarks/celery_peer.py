"""The path of a call, beside stock Celery on the same Redis."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from celery import group

from benchmarks import flows
from benchmarks.payloads import answered_intact
from benchmarks.rig import Figure, both_fleets, echoes, once, race
from benchmarks.stock import make_app
from tests.harness import new_thread

PEER = "Celery"
# A rewrite of the log would slow whichever side happened to be running.
LOGGED = ["--appendonly", "yes", "--auto-aof-rewrite-percentage", "0", "--appendfsync"]
PERSISTENCE = {
    "no persistence": [],
    "`appendfsync everysec`": [*LOGGED, "everysec"],
    "`appendfsync always`": [*LOGGED, "always"],
}


def numbers(count):
    return list(range(count))


def send(echo, value, **options):
    """`delay`, without the text that Celery would make of the arguments for its monitors."""
    return echo.apply_async((value,), argsrepr="", kwargsrepr="", **options)


def call(echo, value):
    return send(echo, value).get(timeout=120)


def ours(flow):
    return {"ours": once(lambda count: flow.invoke(("echo", numbers(count)), new_thread()), numbers)}


def on_each_pool(app, work, way="", expected=numbers):
    return {f"{pool}{way}": once(partial(work, echo), expected) for pool, echo in echoes(app).items()}


def sequence():
    def one_by_one(echo, count):
        with echo.app.producer_or_acquire() as producer:
            return [send(echo, n, producer=producer).get(timeout=120) for n in range(count)]

    for label, redis_args in PERSISTENCE.items():
        with both_fleets(*redis_args) as (fleet, url):
            peers = on_each_pool(make_app(url, url), one_by_one)
            took, peer, setup = race(fleet, ours(flows.in_sequence), peers, 200, heat=50)
        yield Figure(f"200 calls in sequence, per call, {label}", took * 1000, "ms", peer * 1000, PEER, setup)


def send_all(echo, count):
    """Small batches let the worker begin while the rest are being sent."""
    with echo.app.producer_or_acquire() as producer, producer.batch(50):
        return [send(echo, n, producer=producer) for n in range(count)]


def subscribed(echo, count):
    return [result.get(timeout=120) for result in send_all(echo, count)]


def polled(backend, echo, count):
    """`echo` belongs to an app without a backend, which saves it a subscription for each call."""
    ids = [result.id for result in send_all(echo, count)]
    found = dict(backend.get_many(ids, interval=0.02, timeout=120))
    return [found[each]["result"] for each in ids]


def grouped(echo, count):
    """The native join sleeps for one `interval`, which is half a second unless it is given."""
    return group([echo.s(n) for n in range(count)], app=echo.app)().join_native(interval=0.001, timeout=120)


def fan_out():
    for label, redis_args in PERSISTENCE.items():
        with both_fleets(*redis_args) as (fleet, url):
            app = make_app(url, url)
            peers = (
                on_each_pool(app, subscribed, ", batches and `get`")
                | on_each_pool(make_app(url), partial(polled, app.backend), ", batches and `get_many`")
                | on_each_pool(app, grouped, ", `group`")
            )
            took, peer, setup = race(fleet, ours(flows.fan_out), peers, 2000, heat=300, rounds=3)
        yield Figure(f"fan-out of 2,000, {label}", 1 / took, "calls/s", 1 / peer, PEER, setup)


def small_runs():
    """Each run makes three calls in sequence. Celery's callers are threads, since it has no awaitable result."""
    width = 200

    def inputs(count):
        return [[n, n + 1, n + 2] for n in range(count)]

    def on_celery(echo, count):
        return list(threads.map(lambda values: [call(echo, value) for value in values], inputs(count)))

    def on_threads(count):
        return list(threads.map(lambda values: flows.in_sequence.invoke(("echo", values), new_thread()), inputs(count)))

    async def on_a_loop(count):
        runs = (flows.async_sequence.ainvoke(("echo", values), new_thread()) for values in inputs(count))
        return await asyncio.gather(*runs)

    # The threads outlast the rounds, as a server's do, since Celery can keep a backend for each.
    with both_fleets() as (fleet, url), ThreadPoolExecutor(width) as threads:
        shared, separate = make_app(url, url), make_app(url, url, shared_backend=False)
        everyone = threading.Barrier(width)

        def connect(_):
            everyone.wait()
            return [call(app.tasks["solo"], 0) for app in (shared, separate)]

        list(threads.map(connect, range(width)))
        peers = on_each_pool(shared, on_celery, ", one backend", inputs)
        peers |= on_each_pool(separate, on_celery, ", a backend per thread", inputs)
        sides = {
            "threads": once(on_threads, inputs),
            "coroutines": once(lambda count: asyncio.run(on_a_loop(count)), inputs),
        }
        *times, peer, setup = race(fleet, sides, peers, width, heat=width)
    for name, took in zip(sides, times, strict=True):
        yield Figure(f"200 runs of 3 calls at once, ours from {name}", 1 / took, "runs/s", 1 / peer, PEER, setup)


def payloads():
    def intact(count):
        return [True] * count

    def on_celery(size, echo, count):
        return answered_intact(partial(call, echo), size, count)

    def on_ours(size, count):
        return flows.round_trips.invoke((size, count), new_thread())

    with both_fleets() as (fleet, url):
        app = make_app(url, url)
        for label, size, count, rounds in (("1 KB", 1000, 200, 5), ("1 MB", 10**6, 20, 5), ("50 MB", 50 * 10**6, 1, 3)):
            peers = on_each_pool(app, partial(on_celery, size), expected=intact)
            sides = {"ours": once(partial(on_ours, size), intact)}
            took, peer, setup = race(fleet, sides, peers, count, max(1, count // 4), rounds)
            yield Figure(f"argument and result of {label}", took * 1000, "ms", peer * 1000, PEER, setup)
