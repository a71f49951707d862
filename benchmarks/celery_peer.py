"""The path of a call, beside stock Celery."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from celery.result import ResultSet

from benchmarks import flows
from benchmarks.rig import Figure, our_fleet, seconds
from tests.harness import new_thread


def send_all(echo, values):
    with echo.app.producer_or_acquire() as producer:
        results = [echo.apply_async((value,), producer=producer) for value in values]
    return ResultSet(results, app=echo.app).join_native()


def ours(flow, name, values, rounds=7):
    flow.invoke((name, values[:50]), new_thread())
    return seconds(lambda: flow.invoke((name, values), new_thread()), values, rounds)


def sequence(stock):
    values = list(range(200))
    peer, pool = stock.best(lambda echo: seconds(lambda: [echo.delay(value).get() for value in values], values))
    with our_fleet():
        took = ours(flows.in_sequence, "echo", values)
    yield Figure("200 calls in sequence", took / 200 * 1000, "ms per call", peer / 200 * 1000, pool)


def fan_out(stock):
    values = list(range(2000))
    peer, pool = stock.best(lambda echo: seconds(lambda: send_all(echo, values), values, 3))
    with our_fleet():
        yield Figure("fan-out of 2,000", 2000 / ours(flows.fan_out, "echo", values), "calls/s", 2000 / peer, pool)


def small_runs(stock):
    """Each run makes three calls in sequence. Celery's callers are threads, since it has no awaitable result."""
    inputs = [[n, n + 1, n + 2] for n in range(200)]

    def on_threads(run):
        with ThreadPoolExecutor(200) as pool:
            return list(pool.map(run, inputs))

    async def on_a_loop():
        return await asyncio.gather(*(flows.async_sequence.ainvoke(("echo", each), new_thread()) for each in inputs))

    peer, pool = stock.best(
        lambda echo: seconds(lambda: on_threads(lambda each: [echo.delay(n).get() for n in each]), inputs, 3)
    )
    with our_fleet():
        took = seconds(lambda: on_threads(lambda each: flows.in_sequence.invoke(("echo", each), new_thread())), inputs)
        yield Figure("200 runs of 3 calls at once, from threads", 200 / took, "runs/s", 200 / peer, pool)
        took = seconds(lambda: asyncio.run(on_a_loop()), inputs)
        yield Figure("200 runs of 3 calls at once, from coroutines", 200 / took, "runs/s", 200 / peer, pool)


def payloads(stock):
    for label, size, times in (("1 KB", 1000, 200), ("1 MB", 10**6, 20), ("50 MB", 50 * 10**6, 1)):

        def on_celery(echo, size=size, times=times):
            def trips():
                results = (echo.delay(bytes([n % 256]) * size) for n in range(times))
                return [len(result.get(timeout=120)) for result in results]

            # Redis drops a subscriber that is sent over 32 MB, which is how Celery delivers a result.
            stock.redis.client.config_set("client-output-buffer-limit", "pubsub 0 0 0")
            return seconds(trips, [size] * times, 3)

        peer, pool = stock.best(on_celery)
        with our_fleet():
            took = seconds(lambda: flows.round_trips.invoke((size, times), new_thread()), [size] * times)  # noqa: B023
        yield Figure(f"argument and result of {label}", took / times * 1000, "ms per call", peer / times * 1000, pool)
