"""The future of a call works with asyncio and concurrent.futures. Most bodies here run live and then as a replay."""

import asyncio
import concurrent.futures as cf
import threading
import time

import pytest

from funcgraph_dist import Command, RedisSaver, entrypoint, interrupt
from tests.flows.replay import aecho, aheld, echo, fail, held, stamp
from tests.harness import PATIENCE, new_thread

pytestmark = pytest.mark.usefixtures("distributed")


@pytest.fixture
def twice(caplog):
    """Runs a body up to a pause and again after it, checks that both gave the same, and returns that."""

    def run(body):
        seen, thread = [], new_thread()

        def sync_flow(_):
            seen.append(body())
            interrupt("go?")

        async def async_flow(_):
            seen.append(await body())
            interrupt("go?")

        flow = entrypoint(checkpointer=RedisSaver())(async_flow if asyncio.iscoroutinefunction(body) else sync_flow)
        flow.invoke(0, thread)
        flow.invoke(Command(resume="yes"), thread)
        live, replayed = seen
        assert replayed == live
        assert "no longer gives up" not in caplog.text
        return live

    return run


def test_gather_returns_results_and_exceptions_in_call_order(twice):
    async def body():
        return repr(await asyncio.gather(echo(1), fail(KeyError("k")), aecho(3), return_exceptions=True))

    assert twice(body) == "[1, KeyError('k'), 3]"


def test_asyncio_as_completed_keeps_the_finishing_order(twice, log):
    async def body():
        results = []
        for each in asyncio.as_completed([held(log, "slow"), echo("fast")]):
            results.append(await each)
            log.add("free slow")
        return results

    assert twice(body) == ["fast", "slow#1"]


def test_as_completed_keeps_the_finishing_order(twice, log):
    def body():
        results = []
        for each in cf.as_completed([held(log, "slow"), echo("fast")]):
            results.append(each.result())
            log.add("free slow")
        return results

    assert twice(body) == ["fast", "slow#1"]


def test_asyncio_wait_has_the_same_winner_and_the_loser_stays_cancelled(twice, log):
    async def body():
        slow = aheld(log, "slow")
        await asyncio.to_thread(log.wait_for, "slow")
        done, pending = await asyncio.wait([slow, echo("fast")], return_when=asyncio.FIRST_COMPLETED)
        return [each.result() for each in done], [each.cancel() for each in pending], slow.cancelled()

    assert twice(body) == (["fast"], [True], True)
    assert log.lines() == ["slow", "cancelled slow"]


@pytest.mark.parametrize("options", [{"return_when": cf.FIRST_COMPLETED}, {"return_when": cf.FIRST_EXCEPTION}])
def test_wait_leaves_the_same_calls_pending(options, twice, log):
    def body():
        futures = [held(log, "slow"), fail(ValueError())]
        done, _ = cf.wait(futures, **options)
        log.add("free slow")
        return [each in done for each in futures]

    assert twice(body) == [False, True]


async def with_wait_for(future):
    await asyncio.wait_for(future, 0.02)


async def with_timeout(future):
    async with asyncio.timeout(0.02):
        await future


async def with_wait(future):
    if (await asyncio.wait([future], timeout=0.02))[1]:
        raise TimeoutError


async def with_as_completed(future):
    for each in asyncio.as_completed([future], timeout=0.02):
        await each


async def with_shield(future):
    await asyncio.wait_for(asyncio.shield(future), 0.02)


async def with_coroutine(future):
    async def inner():
        await future

    await asyncio.wait_for(inner(), 0.02)


async def with_polling(future):
    await asyncio.sleep(0.02)
    if not future.done():
        raise TimeoutError


@pytest.mark.parametrize(
    "wait", [with_wait_for, with_timeout, with_wait, with_as_completed, with_shield, with_coroutine, with_polling]
)
def test_async_timeout_happens_again_though_the_call_has_since_finished(wait, twice, log):
    async def body():
        future = held(log, "slow")
        await asyncio.to_thread(log.wait_for, "slow")
        try:
            await wait(future)
        except TimeoutError:
            log.add("free slow")
            return await stamp(log, "fallback")

    assert twice(body) == "fallback#1"
    assert log.count("slow") == 1


