"""The workflows. Each attempt logs its start and end, and signs all that it writes with a token of its own."""

import asyncio
import contextlib
import ctypes
import os
import secrets
import signal
import time
from contextvars import ContextVar

from funcgraph_dist import (
    CachePolicy,
    FuncgraphError,
    Limit,
    RedisCache,
    RedisSaver,
    RetryPolicy,
    WorkerLostError,
    entrypoint,
    get_runtime,
    get_stream_writer,
    interrupt,
    sleep,
    task,
)
from funcgraph_dist.calls import hooks
from funcgraph_dist.calls.context import find_scope
from tests.chaos import terms
from tests.chaos.notes import note

saver, cache = RedisSaver(), RedisCache()
flow = entrypoint(checkpointer=saver, cache=cache)

# A parent signs its child's record, and not its arguments, since those must be the same on a replay.
signature = ContextVar("signature", default={})  # noqa: B039
hooks.describe_call.append(signature.get)


class Attempt(contextlib.AbstractContextManager):
    def __init__(self, step):
        info = get_runtime().execution_info
        self.id, self.tries = secrets.token_hex(13), info.node_attempt
        thread = find_scope().surroundings.thread_id  # Read the public way, it would keep cached results apart.
        note("start", attempt=self.id, call=info.task_id, run=info.run_id, thread=thread, step=step)

    def __exit__(self, *_):
        note("end", attempt=self.id)

    def sign(self, what):
        return terms.token(self.id, what)

    def result(self, value):
        return value, self.sign("result")


def seen(result):
    value, token = result
    note("seen", token=token, run=get_runtime().execution_info.run_id)
    return value


def total(futures):
    return sum(seen(future.result()) for future in futures)


def work(step, n, seconds=0.02):
    with Attempt(step) as attempt:
        time.sleep(seconds)
        return attempt.result(n * n)


@task
def square(step, n, seconds=0.02):
    return work(step, n, seconds)


@task
async def asquare(step, n, seconds=0.05):
    with Attempt(step) as attempt:
        await asyncio.sleep(seconds)
        return attempt.result(n * n)


@task(priority=10)
def urgent(step, n):
    return work(step, n)


@task(limit=Limit("seats", concurrency=terms.SEATS))
def seated(n):
    return work(f"seated {n}", n, 0.15)


@task(limit=Limit("meter", rate=terms.RATE, per=terms.PER))
def metered(n):
    return work(f"metered {n}", n)


@task(
    limit=[
        Limit("tenant", concurrency=1, key=terms.tenant),
        Limit("tokens", rate=terms.TOKENS, per=terms.PER, cost=terms.tokens),
    ]
)
def billed(n):
    return work(f"billed {n}", n, 0.05)


@task(limit=Limit("trickle", concurrency=2))
async def trickle(n):
    """Granted in quick succession, so that a cancel falls between two grants."""
    with Attempt(f"trickle {n}") as attempt:
        return attempt.result(n)


@task(cache_policy=CachePolicy())
def cached(n):
    return work(f"cached {n}", n, 0.2)


@task(cache_policy=CachePolicy())
def personal(runtime):
    """Every caller gives it the same arguments."""
    return work(f"cached for {runtime.context}", runtime.context, 0.2)


@task(retry_policy=RetryPolicy(initial_interval=0.2, jitter=False))
def flaky(n):
    with Attempt(f"flaky {n}") as attempt:
        if attempt.tries < 3:
            raise ConnectionError("Not yet.")
        return attempt.result(n * n)


@task
def tree(step, n, depth):
    with Attempt(step) as attempt:
        time.sleep(0.05)
        signature.set({"parent": attempt.sign("child")})
        leaf = square(f"{step} leaf", n)
        signature.set({})
        return attempt.result(total([leaf, *(tree(f"{step}.{i}", n, depth - 1) for i in range(2) if depth)]))


@task(limit=Limit("family", concurrency=1))
async def lineage(n, depth):
    with Attempt(f"lineage {depth}") as attempt:
        return attempt.result(seen(await lineage(n, depth - 1)) + 1 if depth else n)


@task
def ask(i):
    with Attempt(f"ask {i}") as attempt:
        return attempt.result(interrupt(i))


@task
def say(i, seconds):
    with Attempt(f"say {i}") as attempt:
        get_stream_writer()(attempt.sign("first chunk"))
        time.sleep(seconds)
        get_stream_writer()(attempt.sign("last chunk"))
        return attempt.result(i)


@task
def misbehave(how):
    with Attempt(how) as attempt:
        if how == "exit":
            raise SystemExit(3)
        if how == "poison":
            os.kill(os.getpid(), signal.SIGKILL)
        ctypes.PyDLL(None).usleep(int(2e6 * terms.LEASE))  # PyDLL keeps the GIL
        return attempt.result(0)


@flow
def chain(n):
    return sum(seen(square(f"link {i}", n + i).result()) for i in range(5))


@flow
def fan_out(n):
    return total([(square if i % 3 else urgent)(f"fan {i}", n + i) for i in range(20)])


@flow
async def branches(n):
    async def branch(i):
        return seen(await asquare(f"first {i}", n + i)) + seen(await square(f"second {i}", i))

    return sum(await asyncio.gather(*map(branch, range(4))))


@flow
def nested(n):
    return total([tree("tree", n, 2), lineage(n, 2)])


@flow
def retries(n):
    return total([flaky(n), flaky(n + 1)])


@flow
def shared(n):
    return total([cached(n), cached(n + 1)])


@flow
def questions(n):
    return total([square("before", n)]) + interrupt(n) + total([ask(1), ask(2), square("beside", n)])


@flow
def tenants(n):
    return entrypoint()(lambda _: total([personal()])).invoke(0, context=n % 3)


@flow
def swallows(n):
    try:
        answer = interrupt(n)
    except BaseException:
        answer = 0
    return total([square("answered", answer)])


@flow
def nap(n):
    before = total([square("awake", n)])
    sleep(terms.nap_seconds(n)).result()
    return before + total([square("woken", n)])


@flow
def limited(n):
    return total([each(n + i) for i in range(4) for each in (seated, metered)])


@flow
def budgeted(n):
    return total([billed(n + i) for i in range(4)])


@flow
def talk(n):
    return n + total([say(i, 0.1 * i) for i in range(4)])


@flow
def slow(n):
    """Long enough for a thawed attempt to report while the one that replaced it is still running."""
    return n + total([say(i, 2 * terms.LEASE) for i in range(2)])


@flow
def endless(n):
    for i in range(300):
        trickle(i)
    total([tree("tree", n, 1), asquare("long", n, 1), flaky(n), *(seated(i) for i in range(4))])
    sleep(3600).result()


@flow
def exits(n):
    try:
        misbehave("exit").result()
    except FuncgraphError as error:
        if "SystemExit" not in str(error):
            raise
        return n + total([square("after", n)])


@flow
def hog(n):
    return n + total([misbehave("hog")])


@flow
def poison(n):
    try:
        misbehave("poison").result()
    except WorkerLostError:
        return n
