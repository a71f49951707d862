"""Tasks that log each start and wait at gates, so that a test can harm something at a known moment."""

import asyncio
import ctypes
import os
import signal
import time

import redis

from funcgraph_dist import (
    CachePolicy,
    Limit,
    RedisCache,
    RedisSaver,
    RetryPolicy,
    WorkerLostError,
    async_bridge,
    entrypoint,
    get_runtime,
    get_stream_writer,
    sleep,
    task,
)
from tests.harness import new_thread, wait_for, worker_record


def begin(log, name, gate=None):
    """Log a start, and wait until the line `gate` is logged. Returns how many starts there have been."""
    log.add(f"{name} on {os.getpid()}")
    starts = log.add(name)
    if gate:
        log.wait_for(gate, timeout=80)
    return starts


def start_worker(fleet, *args, **options):
    """It loads only these tasks, so it starts sooner."""
    return fleet.start_worker(*args, **{"include": [__name__], **options})


def start_two_workers(fleet, *args):
    return fleet.start_workers(2, *args, include=[__name__])


def serve_also(worker, queue):
    from funcgraph_dist.fleet import app

    app.control.add_consumer(queue, destination=[worker.name])


def worker_of(fleet, log, name):
    """The worker on which the step last started."""
    pid = [line for line in log.lines() if line.startswith(f"{name} on ")][-1].split()[-1]
    return next(worker for worker in fleet.workers if worker.pid == int(pid))


def running_here():
    """How many attempts Redis believes this worker to be running. Those that wait do not count."""
    with redis.Redis.from_url(os.environ["FUNCGRAPH_REDIS_URL"], protocol=2) as client:
        record = worker_record(client, os.environ["FUNCGRAPH_NAMESPACE"], os.getpid())
    return sum(dict(record["busy"]).values())


def later(function, *args):
    return async_bridge.in_thread(lambda: function(*args), "test")


def key(fleet, name):
    return f"{{{fleet.namespace}}}:{name}"


def keys(fleet, pattern):
    return fleet.redis.client.keys(key(fleet, pattern))


def wait_until_queued(fleet, count):
    wait_for(lambda: sum(map(fleet.redis.client.zcard, keys(fleet, "lane:*"))) == count, what=f"{count} queued calls")


def wait_leases(fleet, count):
    """Wait until the clock that leases follow has moved on by that many."""

    def clock():
        return int(fleet.redis.client.hget(key(fleet, "lease_clock"), "lease") or 0)

    end = clock() + count * fleet.lease_seconds * 1000
    wait_for(lambda: clock() >= end, what=f"{count} leases to pass")


@task
def step(log, name, gate=None):
    begin(log, name, gate)
    log.add(f"{name} ended")
    return name


@task
def brief_step(log, name):
    log.add(name)
    time.sleep(0.03)
    return name


@task
def echo(value):
    return value


@task
async def async_echo(value):
    return value


@task
def make_bytes(log, name, size):
    begin(log, name)
    return os.urandom(size)


@task
def parent(log, name, gate):
    """Logs its idempotency key, and after the gate writes a chunk and calls a child that name the attempt."""
    log.add(f"key {get_runtime().execution_info.task_id}")
    starts = begin(log, name, gate)
    try:
        get_stream_writer()(f"chunk {starts}")
        return step(log, f"child {starts}").result()
    finally:
        log.add(f"{name} ended")


@task(queue="slow")
def slow_parent(log, name, gate):
    return parent.func(log, name, gate)


@task
def fail_once(log, gate):
    if log.add("fallible") == 1:
        raise ConnectionError("not yet")
    log.wait_for(gate)
    return "fallible"


@task(cache_policy=CachePolicy())
def cached():
    return 1


def invoke_cached():
    @entrypoint(checkpointer=RedisSaver(), cache=RedisCache())
    def flow(_):
        return cached().result()

    return flow.invoke(0, new_thread())


@task
def hold_the_gil(log, seconds):
    begin(log, "gil")
    ctypes.PyDLL(None).sleep(seconds)
    return "gil"


@task(retry_policy=RetryPolicy(initial_interval=3, jitter=False, max_attempts=2))
def retry_after_three_seconds(log):
    if begin(log, "retried") == 1:
        raise ConnectionError("not yet")
    return "retried"


@task(retry_policy=RetryPolicy(initial_interval=0, jitter=False))
def retry_at_once(log):
    return retry_after_three_seconds.func(log)


@task
def kill_own_process(log, beside=None):
    """Waits, on its first two starts, until the step `beside` has started as often."""
    starts = begin(log, "poison")
    if beside and starts < 3:
        log.wait_for(beside, starts)
    os.kill(os.getpid(), signal.SIGKILL)


