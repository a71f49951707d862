"""Tasks under limits that have keys and costs, and tasks that are called with options of their own."""

import asyncio

from funcgraph_dist import Limit, RedisSaver, RetryPolicy, entrypoint, get_runtime, task
from tests.harness import wait_for


@task
def note(log, line, cost=1, tenant=None):
    log.add(line)
    return line


@task
def hold(log, line, cost=1, tenant=None):
    log.add(line)
    wait_for(lambda: log.count(f"free {line}") or get_runtime().cancelled())


@task
async def busy(log, line, cost=1, tenant=None):
    log.add(f"+{line}")
    await asyncio.sleep(0.02)
    log.add(f"-{line}")


@task(retry_policy=RetryPolicy(initial_interval=0, jitter=False, max_attempts=2))
def fail(log):
    raise ConnectionError(log.add("tried"))


@task(timeout=0.05)
async def doze(seconds):
    await asyncio.sleep(seconds)
    return "woke"


def limit_of(name, *, keyed=False, costly=False, **numbers):
    key = (lambda log, line, cost, tenant: tenant) if keyed else None
    return Limit(name, key=key, cost=(lambda log, line, cost, tenant: cost) if costly else None, **numbers)


@entrypoint(checkpointer=RedisSaver())
def fan(calls):
    """Each call is a task's name, its limits and its arguments. It streams a chunk once Redis has them all."""
    futures = [
        globals()[name].with_options(limit=[limit_of(**each) for each in limits])(*arguments)
        for name, limits, *arguments in calls
    ]
    get_runtime().stream_writer("queued")
    return [future.result() for future in futures]