@pytest.mark.parametrize(
    "wait",
    [
        lambda future: future.result(timeout=0.02),
        lambda future: future.exception(timeout=0),
        lambda future: list(cf.as_completed([future], timeout=0.02)),
        lambda future: cf.wait([future], timeout=0.02).done.pop(),
    ],
)
def test_sync_timeout_happens_again_though_the_call_has_since_finished(wait, twice, log):
    def body():
        future = held(log, "slow")
        with pytest.raises((TimeoutError, KeyError)):
            wait(future)
        log.add("free slow")
        return future.result(timeout=30)

    assert twice(body) == "slow#1"


def test_polling_takes_as_many_turns_on_replay(twice, log):
    def body():
        future, turns = held(log, "slow"), 0
        while not future.done():
            if (turns := turns + 1) == 3:
                log.add("free slow")
            time.sleep(0.002)
        return turns

    assert twice(body) >= 3


def test_shield_keeps_the_call_running(twice, log):
    async def body():
        future = aheld(log, "slow")
        with pytest.raises(TimeoutError):
            await with_shield(future)
        log.add("free slow")
        return await future

    assert twice(body) == "slow#1"


def test_failure_in_a_task_group_cancels_its_other_calls(twice, log):
    async def wait(future):
        await future

    async def body():
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(wait(aheld(log, "slow")))
                await asyncio.to_thread(log.wait_for, "slow")
                group.create_task(wait(fail(KeyError("k"))))
        except ExceptionGroup as errors:
            return repr(errors.exceptions)

    assert twice(body) == "(KeyError('k'),)"
    assert log.lines() == ["slow", "cancelled slow"]


def test_callback_runs_without_anyone_waiting_for_its_future(twice):
    def body():
        result = cf.Future()
        echo(1).add_done_callback(lambda future: result.set_result(future.result()))
        return result.result(30)

    assert twice(body) == 1


def test_run_waits_for_a_call_that_a_callback_makes(log):
    body_ended, run_ended = threading.Event(), threading.Event()

    def follow(_):
        log.add("called back")
        if body_ended.wait(PATIENCE) and not run_ended.wait(0.05):
            stamp(log, "followed")

    @entrypoint()
    def flow(_):
        held(log, "first").add_done_callback(follow)
        log.add("free first")
        log.wait_for("called back")
        body_ended.set()

    flow.invoke(0)
    run_ended.set()
    assert log.count("followed") == 1


def test_callback_that_raises_is_logged_and_harms_nothing(twice, caplog):
    def body():
        future = echo(1)
        future.add_done_callback(lambda _: 1 / 0)
        return future.result()

    assert twice(body) == 1
    assert "A callback on a call of 'echo' raised" in caplog.text


def test_sync_body_can_await_on_a_loop_of_its_own(twice):
    async def inner():
        return await asyncio.gather(echo(1), aecho(2))

    assert twice(lambda: asyncio.run(inner())) == [1, 2]


def test_async_body_can_wait_in_a_thread_but_not_on_its_loop(twice):
    async def body():
        with pytest.raises(asyncio.InvalidStateError, match="await future"):
            echo(1).result()
        return await asyncio.to_thread(lambda: echo(2).result())

    assert twice(body) == 2


def test_stop_iteration_from_a_task_does_not_pass_for_a_result(twice):
    async def body():
        with pytest.raises(RuntimeError, match="StopIteration"):
            await fail(StopIteration("x"))

    twice(body)


def test_asyncio_as_completed_keeps_its_order_though_the_calls_complete_before_it_begins(twice, log):
    async def body():
        futures = [held(log, "slow"), echo("fast")]
        await asyncio.sleep(0.02)
        results = []
        for each in asyncio.as_completed(futures):
            results.append(await each)
            log.add("free slow")
        return results

    assert twice(body) == ["fast", "slow#1"]


@pytest.mark.parametrize(
    "first",
    [lambda futures: cf.wait(futures, return_when=cf.FIRST_COMPLETED).done, lambda each: {next(cf.as_completed(each))}],
    ids=["wait", "as_completed"],
)
def test_callbacks_do_not_change_the_winner(first, twice, log):
    def body():
        futures = [held(log, "slow"), echo("fast")]
        for future in futures:
            future.add_done_callback(lambda _: None)
        time.sleep(0.02)  # on replay, both could complete meanwhile
        done = first(futures)
        log.add("free slow")
        return [each.result() for each in done]

    assert twice(body) == ["fast"]


def test_timeout_on_a_sync_body_s_own_loop_happens_again(twice, log):
    async def inner():
        try:
            return await asyncio.wait_for(held(log, "slow"), 0.05)
        except TimeoutError:
            log.add("free slow")
            return "late"

    assert twice(lambda: asyncio.run(inner())) == "late"
