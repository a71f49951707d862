"""Branches that begin with the same call never swap its results."""

import asyncio
import contextlib
import contextvars
import threading

import pytest

from funcgraph_dist import Command, RedisSaver, ReplayError, entrypoint, interrupt
from tests.flows.replay import echo, stamp

pytestmark = pytest.mark.usefixtures("distributed")
YES = Command(resume="yes")
durable = entrypoint(checkpointer=RedisSaver())


def in_threads(work):
    """A flow whose two threads take turns, in the other order on replay."""
    orders = ["ba", "ba", "ab"]

    @durable
    def flow(_):
        results = {}

        def one(name):
            with contextlib.suppress(ReplayError):  # it stops the caller all the same
                results[name] = work(name)

        threads = {name: threading.Thread(target=contextvars.copy_context().run, args=(one, name)) for name in "ab"}
        for name in orders.pop():
            threads[name].start()
            threads[name].join()
        return interrupt("go?") and results

    return flow


def test_threads_that_cannot_be_told_apart_are_refused(log, thread):
    flow = in_threads(lambda name: stamp(log, "account").result())
    flow.invoke(0, thread)
    with pytest.raises(ReplayError, match="an argument of its own"):
        flow.invoke(YES, thread)
    reuse = {"configurable": {**thread["configurable"], "on_replay_mismatch": "reuse"}}
    assert flow.invoke(YES, reuse) == {"b": "account#1", "a": "account#2"}


def test_an_equal_outcome_tells_nothing_about_who_is_who(log, thread):
    flow = in_threads(lambda name: (echo(0).result(), stamp(log, "account").result()))
    flow.invoke(0, thread)
    with pytest.raises(ReplayError, match="an argument of its own"):
        flow.invoke(YES, thread)


def test_a_call_of_its_own_tells_who_a_thread_is(log, thread):
    flow = in_threads(lambda name: (echo(0).result(), echo(name).result(), stamp(log, "account").result())[2])
    flow.invoke(0, thread)
    assert flow.invoke(YES, thread) == {"a": "account#1", "b": "account#2"}


def test_asyncio_tasks_that_their_own_timers_wake_are_refused(log, thread):
    orders = ["ba", "ab"]

    async def one(timer):
        await timer
        return await stamp(log, "account")

    @durable
    async def flow(_):
        loop = asyncio.get_running_loop()
        now, timers = loop.time(), {name: loop.create_future() for name in "ab"}
        for place, name in enumerate(orders.pop(), 1):
            # The deadlines count from one moment, so the loop keeps their order however late it is.
            loop.call_at(now + 0.01 * place, timers[name].set_result, None)
        return await asyncio.gather(*map(one, timers.values())), interrupt("go?")

    flow.invoke(0, thread)
    with pytest.raises(ReplayError, match="an argument of its own"):
        flow.invoke(YES, thread)


def replays_alike(body, thread):
    seen = []

    @durable
    async def flow(_):
        seen.append(await body())
        interrupt("go?")

    flow.invoke(0, thread)
    flow.invoke(YES, thread)
    assert seen[0] == seen[1]


def test_asyncio_tasks_that_start_together_after_a_timer_are_in_order(log, thread):
    async def one():
        return await stamp(log, "sample")

    async def body():
        await asyncio.sleep(0.01)
        return await asyncio.gather(one(), one(), one())

    replays_alike(body, thread)


def test_threads_with_a_call_between_their_starts_are_told_apart(log, thread):
    async def body():
        return [(await echo(0), await asyncio.to_thread(lambda: stamp(log, "poll").result())) for _ in range(3)]

    replays_alike(body, thread)


def test_items_of_a_batch_are_told_apart(log, thread):
    seen, sample = [], entrypoint()(lambda log: stamp(log, "sample").result())

    @durable
    def flow(_):
        seen.append([sample.batch([log] * 8) for _ in range(2)])
        interrupt("go?")

    flow.invoke(0, thread)
    flow.invoke(YES, thread)
    assert (seen[0], log.count("sample")) == (seen[1], 16)


def test_done_callbacks_are_told_apart_though_they_run_in_another_order(log, thread):
    orders = ["ba", "ab"]

    @durable
    def flow(_):
        made, futures = {}, {name: echo(name) for name in "ab"}
        for name in orders.pop():
            futures[name].result()
            futures[name].add_done_callback(lambda done: made.update({done.result(): stamp(log, "next").result()}))
        return interrupt("go?") and made

    flow.invoke(0, thread)
    assert flow.invoke(YES, thread) == {"a": "next#1", "b": "next#2"}
