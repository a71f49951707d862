"""Each private name of CPython that `cpython.py` relies on still means what it did."""

import asyncio
import concurrent.futures
import contextvars
import threading

import pytest

from funcgraph_dist import async_bridge, cpython

NAME = contextvars.ContextVar("name", default="")


def named(name):
    context = contextvars.Context()
    context.run(NAME.set, name)
    return context


async def turns():
    for _ in range(5):
        await asyncio.sleep(0)


def test_a_loop_shows_what_it_is_about_to_run():
    async def main():
        loop = asyncio.get_running_loop()
        assert cpython.is_running_here(loop)
        ready = cpython.ready_queue(loop)
        loop.call_later(60, int, context=named("timer"))
        loop.call_later(60, int, context=named("cancelled")).cancel()
        handle = loop.call_soon(int, context=named("ready"))
        assert ready[-1] is handle
        assert {each.get(NAME) for each in cpython.scheduled_contexts(loop)} == {"timer", "ready"}

    asyncio.run(main())
    assert cpython.running_loop() is None


def test_a_task_shows_its_wait_its_context_and_whether_its_error_was_read():
    async def main():
        future, context = asyncio.Future(), named("task")

        async def wait():
            await future

        task = asyncio.create_task(wait(), context=context)
        assert cpython.awaited_by(task) is None
        await turns()
        assert cpython.awaited_by(task) is future
        assert cpython.context_of(task) is context
        future.set_exception(ValueError())
        await turns()
        assert cpython.has_unread_error(task)
        task.exception()
        assert not cpython.has_unread_error(task)

    asyncio.run(main())


async def in_group(future):
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.wait([future]))


@pytest.mark.parametrize(
    "through",
    [
        lambda future: future,
        asyncio.gather,
        asyncio.shield,
        lambda future: asyncio.wait([future]),
        lambda future: asyncio.wait_for(future, 60),
        in_group,
    ],
)
def test_a_future_leads_to_the_task_that_awaits_it(through):
    async def main():
        future = asyncio.Future()

        async def wait():
            await through(future)

        task = asyncio.create_task(wait())
        await turns()
        found = list(cpython.awaiters(future))
        future.set_result(None)
        await task
        assert task in found

    asyncio.run(main())


def test_locks_and_frames():
    lock = threading.RLock()
    assert not cpython.is_held_here(lock)
    with lock:
        assert cpython.is_held_here(lock)
    assert (lambda: cpython.frame_above(1))().f_code.co_name == "test_locks_and_frames"


def test_a_stock_future_locks_with_the_attribute_that_is_replaced():
    stock, promise = concurrent.futures.Future(), async_bridge.Promise()
    assert vars(promise).keys() == vars(stock).keys()
    assert not any(isinstance(each, threading.Condition) for each in vars(promise).values())
    promise.set_result(1)
    assert promise.result() == 1


class FinishesWhenWaitedFor(cpython.StandInFuture):
    def __init__(self):
        self.lock = threading.RLock()

    def lock_for_wait(self):
        return self.lock

    def make_waiters(self):
        return cpython.Waiters(self.adopt)

    def adopt(self, event):
        class Finishing(threading.Event):
            def wait(_, timeout=None):
                self.phase = cpython.FINISHED
                self.tell_waiters(failed=False)

        return Finishing()


def test_stock_waits_go_through_a_stand_in():
    future = FinishesWhenWaitedFor()
    assert concurrent.futures.wait([future], timeout=1).done == {future}
    assert concurrent.futures.wait([future], timeout=0).done == {future}
    future = FinishesWhenWaitedFor()
    assert list(concurrent.futures.as_completed([future], timeout=1)) == [future]


def test_asyncio_takes_a_stand_in_as_its_own():
    future = FinishesWhenWaitedFor()
    assert not asyncio.isfuture(future)
    future.become_asyncio_future()
    assert asyncio.isfuture(future)

    async def main():
        future.get_loop, future.cancelled, future.done = asyncio.get_running_loop, lambda: True, lambda: True
        future.add_done_callback = lambda callback: future.get_loop().call_soon(callback, future)
        future.cancel_message = "why"
        with pytest.raises(asyncio.CancelledError, match="why"):
            await asyncio.gather(future)
        (error,) = await asyncio.gather(future, return_exceptions=True)
        assert error.args == ("why",)

    asyncio.run(main())
