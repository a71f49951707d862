"""A resumed run takes the path that it took before, or stops with an error."""

import asyncio
import concurrent.futures as cf
import contextlib
import contextvars
import datetime
import uuid

import pytest

from funcgraph_dist import Command, RedisSaver, ReplayError, entrypoint, interrupt, sleep
from tests.flows.replay import AT_ONCE, aecho, ask, echo, flaky, held, stamp, unserved

pytestmark = pytest.mark.usefixtures("distributed")
YES = Command(resume="yes")


def durable(function, **options):
    return entrypoint(checkpointer=RedisSaver(), **options)(function)


def choosing(thread, choice):
    return {"configurable": {**thread["configurable"], "on_replay_mismatch": choice}}


def test_identical_calls_keep_their_own_branch_and_position(log, thread):
    seen = []

    async def branch(first):
        await first
        log.add("free slow")
        return [await stamp(log, "same"), await stamp(log, "same")]

    @durable
    async def flow(_):
        seen.append(await asyncio.gather(branch(held(log, "slow")), branch(echo(0))))
        interrupt("go?")

    flow.invoke(0, thread)
    flow.invoke(YES, thread)
    assert seen[0] == seen[1]
    assert log.count("same") == 4


@pytest.mark.parametrize("spawns", [False, True])
@pytest.mark.parametrize("asks_in_a_child", [False, True])
def test_answered_branch_does_not_take_the_results_of_another(spawns, asks_in_a_child, log, thread):
    async def roll():
        return await stamp(log, "roll")

    async def question():
        interrupt("go?")

    async def child(coroutine, wanted):
        return await (asyncio.create_task(coroutine) if wanted else coroutine)

    async def late():
        await child(question(), asks_in_a_child)
        return await child(roll(), spawns)

    async def early():
        await echo(0)
        return await child(roll(), spawns)

    @durable
    async def flow(_):
        rolls = await asyncio.gather(late(), early())
        interrupt(rolls)
        return rolls

    flow.invoke(0, thread)
    assert flow.invoke(YES, thread)["__interrupt__"][0].value == ["roll#2", "roll#1"]
    assert flow.invoke(YES, thread) == ["roll#2", "roll#1"]


def test_answered_branch_may_fan_out_over_the_task_that_another_did(log, thread):
    async def leaf(label):
        return await stamp(log, label)

    async def branch(name):
        interrupt("go?") if name == "a" else await echo(0)
        return await asyncio.gather(leaf(f"{name}1"), leaf(f"{name}2"))

    @durable
    async def flow(_):
        return await asyncio.gather(branch("a"), branch("b"))

    flow.invoke(0, thread)
    assert flow.invoke(YES, thread) == [["a1#1", "a2#1"], ["b1#1", "b2#1"]]


def test_answered_branch_does_not_take_the_finished_sleep_of_another(thread):
    async def late():
        interrupt("go?")
        return bool((await asyncio.wait([sleep(3600)], timeout=0.05))[0])

    async def early():
        await echo(0)
        await asyncio.gather(sleep(0), echo(1))

    @durable
    async def flow(_):
        return await asyncio.gather(late(), early())

    flow.invoke(0, thread)
    assert flow.invoke(YES, thread) == [False, None]


def test_workers_that_share_a_queue_repeat_nothing(log, thread):
    @durable
    async def flow(items):
        async def worker():
            while items:
                if (item := items.pop(0)) == "a":
                    interrupt("go?")
                await stamp(log, item)

        await asyncio.gather(worker(), worker())

    flow.invoke(list("abcde"), thread)
    flow.invoke(YES, thread)
    assert sorted(log.lines()) == list("abcde")


def test_thread_pool_may_hand_out_its_items_differently(log, thread):
    sizes = [4, 1]

    def item(label):
        return stamp(log, label).result(), stamp(log, f"{label}+").result()

    @durable
    def flow(labels):
        with cf.ThreadPoolExecutor(sizes.pop()) as pool:
            futures = [pool.submit(contextvars.copy_context().run, item, label) for label in labels]
        return [future.result() for future in futures], interrupt("go?")

    flow.invoke("abcd", thread)
    assert flow.invoke(YES, thread) == ([(f"{label}#1", f"{label}+#1") for label in "abcd"], "yes")


@pytest.mark.parametrize(
    "make",
    [
        uuid.uuid4,
        lambda: f"order-{uuid.uuid4().hex}",
        datetime.datetime.now,
        lambda: {str(uuid.uuid4()): [datetime.datetime.now(datetime.UTC).isoformat()]},
    ],
)
def test_fresh_value_is_refused(make, log, thread):
    @durable
    def flow(_):
        return stamp(log, "charge", make()).result(), interrupt("go?")

    flow.invoke(0, thread)
    with pytest.raises(ReplayError, match="ids, clocks and the order of sets, into a task"):
        flow.invoke(YES, thread)
    assert flow.invoke(YES, choosing(thread, "reuse")) == ("charge#1", "yes")


