"""Many calls through two workers and two coordinators: their memory must stay flat, and Redis must shrink back.

Run `python -m tests.soak`. It works in ten rounds, and deletes each round's threads before it measures.
"""

import argparse
import asyncio
import contextlib
import gc
import signal
import sys
import time
from pathlib import Path

import psutil

from funcgraph_dist import Command, Limit, RedisSaver, RetryPolicy, entrypoint, get_runtime, interrupt, sleep, task
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.blobs.recent import recent_in
from tests.chaos.checker import orphans
from tests.harness import Fleet, Python, new_thread, wait_for

ROUNDS, WARM_UP = 10, 3  # pools and bounded caches fill during the first rounds
CALLS_PER_RUN = 100
MB = 2**20
# Resident memory wanders by several MB as malloc serves many threads, so Python's count of blocks is the finer test.
MOST_GROWTH, MOST_NEW_BLOCKS, MOST_LEFT_IN_REDIS = 16 * MB, 5000, MB

saver = RedisSaver()


@task
def double(n):
    return 2 * n


@task(limit=Limit("soak", concurrency=20))
async def adouble(n):
    return 2 * n


@task
def parent(n):
    return double(n).result()


@task(retry_policy=RetryPolicy(initial_interval=0, jitter=False))
def flaky(text):
    runtime = get_runtime()
    runtime.stream_writer(text[:10])
    if runtime.execution_info.node_attempt == 1:
        raise ConnectionError("Not yet.")
    return text


@entrypoint(checkpointer=saver)
def mixed(n):
    """Makes CALLS_PER_RUN calls."""
    text = flaky(f"{n} " * 50_000)
    futures = [*map(double, range(60)), *map(adouble, range(29)), *map(parent, range(5))]
    sleep(0.001).result()
    return sum(future.result() for future in futures) + len(text.result().split()) + (n if n % 5 else interrupt(n))


def one_run(n):
    config = new_thread()
    if n % 3 == 0:
        value = mixed.invoke(n, config)
    elif n % 3 == 1:
        value = asyncio.run(mixed.ainvoke(n, config))
    else:
        run = mixed.start(n, config)
        assert len(list(run.stream("custom"))) == 2
        value = run.result()
    if n % 5 == 0:
        value = mixed.invoke(Command(resume=n), config)
    assert value == 60 * 59 + 29 * 28 + 5 * 4 + 50_000 + n, value
    return config["configurable"]["thread_id"]


def coordinate(runs):
    for round in range(ROUNDS):
        wait_for(Path(f"go-{round}").exists, timeout=3600)
        for thread_id in [one_run(n) for n in range(round * runs, (round + 1) * runs)]:
            saver.delete_thread(thread_id)
        Path(f"done-{round}").touch()
    time.sleep(3600)  # to be measured


def count_blocks(*_):
    """The cache of recent values is bounded, but takes longer than the soak to fill. So it is emptied first."""
    recent = recent_in(namespace.current().home)
    for cache in (recent.values, recent.parts) * 2:
        cache._age()
    gc.collect()
    Path("counting").write_text(str(sys.getallocatedblocks()))
    Path("counting").rename("blocks")


signal.signal(signal.SIGUSR2, count_blocks)  # in every process that imports this


def measure(process):
    (file := process.folder / "blocks").unlink(missing_ok=True)
    process.signal(signal.SIGUSR2)
    wait_for(file.exists)
    return psutil.Process(process.pid).memory_info().rss, int(file.read_text())


def redis_size(client):
    memory = client.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"]  # connections' buffers come and go


def finish_round(coordinator, round):
    while not (coordinator.folder / f"done-{round}").exists():
        assert coordinator.alive, coordinator.output()
        time.sleep(0.1)


def soak(calls):
    """Print the sizes after each round, and yield what is wrong with them."""
    runs = -(-calls // (2 * ROUNDS * CALLS_PER_RUN))
    # Redis makes a latency histogram of 24 kB for each command at its first use.
    with Fleet("--latency-tracking", "no", lease_seconds=10) as fleet:
        client = fleet.redis.client
        workers = fleet.start_workers(2, include=["tests.soak"])
        code = f"from tests.soak import coordinate; coordinate({runs})"
        coordinators = [fleet.enter_context(Python(code, env=fleet.env)) for _ in range(2)]
        names = ["worker 1", "worker 2", "coordinator 1", "coordinator 2"]
        start, began, sizes = redis_size(client), time.monotonic(), []
        print(f"{'calls':>9}", *(f"{name:>24}" for name in names), f"{'Redis':>9}")
        for round in range(ROUNDS):
            for coordinator in coordinators:
                (coordinator.folder / f"go-{round}").touch()
            for coordinator in coordinators:
                finish_round(coordinator, round)
            sizes.append([measure(each) for each in workers + coordinators])
            row = [f"{size / MB:6.1f} MB {blocks:7} blocks" for size, blocks in sizes[-1]]
            print(
                f"{2 * (round + 1) * runs * CALLS_PER_RUN:9,}", *row, f"{redis_size(client) / MB:6.1f} MB", flush=True
            )
        print(f"It took {time.monotonic() - began:.0f} s.")
        for name, warm, last in zip(names, sizes[WARM_UP - 1], sizes[-1], strict=True):
            size, blocks = last[0] - warm[0], last[1] - warm[1]
            if size > MOST_GROWTH or blocks > MOST_NEW_BLOCKS:
                yield f"{name} grew by {size / MB:.1f} MB and {blocks} blocks after round {WARM_UP}."
        pids = [each.pid for each in workers]
        for coordinator in coordinators:
            coordinator.signal(signal.SIGINT)  # so that it leaves, as at any exit
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not orphans(client, pids) and redis_size(client) - start <= MOST_LEFT_IN_REDIS)
        end = redis_size(client)
        print(f"Redis began at {start / MB:.2f} MB and ended at {end / MB:.2f} MB, with {client.dbsize()} keys.")
        if end - start > MOST_LEFT_IN_REDIS:
            yield "Redis did not shrink back."
        yield from (f"Left in Redis: {name}" for name in orphans(client, pids)[:10])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=500_000, help="default: %(default)s; warming up takes 30,000")
    if (calls := parser.parse_args().calls) < 1:
        parser.error("--calls must be 1 or more")
    if problems := list(soak(calls)):
        sys.exit("\n".join(problems))
    print("Every check passed.")
