"""The main job: a body in this process, its tasks on workers."""

import asyncio
import os
import threading

import pytest

from funcgraph_dist import Command, RedisSaver, UnknownTaskError, entrypoint, interrupt, task
from tests.flows.basic import Declined, aecho, decline, echo, held, logged, pid
from tests.forms import both_forms
from tests.harness import run_python, wait_for


@entrypoint(checkpointer=RedisSaver())
def publish(log, *, previous):
    drafts = [future.result() for future in [logged(log, name) for name in "ab"]]
    approved = interrupt({"publish": drafts})
    return entrypoint.final(value=drafts if approved else [], save=(previous or 0) + len(drafts))


def approve(thread):
    return publish.invoke(Command(resume=True), thread)


@task
def known_only_here():
    pass


@both_forms
def test_sync_and_async_bodies_call_sync_and_async_tasks(mode, via):
    @entrypoint()
    def flow(number):
        return echo(number).result() + aecho(value=1).result(), pid().result()

    @entrypoint()
    async def aflow(number):
        return sum(await asyncio.gather(echo(number), aecho(value=1))), await pid()

    for each in (flow, aflow):
        total, where = via(each).invoke(2)
        assert (total, where == os.getpid()) == (3, mode == "embedded")


@pytest.mark.slow
def test_another_process_resumes_a_paused_run(distributed, log, thread):
    (question,) = publish.invoke(log, thread)["__interrupt__"]
    assert question.value == {"publish": ["a", "b"]}
    assert run_python(approve, thread) == ["a", "b"]
    assert sorted(log.lines()) == ["a", "b"]


@pytest.mark.slow
def test_a_task_that_no_worker_knows_fails_its_call(distributed):
    with pytest.raises(UnknownTaskError, match=r"known_only_here.*--include"):
        entrypoint()(lambda _: known_only_here().result()).invoke(0)


@pytest.mark.fleet(lease_seconds=10)
def test_an_unserved_queue_is_reported_once_and_the_call_waits_for_a_worker(fleet, spawn):
    caller = spawn("""
        from funcgraph_dist import entrypoint
        from tests.flows.basic import echo

        print(entrypoint()(lambda _: [each.result() for each in (echo(1), echo(2))]).invoke(0))
    """)
    caller.wait_until(lambda: "celery -A workers worker" in caller.output(), "it warned")
    assert "'celery'" in caller.output()
    fleet.start_worker(include=["tests.flows.basic"])
    assert caller.result() == "[1, 2]\n"
    assert caller.output().count("celery -A workers worker") == 1


def scale(number):
    return decline(number).result() if number < 0 else echo(number * 2).result()


@both_forms
def test_a_batch_keeps_the_order_of_its_inputs(distributed, via):
    flow = via(entrypoint()(scale))
    assert flow.batch([3, 2, 1]) == [6, 4, 2]
    assert flow.batch([]) == []
    assert sorted(flow.batch_as_completed([3, 2])) == [(0, 6), (1, 4)]
    failure, output = flow.batch([-1, 1], return_exceptions=True)
    assert (failure.code, output) == (-1, 2)
    with pytest.raises(ValueError, match="2 inputs and 1 configs"):
        flow.batch([1, 2], [{}])


@both_forms
def test_a_batch_raises_only_after_its_other_runs_have_ended(distributed, via, log):
    @entrypoint()
    def flow(fails):
        if fails:
            log.add("go")
            raise Declined(1)
        held(log, 0).result()
        log.add("ended")

    with pytest.raises(Declined):
        via(flow).batch([False, True])
    assert log.count("ended") == 1


@both_forms
def test_max_concurrency_bounds_a_batch(distributed, via):
    alone = threading.Lock()

    @entrypoint()
    def flow(number):
        assert alone.acquire(blocking=False)
        try:
            return echo(number).result()
        finally:
            alone.release()

    assert via(flow).batch([1, 2, 3], {"max_concurrency": 1}) == [1, 2, 3]


def test_cancelling_a_batch_cancels_its_runs(distributed):
    started, stopped = [], []

    @entrypoint()
    async def flow(number):
        started.append(number)
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(number)

    async def main():
        batch = asyncio.create_task(flow.abatch([1, 2]))
        await asyncio.to_thread(wait_for, lambda: len(started) == 2)
        batch.cancel()
        with pytest.raises(asyncio.CancelledError):
            await batch
        assert sorted(stopped) == [1, 2]

    asyncio.run(main())


def test_with_config_gives_defaults_to_a_copy(distributed):
    flow = entrypoint()(lambda _, config: ([config["configurable"].get(key) for key in "ab"], config["tags"]))
    bound = flow.with_config({"configurable": {"a": 1, "b": 1}}, tags=["bound"])
    assert bound.invoke(0, {"b": 2, "tags": ["call"]}) == ([1, 2], ["bound", "call"])
    assert flow.invoke(0) == ([None, None], [])