def test_next_pending_order_is_not_given_the_receipt_of_the_last(log, thread):
    pending = [str(uuid.uuid4()) for _ in range(2)]

    @durable
    def flow(_):
        stamp(log, pending.pop()).result()
        raise ConnectionError

    with pytest.raises(ConnectionError):
        flow.invoke(0, thread)
    with pytest.raises(ReplayError, match=pending[0]):
        flow.invoke(None, thread)


@pytest.mark.parametrize("values", [(1.5, 2.5), (1, True), ("1" * 32, "2" * 32), ("a" * 31, "b" * 31)])
def test_other_differences_are_refused_and_change_nothing(values, log, thread):
    current = [values[0]]

    @durable
    def flow(_):
        return stamp(log, "charge", current[0]).result(), interrupt("go?")

    questions = tuple(flow.invoke(0, thread)["__interrupt__"])
    current[0] = values[1]
    with pytest.raises(ReplayError, match="stamp"):
        flow.invoke(Command(resume="lost"), thread)
    assert flow.get_state(thread).interrupts == questions
    current[0] = values[0]
    assert flow.invoke(YES, thread) == ("charge#1", "yes")


def test_call_that_brought_its_caller_down_may_be_corrected(log, thread):
    labels, ids = ["right", "wrong"], []

    @durable
    def flow(_):
        paid, label = stamp(log, "pay").result(), labels.pop()
        future = flaky(log, label, int(label == "wrong"))
        ids.append(future.async_result.id)
        return paid, future.result()

    with pytest.raises(ValueError, match="wrong"):
        flow.invoke(0, thread)
    assert flow.invoke(None, thread) == ("pay#1", "right#1")
    assert ids[0] != ids[1]


def test_failure_that_the_caller_went_on_from_may_not_be_corrected(log, thread):
    labels = ["right", "wrong"]

    @durable
    def flow(_):
        return repr(flaky(log, labels.pop()).exception()), interrupt("go?")

    flow.invoke(0, thread)
    with pytest.raises(ReplayError, match=r"right.*wrong"):
        flow.invoke(YES, thread)


def test_call_that_never_started_may_be_corrected(log, thread):
    labels = ["right", "wrong"]

    @durable
    def flow(_):
        future = unserved(label := labels.pop())
        if label == "wrong":
            raise ValueError
        return future.result()

    with pytest.raises(ValueError):
        flow.invoke(0, thread)
    unserved.queue = "celery"
    try:
        assert flow.invoke(None, thread) == "right"
    finally:
        unserved.queue = "unserved"


def test_replay_error_cannot_be_caught_and_gone_on_from(log, thread):
    labels = ["new", "old"]

    @durable
    def flow(_):
        with contextlib.suppress(Exception):
            stamp(log, labels.pop()).result()
        return interrupt("go?"), stamp(log, "after").result()

    flow.invoke(0, thread)
    with pytest.raises(ReplayError):
        flow.invoke(YES, thread)
    assert log.lines() == ["old"]


@pytest.mark.parametrize(("choice", "expected"), [("reuse", "old#1"), ("rerun", "new#1")])
def test_on_replay_mismatch_is_needed_only_once(choice, expected, log, thread):
    labels = ["new", "new", "old"]

    @durable
    def flow(_):
        return stamp(log, labels.pop()).result(), interrupt("first?"), interrupt("second?")

    flow.invoke(0, thread)
    flow.invoke(YES, choosing(thread, choice))
    assert flow.invoke(YES, thread) == (expected, "yes", "yes")


def test_retry_may_make_other_calls_and_reuses_the_same_ones(log, thread):
    def flow(_):
        attempt = min(log.add("try"), 2)
        results = [stamp(log, "same").result(), stamp(log, f"try {attempt}").result()]
        if attempt == 1:
            raise ValueError
        return results, interrupt("go?")

    flow = durable(flow, retry_policy=AT_ONCE)
    flow.invoke(0, thread)
    assert flow.invoke(YES, thread) == (["same#1", "try 2#1"], "yes")


def test_caught_failure_is_raised_again_and_the_fatal_one_runs_afresh(log, thread):
    @durable
    def flow(_):
        return repr(flaky(log, "caught").exception()), flaky(log, "fatal").result()

    with pytest.raises(ValueError, match="fatal"):
        flow.invoke(0, thread)
    assert flow.invoke(None, thread) == ("ValueError('caught')", "fatal#2")


