"""Tasks for the tests of calls, futures, interrupts and replay."""

import asyncio
import time

from funcgraph_dist import CachePolicy, RetryPolicy, entrypoint, interrupt, task

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)


@task
def echo(value):
    return value


@task
async def aecho(value):
    return value


@task(queue="unserved")
def unserved(value):
    return value


@task
def stamp(log, label, *_):
    """Says how often it has run with this label, so that a second run or a swapped result shows."""
    return f"{label}#{log.add(label)}"


@task
def flaky(log, label, failures=1):
    if (count := log.add(label)) <= failures:
        raise ValueError(label)
    return f"{label}#{count}"


@task
def fail(error):
    raise error


@task
def held(log, label):
    """Runs until "free <label>" is logged."""
    count = log.add(label)
    log.wait_for(f"free {label}")
    return f"{label}#{count}"


@task
async def aheld(log, label):
    count = log.add(label)
    try:
        while not log.count(f"free {label}"):
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        log.add(f"cancelled {label}")
        raise
    return f"{label}#{count}"


@task
def busy(log):
    log.add("+")
    time.sleep(0.02)
    log.add("-")


@task
def ask(log, question):
    log.add(f"ask {question}")
    return interrupt(question)


@task
async def aask(log, question):
    log.add(f"ask {question}")
    return interrupt(question)


@task
def descend(depth):
    return 1 + descend(depth - 1).result() if depth else 0


@task
async def adescend(depth):
    return 1 + await descend(depth - 1)


@entrypoint()
def review(log):
    return [stamp(log, "draft").result(), interrupt("good?")]


@task
def call_review(log):
    return review.invoke(log)


@task(retry_policy=AT_ONCE)
def shaky_asker(log):
    """Fails once before its question and once after its answer."""
    paid = stamp(log, "pay").result()
    if log.add("before") == 1:
        raise ValueError("before")
    answer = interrupt("deep?")
    if log.add("after") == 1:
        raise ValueError("after")
    return [paid, answer]


@task
async def middle(log):
    return await asyncio.gather(stamp(log, "side"), shaky_asker(log))


@task(cache_policy=CachePolicy())
def cached_top(log):
    return middle(log).result()


@task
def swallows(log):
    try:
        return interrupt("go?")
    except BaseException:
        raise ValueError("no answer") from None
