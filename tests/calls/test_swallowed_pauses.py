"""Whoever has been handed a pause makes no call until the resume, whatever it does with it."""

import asyncio
import concurrent.futures as cf
import contextlib
import contextvars
import threading

import pytest

from funcgraph_dist import Command, RedisSaver, entrypoint, interrupt
from tests.flows.replay import ask, echo, stamp, swallows

pytestmark = pytest.mark.usefixtures("distributed")
YES = Command(resume="yes")
durable = entrypoint(checkpointer=RedisSaver())


def in_thread(function, *args):
    with cf.ThreadPoolExecutor() as pool:
        return pool.submit(contextvars.copy_context().run, function, *args).result()


def polls(log):
    future = ask(log, "go?")
    while not future.done():
        threading.Event().wait(0.01)


def is_called_back(log):
    called = threading.Event()
    ask(log, "go?").add_done_callback(lambda _: called.set())
    called.wait()


async def question():
    return interrupt("go?")


async def awaits_late(log):
    asker = asyncio.create_task(question())
    await asyncio.sleep(0)
    await asyncio.gather(asker, return_exceptions=True)


async def is_called_back_on_the_loop(log):
    called = asyncio.Event()
    ask(log, "go?").add_done_callback(lambda _: called.set())
    await called.wait()


SYNC = {
    "interrupt": lambda log: interrupt("go?"),
    "result": lambda log: ask(log, "go?").result(),
    "wait": lambda log: cf.wait([ask(log, "go?")]),
    "as_completed": lambda log: next(cf.as_completed([ask(log, "go?")])),
    "done": polls,
    "callback": is_called_back,
    "thread": lambda log: in_thread(interrupt, "go?"),
    "nested": lambda log: entrypoint()(interrupt).invoke("go?"),
    "batch": lambda log: entrypoint()(interrupt).batch(["go?"]),
    "own loop": lambda log: asyncio.run(question()),
}
ASYNC = {
    "interrupt": lambda log: question(),
    "await": lambda log: ask(log, "go?"),
    "gather": lambda log: asyncio.gather(ask(log, "go?"), return_exceptions=True),
    "wait": lambda log: asyncio.wait([ask(log, "go?")]),
    "wait for a task": lambda log: asyncio.wait([asyncio.create_task(question())]),
    "as_completed": lambda log: next(iter(asyncio.as_completed([ask(log, "go?")]))),
    "late": awaits_late,
    "callback": is_called_back_on_the_loop,
    "to_thread": lambda log: asyncio.to_thread(interrupt, "go?"),
}


def acts_only_after_the_answer(flow, log, thread):
    assert [each.value for each in flow.invoke(0, thread)["__interrupt__"]] == ["go?"]
    assert log.count("act") == 0
    assert flow.invoke(YES, thread) == "act#1"


@pytest.mark.parametrize(
    ("route", "spawns"), [*((route, False) for route in SYNC), ("interrupt", True), ("wait", True), ("batch", True)]
)
def test_sync_caller(route, spawns, log, thread):
    def act():
        return stamp(log, "act").result()

    @durable
    def flow(_):
        with contextlib.suppress(BaseException):
            SYNC[route](log)
        return in_thread(act) if spawns else act()

    acts_only_after_the_answer(flow, log, thread)


@pytest.mark.parametrize("acts_in", ["itself", "a task", "a thread"])
@pytest.mark.parametrize("route", ASYNC)
def test_async_caller(route, acts_in, log, thread):
    async def act():
        return await stamp(log, "act")

    @durable
    async def flow(_):
        with contextlib.suppress(BaseException):
            await ASYNC[route](log)
        if acts_in == "a thread":
            return await asyncio.to_thread(lambda: stamp(log, "act").result())
        return await (act() if acts_in == "itself" else asyncio.create_task(act()))

    acts_only_after_the_answer(flow, log, thread)


def test_error_that_follows_a_swallowed_pause_is_no_failure(log, thread):
    @durable
    def flow(_):
        try:
            return swallows(log).result()
        except ValueError:
            return stamp(log, "act").result()

    assert len(flow.invoke(0, thread)["__interrupt__"]) == 1
    assert (flow.invoke(YES, thread), log.count("act")) == ("yes", 0)


def test_sibling_threads_still_ask_together(thread):
    flow = durable(lambda items: entrypoint()(interrupt).batch(items, {"max_concurrency": 1}))
    assert sorted(each.value for each in flow.invoke([1, 2, 3], thread)["__interrupt__"]) == [1, 2, 3]


def test_caller_goes_on_until_it_hears_of_the_pause(log, thread):
    @durable
    async def flow(_):
        asker = asyncio.create_task(question())
        await echo(0)
        return await stamp(log, "meanwhile"), await asker

    flow.invoke(0, thread)
    assert log.count("meanwhile") == 1
    assert flow.invoke(YES, thread) == ("meanwhile#1", "yes")


def test_async_caller_may_make_its_first_call_from_a_thread():
    @entrypoint()
    async def flow(_):
        first = await asyncio.to_thread(lambda: echo(1).result())
        return [first, *await asyncio.gather(echo(2), echo(3))]

    assert flow.invoke(0) == [1, 2, 3]