def test_failure_runs_afresh_though_its_caller_reported_it_first(log, thread):
    @durable
    def flow(_):
        try:
            result = flaky(log, "work").result()
        except ValueError as error:
            stamp(log, "tell: failed").result()
            raise RuntimeError("wrapped") from error
        return result, stamp(log, "tell: done").result()

    with pytest.raises(RuntimeError, match="wrapped"):
        flow.invoke(0, thread)
    assert flow.invoke(None, thread) == ("work#2", "tell: done#1")


def test_failure_that_is_an_exception_group_runs_afresh(log, thread):
    @entrypoint()
    def inner(_):
        if log.add("inner") == 1:
            raise ExceptionGroup("several", [ValueError()])
        return "mended"

    @durable
    def flow(_):
        try:
            return inner.invoke(0)
        finally:
            echo("clean up").result()

    with pytest.raises(ExceptionGroup):
        flow.invoke(0, thread)
    assert flow.invoke(None, thread) == "mended"


@pytest.mark.parametrize("reports", [False, True])
def test_timeout_that_brought_the_caller_down_is_not_repeated(reports, log, thread):
    @durable
    def flow(_):
        try:
            result = held(log, "slow").result(timeout=0.02 if log.add("leg") == 1 else 30)
        except TimeoutError:
            if reports:
                stamp(log, "tell: late").result()
            raise
        return result, stamp(log, "tell: done").result()

    with pytest.raises(TimeoutError):
        flow.invoke(0, thread)
    log.add("free slow")
    assert flow.invoke(None, thread) == ("slow#1", "tell: done#1")


def timed_out(log):
    future = held(log, "slow")
    try:
        return future.result(timeout=0.02)
    except TimeoutError:
        log.add("free slow")
        return stamp(log, f"fallback after {future.result()}").result()


def test_unrelated_timeout_error_leaves_a_recorded_timeout_alone(log, thread):
    @durable
    def flow(_):
        plan = timed_out(log)
        if log.add("leg") == 1:
            raise TimeoutError("a socket")
        return plan

    with pytest.raises(TimeoutError):
        flow.invoke(0, thread)
    assert flow.invoke(None, thread) == "fallback after slow#1#1"


def test_timeout_is_recorded_while_another_call_is_paused(log, thread):
    @durable
    def flow(_):
        question = ask(log, "go?")
        if log.add("leg") == 1:
            cf.wait([question])
        return timed_out(log), question.result()

    flow.invoke(0, thread)
    assert flow.invoke(YES, thread) == ("fallback after slow#1#1", "yes")


def test_timeout_is_recorded_while_another_branch_is_paused(log, thread):
    async def asker():
        return interrupt("go?")

    async def waiter():
        future = held(log, "slow")
        done, _ = await asyncio.wait([future], timeout=0.02)
        log.add("free slow")
        return await echo("on time" if done else "late")

    @durable
    async def flow(_):
        return await asyncio.gather(asker(), waiter())

    flow.invoke(0, thread)
    assert flow.invoke(YES, thread) == ["yes", "late"]


@pytest.mark.slow
def test_deploy_that_removes_a_timeout_goes_on_with_a_warning(log, thread, caplog):
    def flow(_):
        return timed_out(log), interrupt("go?")

    durable(flow).invoke(0, thread)

    def flow(_):
        return held(log, "slow").result(), interrupt("go?")

    assert durable(flow).invoke(YES, thread) == ("slow#1", "yes")
    assert "no longer gives up" in caplog.text


def test_many_alike_branches_each_get_their_own_result(log, thread):
    seen = []

    async def branch():
        return await aecho("same"), await stamp(log, "same")

    @durable
    async def flow(count):
        seen.append(await asyncio.gather(*(branch() for _ in range(count))))
        interrupt("go?")

    flow.invoke(200, thread)
    flow.invoke(YES, thread)
    assert seen[0] == seen[1]
    assert log.count("same") == 200


def test_timeout_that_falls_due_as_another_branch_fails_happens_again(log, thread):
    @durable
    async def flow(_):
        deadline = asyncio.timeout(0.1 if log.add("leg") > 1 else 30)

        async def waiter():
            try:
                async with deadline:
                    return await held(log, "slow")
            except TimeoutError:
                log.add("free slow")
                return await stamp(log, "fallback")

        async def failer():
            try:
                return await flaky(log, "work")
            except ValueError:
                deadline.reschedule(0)
                await asyncio.to_thread(log.wait_for, "fallback")
                raise

        return await asyncio.gather(waiter(), failer())

    with pytest.raises(ValueError):
        flow.invoke(0, thread)
    assert flow.invoke(None, thread) == ["fallback#1", "work#2"]
