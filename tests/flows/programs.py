"""An interpreter of generated programs, for the property test of replay.

A program is a tree of (kind, label, children). Every leaf gives a different value each time it really runs, and every
node logs the value that it saw. So a path taken twice shows as one value per label, and a repeated call as two runs.
"""

import asyncio
import concurrent.futures
import random

from funcgraph_dist import CachePolicy, RetryPolicy, entrypoint, get_stream_writer, interrupt, sleep, task

LEAVES = ["work", "work", "twin", "caught", "ask", "ask", "crash", "race", "timeout", "sleep"]
FORKS = ["sequence", "sequence", "parallel", "parallel", "group", "task", "async task", "nested"]
FORKS += ["retried", "cached", "streamed", "batch", "watched"]


class Crash(Exception):
    pass


def generate(rng, label="p", depth=3):
    if depth == 0 or (depth < 3 and rng.random() < 0.3):
        return rng.choice(LEAVES), label, []
    return rng.choice(FORKS), label, [generate(rng, f"{label}{n}", depth - 1) for n in range(rng.randint(2, 3))]


@task
async def work(log, label, *_):
    await asyncio.sleep(random.random() * 0.01)
    log.add(f"ran {label}")
    return random.random()


@task
async def twin():
    return random.random()


@task
def broken(log, label):
    log.add(f"failed {label}")
    raise ValueError(random.random())


@task
def crash(log, label):
    if log.add(f"crashed {label}") == 1:
        raise Crash(label)


@task
def witness(log, label, value):
    """Being a call, it makes its caller act on the value."""
    log.add(f"saw {label} {value}")
    get_stream_writer()(label)


def each_once(chunks):
    assert len(set(chunks)) == len(chunks), chunks
    return chunks


def wrapped(children):
    return [("sequence", f"{child[1]}t", [child]) for child in children]


def run(log, node):
    kind, label, children = node
    value = _run(log, kind, label, children)
    witness(log, label, value).result()
    return value


def _run(log, kind, label, children):
    match kind:
        case "caught":
            return str(broken(log, label).exception())
        case "ask":
            return interrupt(label)
        case "race":
            futures = [work(log, f"{label}{side}") for side in "ab"]
            done, _ = concurrent.futures.wait(futures, return_when="FIRST_COMPLETED")
            return [future.result() if future in done else None for future in futures]
        case "timeout":
            try:
                return work(log, label).result(timeout=0.006)
            except TimeoutError:
                return "late"
        case "sequence":
            return [run(log, child) for child in children]
        case "parallel" | "group":
            return [future.result() for future in [sync_task(log, child) for child in wrapped(children)]]
        case "watched":
            futures = [async_task(log, child) for child in wrapped(children)]
            for future in futures:
                future.add_done_callback(lambda _: None)
            return [future.result() for future in concurrent.futures.as_completed(futures)]
        case "batch":
            return sync_flow.batch([[log, child] for child in children])
        case "streamed":
            return each_once(list(sync_flow.stream([log, ("sequence", f"{label}n", children)], stream_mode="custom")))
        case "nested":
            return sync_flow.invoke([log, ("sequence", f"{label}n", children)])
    return _call(log, kind, label, children).result()


async def arun(log, node):
    kind, label, children = node
    value = await _arun(log, kind, label, children)
    await witness(log, label, value)
    return value


async def _arun(log, kind, label, children):
    match kind:
        case "caught":
            return str(*await asyncio.gather(broken(log, label), return_exceptions=True))
        case "ask":
            return interrupt(label)
        case "race":
            futures = [work(log, f"{label}{side}") for side in "ab"]
            done, _ = await asyncio.wait(futures, return_when="FIRST_COMPLETED")
            return [future.result() if future in done else None for future in futures]
        case "timeout":
            try:
                return await asyncio.wait_for(work(log, label), 0.006)
            except TimeoutError:
                return "late"
        case "sequence":
            return [await arun(log, child) for child in children]
        case "parallel":
            return await asyncio.gather(*(arun(log, child) for child in children))
        case "group":
            async with asyncio.TaskGroup() as group:
                branches = [group.create_task(arun(log, child)) for child in children]
            return [branch.result() for branch in branches]
        case "nested":
            return await async_flow.ainvoke([log, ("sequence", f"{label}n", children)])
        case "watched":
            futures = [sync_task(log, child) for child in wrapped(children)]
            return [await future for future in asyncio.as_completed(futures)]
        case "batch":
            return await async_flow.abatch([[log, child] for child in children])
        case "streamed":
            stream = async_flow.astream([log, ("sequence", f"{label}n", children)], stream_mode="custom")
            return each_once([chunk async for chunk in stream])
    return await _call(log, kind, label, children)


def _call(log, kind, label, children):
    match kind:
        case "work":
            return work(log, label)
        case "twin":
            return twin()
        case "crash":
            return crash(log, label)
        case "sleep":
            return sleep(0.002)
    parent = {"task": sync_task, "async task": async_task, "retried": retried_task, "cached": cached_task}[kind]
    return parent(log, ("sequence", f"{label}s", children))


@task
def sync_task(log, node):
    return run(log, node)


@task
async def async_task(log, node):
    return await arun(log, node)


@task(retry_policy=RetryPolicy(initial_interval=0, jitter=False, retry_on=ConnectionError))
async def retried_task(log, node):
    value = await arun(log, node)
    if log.add(f"dropped {node[1]}") == 1:
        raise ConnectionError
    return value


@task(cache_policy=CachePolicy())
def cached_task(log, node):
    return run(log, node)


@entrypoint()
def sync_flow(given):
    return run(*given)


@entrypoint()
async def async_flow(given):
    return await arun(*given)
