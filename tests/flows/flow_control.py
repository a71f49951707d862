"""Tasks under queues, priorities and limits."""

import asyncio
import time

from funcgraph_dist import CachePolicy, Limit, RedisCache, RedisSaver, RetryPolicy, entrypoint, get_runtime, task
from tests.harness import wait_for

ONE, THREE = Limit("one", concurrency=1), Limit("three", concurrency=3)
PACED = Limit("paced", rate=4, per=0.3)
AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


def note(log, line):
    log.add(line)
    return line


async def anote(log, line):
    return note(log, line)


def hold(log):
    log.add("held")
    wait_for(lambda: log.count("go") or get_runtime().cancelled())


def busy(log):
    log.add("+")
    time.sleep(0.03)
    log.add("-")


async def abusy(log):
    log.add("+")
    await asyncio.sleep(0.03)
    log.add("-")


def fail_once(log, line):
    if log.add(line) == 1:
        raise ConnectionError


def parent(log, depth):
    busy(log)
    if depth:
        TASKS["one parent"](log, depth - 1).result()
    busy(log)
    return depth


async def aparent(log, depth):
    await abusy(log)
    if depth:
        await asyncio.gather(*(TASKS["one aparent"](log, depth - 1) for _ in range(2)))
    await abusy(log)
    return depth


async def impatient(log):
    """Stops waiting for one child, which keeps the permit, and then waits for another."""
    first = TASKS["one stubborn"](log)
    while not log.count("held"):
        await asyncio.wait([first], timeout=0.05)
    first.cancel()
    await asyncio.sleep(0.05)  # This is work of its own, between the two waits.
    return await TASKS["one note"](log, "second")


def stubborn(log):
    log.add("held")
    log.wait_for("go")


TASKS = {
    name: task(name=name, **options)(function)
    for name, function, options in [
        ("note", note, {}),
        ("hold", hold, {}),
        ("busy", busy, {}),
        ("urgent", note, {"priority": 5}),
        ("early hold", hold, {"priority": 1}),
        ("other", note, {}),
        ("idle", note, {"priority": -5}),
        ("gpu", note, {"queue": "gpu"}),
        ("one note", note, {"limit": ONE}),
        ("one other", note, {"limit": ONE}),
        ("one anote", anote, {"limit": ONE}),
        ("one urgent", anote, {"limit": ONE, "priority": 5}),
        ("one cached", note, {"limit": ONE, "cache_policy": CachePolicy()}),
        ("one hold", hold, {"limit": ONE}),
        ("one stubborn", stubborn, {"limit": ONE}),
        ("one parent", parent, {"limit": ONE}),
        ("one aparent", aparent, {"limit": ONE}),
        ("one impatient", impatient, {"limit": ONE}),
        ("three busy", busy, {"limit": THREE}),
        ("three abusy", abusy, {"limit": THREE}),
        ("three local", busy, {"limit": THREE, "local": True}),
        ("paced", fail_once, {"limit": PACED, "retry_policy": AT_ONCE}),
    ]
}


@entrypoint(checkpointer=RedisSaver(), cache=RedisCache())
def fan(calls):
    """Each call is a name in TASKS and its arguments. It streams a chunk once Redis has them all."""
    futures = [TASKS[name](*arguments) for name, *arguments in calls]
    get_runtime().stream_writer("queued")
    return [future.result() for future in futures]