@task
def convert(log, number, kills):
    log.add(f"convert {number}")
    time.sleep(0.05 if kills else 0.2)
    if kills:
        os.kill(os.getpid(), signal.SIGKILL)
    return number


@task(local=True)
def kill_own_process_locally(log):
    wait_for(lambda: running_here() == 1, what="its caller to be waiting")
    kill_own_process.func(log)


@task
def call_a_killer(log, local):
    return (kill_own_process_locally if local else kill_own_process)(log).result()


@entrypoint(checkpointer=RedisSaver())
def survives_a_killer(args):
    try:
        return call_a_killer(*args).result()
    except WorkerLostError:
        return "WorkerLostError"


@task
def ends_at_its_fourth_start(log, holds_the_gil):
    if log.add("long") < 4:
        (ctypes.PyDLL(None).sleep if holds_the_gil else time.sleep)(600)
        ctypes.PyDLL(None).sleep(600)  # a signal ends the first
    return "ended"


@task(queue="rare")
def rare(log, name):
    return step.func(log, name, "go")


@entrypoint(checkpointer=RedisSaver())
def keeps_busy(log):
    while not log.count("enough"):
        for each in [brief_step(log, "busy") for _ in range(8)]:
            each.result()


@task
async def async_step(log, name):
    return step.func(log, name)


@task
async def block_the_loop(log, seconds):
    begin(log, "gil")
    time.sleep(seconds)
    return "gil"


@entrypoint(checkpointer=RedisSaver(), retry_policy=RetryPolicy(initial_interval=3600, max_interval=3600))
def retried_in_an_hour(log):
    log.add("tried")
    raise ConnectionError


@task
def naps(log, seconds):
    step(log, "before").result()
    sleep(seconds).result()
    return step(log, "after").result()


@task
async def async_naps(log, seconds):
    await step(log, "before")
    await sleep(seconds)
    return await step(log, "after")


@task
def waits_for_a_nap(log, seconds):
    return async_naps(log, seconds).result()


local_naps = task(naps.func, name="local", local=True)


@task
def waits_for_a_local_nap(log, seconds):
    return local_naps(log, seconds).result()


@task(queue="slow")
def distant_nap(log, seconds):
    nap = sleep(seconds)
    log.add("before")
    return nap.result() or "after"


@task
def waits_for_a_distant_nap(log, seconds):
    return distant_nap(log, seconds).result()


@task
async def dawdle():
    await asyncio.sleep(1)


@task
async def kills_beside_a_wait(log, waits_for):
    async def kill():
        await asyncio.sleep(0.2)  # This is its work, during which the whole attempt must not pass for waiting.
        kill_own_process.func(log)

    await asyncio.gather(sleep(600) if waits_for == "a sleep" else dawdle(), kill())


@task
def size_of_context(runtime):
    return len(runtime.context)


@task
def read_context(runtime):
    return runtime.context


def invoke_with_a_secret(log, thread, ttl):
    @entrypoint(checkpointer=RedisSaver(ttl=ttl))
    def flow(_):
        step(log, "first", "go").result()
        return read_context().result()

    return flow.invoke(0, thread, context="sk-secret")


@task(limit=Limit("one", concurrency=1))
def limited(log):
    return log.add("limited")


@task
def last_word(log, writer):
    begin(log, "speaker", "go")
    writer("word")
    return "said"


@task
def chatter(count, size, writer):
    for number in range(count):
        writer((number, os.urandom(size)))


class Unusual(BaseException):
    pass


RAISED = {each.__name__: each for each in (SystemExit, KeyboardInterrupt, asyncio.CancelledError, Unusual, MemoryError)}


@task
def throw(name):
    raise RAISED[name]("the cause")


@task
async def async_throw(name):
    raise RAISED[name]("the cause")


@task
def nest(depth):
    return depth and nest(depth - 1).result() + 1


@task
async def async_nest(depth):
    return depth and await async_nest(depth - 1) + 1


@task
def wait_for_child(value):
    return echo(value).result()


@task(queue="slow")
def slow_echo(value):
    return value


@task
def wait_for_slow_queue(value):
    return slow_echo(value).result()


@task(local=True)
def locally(log):
    log.add("ran")


@task
def process_id():
    return os.getpid()


@entrypoint(checkpointer=RedisSaver())
def in_turn(steps):
    return [step(*each).result() for each in steps]


@entrypoint(checkpointer=RedisSaver())
def at_once(steps):
    return [future.result() for future in [step(*each) for each in steps]]


@entrypoint()
def outcomes(calls):
    """Makes the calls at once, and gives the result or the error of each."""
    futures = [function(*args) for function, *args in calls]
    return [future.exception() or future.result() for future in futures]


@entrypoint(checkpointer=RedisSaver())
def durable_outcomes(calls):
    """The same, for tasks that are given by name."""
    return outcomes.function.func([(globals()[name], *args) for name, *args in calls])
