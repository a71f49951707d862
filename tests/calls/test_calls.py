"""Calling tasks and entrypoints: from where, how many at once, and what the end of a run does to them."""

import asyncio
import contextvars
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from funcgraph_dist import Command, InMemorySaver, RedisSaver, ThreadBusyError, entrypoint, interrupt, task
from tests.flows.replay import adescend, aecho, aheld, busy, call_review, descend, echo, fail, held, review, stamp
from tests.harness import wait_for


def test_sync_and_async_tasks_call_each_other(mode):
    @entrypoint()
    def flow(depth):
        return [descend(depth).result(), adescend(depth).result()]

    @entrypoint()
    async def aflow(depth):
        return await asyncio.gather(descend(depth), adescend(depth))

    assert flow.invoke(3) == asyncio.run(aflow.ainvoke(3)) == [3, 3]


def test_arguments_are_copied_at_the_call(distributed):
    @entrypoint()
    def flow(items):
        future = echo(items)
        items.append("later")
        return future.result()

    assert flow.invoke(["first"]) == ["first"]


@pytest.mark.parametrize("through_task", [False, True])
def test_nested_entrypoint_inherits_the_checkpointer(through_task, distributed, log, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(log):
        return call_review(log).result() if through_task else review.invoke(log)

    assert [each.value for each in flow.invoke(log, thread)["__interrupt__"]] == ["good?"]
    assert flow.invoke(Command(resume="yes"), thread) == ["draft#1", "yes"]


def test_finished_nested_entrypoint_does_not_run_again(distributed, log, thread):
    @entrypoint()
    def inner(label):
        return log.add(label)

    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        return [inner.invoke("a"), inner.invoke("a"), interrupt("go?")]

    flow.invoke(0, thread)
    assert flow.invoke(Command(resume="yes"), thread) == [1, 2, "yes"]


def test_nested_entrypoint_keeps_previous_only_with_checkpointer_true(distributed, thread):
    def count(_, previous):
        return (previous or 0) + 1

    keeps, forgets = entrypoint(checkpointer=True)(count), entrypoint()(count)

    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        return [keeps.invoke(0), forgets.invoke(0)]

    assert [flow.invoke(0, thread) for _ in range(2)] == [[1, 1], [2, 1]]


def test_local_task_runs_in_its_caller_and_is_replayed(mode, log, thread):
    @task(local=True, name="where")
    def locate():
        return os.getpid(), log.add("ran")

    @entrypoint(checkpointer=InMemorySaver())
    def flow(_):
        return locate().result(), interrupt("go?")

    assert [name for chunk in flow.stream(0, thread) for name in chunk] == ["where", "__interrupt__"]
    assert flow.invoke(Command(resume="yes"), thread) == ((os.getpid(), 1), "yes")


def test_run_waits_for_calls_that_nobody_awaited(distributed, log):
    @entrypoint()
    def flow(log):
        fail(ValueError())
        busy(log)

    @entrypoint()
    async def aflow(log):
        busy(log)

    flow.invoke(log)
    assert log.count("-") == 1
    asyncio.run(aflow.ainvoke(log))
    assert log.count("-") == 2


def test_max_concurrency_caps_running_calls_without_starving_children(distributed, log):
    @entrypoint()
    def flow(log):
        for _ in range(6):
            busy(log)
        return descend(2).result()

    assert flow.invoke(log, {"max_concurrency": 2}) == 2
    assert max(itertools.accumulate(1 if line == "+" else -1 for line in log.lines())) <= 2
    assert flow.invoke(log, {"max_concurrency": 1}) == 2


def test_batch_keeps_order_and_can_return_exceptions(distributed):
    @entrypoint()
    def flow(n):
        return 6 // echo(n).result()

    assert flow.batch([1, 2, 3]) == asyncio.run(flow.abatch([1, 2, 3])) == [6, 3, 2]
    failed, done = flow.batch([0, 6], return_exceptions=True)
    assert (type(failed), done) == (ZeroDivisionError, 1)


def test_own_thread_needs_a_copy_of_the_context(distributed):
    @entrypoint()
    def flow(_):
        with ThreadPoolExecutor(1) as pool:
            with pytest.raises(RuntimeError, match="copy_context"):
                pool.submit(echo, 1).result()
            return pool.submit(contextvars.copy_context().run, lambda: echo(2).result()).result()

    assert flow.invoke(0) == 2


def test_cancelling_ainvoke_stops_async_tasks_and_leaves_the_thread_resumable(mode, log, thread):
    @entrypoint(checkpointer=InMemorySaver())
    async def flow(log):
        return [await stamp(log, "paid"), await aheld(log, "slow")]

    async def main():
        running = asyncio.create_task(flow.ainvoke(log, thread))
        await asyncio.to_thread(log.wait_for, "slow")
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await asyncio.to_thread(log.wait_for, "cancelled slow")
        log.add("free slow")
        return await flow.ainvoke(None, thread)

    assert asyncio.run(main()) == ["paid#1", "slow#2"]


def test_waiting_runs_hold_no_threads(distributed, log):
    @entrypoint()
    async def flow(n):
        await aheld(log, "gate")
        return await aecho(n)

    async def main():
        before = threading.active_count()
        runs = asyncio.gather(*map(flow.ainvoke, range(40)))
        await asyncio.to_thread(log.wait_for, "gate", 40)
        extra = threading.active_count() - before
        log.add("free gate")
        return extra, await runs

    extra, results = asyncio.run(main())
    assert extra < 15
    assert results == list(range(40))


def test_second_caller_on_a_busy_thread_is_refused(mode, log, thread):
    @entrypoint(checkpointer=InMemorySaver())
    def flow(label):
        return held(log, label).result()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(flow.invoke, "first", thread)
        log.wait_for("first")
        for second in ["second", None, Command(resume="yes")]:
            with pytest.raises(ThreadBusyError, match=thread["configurable"]["thread_id"]):
                flow.invoke(second, thread)
        log.add("free first")
        assert first.result() == "first#1"
    assert log.count("second") == 0


def test_simultaneous_approvals_act_once(distributed, log, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(log):
        return interrupt("publish?"), held(log, "publish").result()

    flow.invoke(log, thread)
    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(flow.invoke, Command(resume=name), thread) for name in "abcd"]
        wait_for(lambda: sum(each.done() for each in tries) == 3)
        log.add("free publish")
    ((name, winner),) = [pair for pair in zip("abcd", tries, strict=True) if not pair[1].exception()]
    assert winner.result() == (name, "publish#1")
    assert sum(isinstance(each.exception(), ThreadBusyError) for each in tries) == 3
