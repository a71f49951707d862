"""Depth, width and slow readers: the work finishes on a bounded number of threads and connections."""

import asyncio
import threading
import tracemalloc

import psutil
import pytest

from funcgraph_dist import RedisSaver, configure, entrypoint, get_stream_writer
from funcgraph_dist.fleet import app
from tests.flows import faults
from tests.flows.faults import later, outcomes
from tests.harness import PATIENCE, new_thread, wait_for


@pytest.mark.fleet(lease_seconds=10)
def test_deep_and_wide_nesting_finishes_on_one_slot_with_bounded_threads(fleet):
    worker = psutil.Process(faults.start_worker(fleet, "-c", "1").pid)
    assert later(outcomes.invoke, [(faults.nest, 30), (faults.async_nest, 30)]).result(PATIENCE) == [30, 30]

    run = later(outcomes.invoke, [(faults.wait_for_child, n) for n in range(5000)])
    assert run.result(80) == list(range(5000))
    assert worker.num_threads() < 300  # idle threads stay for half a minute, so this is the peak

    # Parents whose children nobody serves yet pile up to the cap, and no further.
    run = later(outcomes.invoke, [(faults.wait_for_slow_queue, n) for n in range(400)])
    wait_for(lambda: worker.num_threads() > 256)
    faults.wait_until_queued(fleet, 400)
    assert worker.num_threads() < 300
    app.control.add_consumer("slow")
    assert run.result(PATIENCE) == list(range(400))


@pytest.mark.slow
def test_a_thousand_runs_and_an_unread_stream_share_a_few_connections(distributed, log):
    everyone = threading.Barrier(201)

    @entrypoint(checkpointer=RedisSaver())
    def threaded(n):
        everyone.wait(PATIENCE)
        return faults.echo(n).result()

    @entrypoint(checkpointer=RedisSaver())
    async def awaited(n):
        return await faults.async_echo(n)

    @entrypoint()
    def chatty(_):
        for n in range(2000):
            get_stream_writer()(b"%4d" % n * 1000)
            if n % 100 == 0:
                faults.echo(n).result()
        log.add("written")

    async def many():
        await asyncio.to_thread(everyone.wait, PATIENCE)
        return await asyncio.gather(*(awaited.ainvoke(n, new_thread()) for n in range(800)))

    stream = chatty.stream(0, stream_mode="custom")
    tracemalloc.start()
    try:
        assert next(stream) == b"   0" * 1000
        log.wait_for("written")
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 5_000_000  # at most a page of the 8 MB that it wrote

    runs = [later(threaded.invoke, n, new_thread()) for n in range(200)]
    assert asyncio.run(many()) == list(range(800))
    assert [run.result(PATIENCE) for run in runs] == list(range(200))
    ours = [
        each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == distributed.redis.port
    ]
    assert len(ours) <= 20  # connections are pooled and never closed, so this is the peak
    assert [int(chunk[:4]) for chunk in stream] == list(range(1, 2000))


def test_a_worker_that_checks_its_jobs_very_often_never_gives_up_one_that_it_is_running(embedded, log):
    configure(lease_seconds=0.1)  # it checks five times a lease
    names = [str(n) for n in range(400)]
    assert outcomes.invoke([(faults.brief_step, log, name) for name in names]) == names
    assert sorted(log.lines()) == sorted(names)
