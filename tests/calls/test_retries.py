"""Retry and timeout policies, on tasks and on entrypoints."""

import asyncio

import pytest

from funcgraph_dist import Command, NodeTimeoutError, RedisSaver, RetryPolicy, entrypoint, interrupt
from funcgraph_dist.calls.policies import retry_delay
from tests.flows import policies as tasks
from tests.flows.basic import Declined, echo, logged
from tests.flows.policies import quick
from tests.forms import both_forms
from tests.harness import wait_for


def call(task, *args, **options):
    return entrypoint(**options)(lambda _: task(*args).result()).invoke(0)


@pytest.mark.parametrize("task", [tasks.retried, tasks.aretried])
def test_a_task_is_retried_until_it_succeeds(mode, log, task):
    assert call(task, log, [ConnectionError(), Declined(500)]) == 3


@pytest.mark.parametrize(
    ("task", "errors", "attempts"),
    [
        (tasks.bare, [ConnectionError()], 1),
        (tasks.retried, [ValueError()], 1),
        (tasks.retried, [Declined(1), Declined(2), Declined(3)], 3),
        (tasks.choosy, [KeyError(), IndexError()], 2),
        (tasks.choosy, [Declined(404)], 1),
        (tasks.choosy, [KeyError(), Declined(500), Declined(501), Declined(502)], 4),
    ],
)
def test_the_first_policy_that_matches_says_when_to_give_up(distributed, log, task, errors, attempts):
    with pytest.raises(type(errors[-1])) as raised:
        call(task, log, errors)
    assert (raised.value.args, log.count("attempt")) == (errors[-1].args, attempts)


def test_a_broken_retry_on_does_not_hide_the_failure(distributed, log):
    with pytest.raises(ConnectionError) as raised:
        call(tasks.choosy, log, [ConnectionError()])
    assert any("retry_on raised AttributeError" in note for note in raised.value.__notes__)


def test_delays_grow_to_their_bound():
    policy = RetryPolicy(initial_interval=1, backoff_factor=3, max_interval=10, max_attempts=10**6, jitter=False)
    assert [retry_delay([policy], Declined(0), failures) for failures in (1, 2, 3, 4, 9999)] == [1, 3, 9, 10, 10]
    jittered = {retry_delay([policy._replace(jitter=True)], Declined(0), 1) for _ in range(20)}
    assert len(jittered) > 1
    assert all(1 <= delay <= 2 for delay in jittered)


@pytest.mark.parametrize("task", [tasks.bare, tasks.parent_of_bare])
@pytest.mark.parametrize("retry_on", [Declined, lambda error: error.code == 500], ids=["class", "function"])
def test_tasks_inherit_the_policy_of_an_entrypoint_that_workers_lack(distributed, log, task, retry_on):
    @entrypoint(retry_policy=quick(retry_on=retry_on))
    def flow(_):
        log.add("body")
        return task(log, [Declined(500), Declined(500)]).result()

    assert (flow.invoke(0), log.count("body")) == (3, 1)


def test_an_inherited_function_can_refuse_a_retry(distributed, log):
    with pytest.raises(Declined):
        call(tasks.bare, log, [Declined(404)], retry_policy=quick(retry_on=lambda error: error.code == 500))
    assert log.count("attempt") == 1


@both_forms
def test_a_retried_body_keeps_its_finished_calls_and_gets_its_input_afresh(distributed, via, log, thread):
    @entrypoint(checkpointer=RedisSaver(), retry_policy=quick())
    def flow(items, runtime):
        items.append(logged(log, "paid").result())
        answer = interrupt("?")
        if log.add("body") < 3:
            raise ConnectionError
        return items, answer, runtime.execution_info.node_attempt

    via(flow).invoke([], thread)
    assert via(flow).invoke(Command(resume="yes"), thread) == (["paid"], "yes", 3)
    assert log.count("paid") == 1


def test_every_try_of_a_body_gets_previous_as_it_was_saved(distributed, thread):
    @entrypoint(checkpointer=RedisSaver(), retry_policy=quick(max_attempts=4))
    def flow(message, previous, runtime):
        previous.append(message)
        if runtime.execution_info.node_attempt < 4:
            raise ConnectionError
        return previous

    flow.update_state(thread, ["a"])
    assert flow.invoke("b", thread) == ["a", "b"]


@pytest.mark.fleet(lease_seconds=10)
def test_a_retry_holds_no_slot_and_may_land_on_another_worker(fleet, log):
    @entrypoint()
    async def flow(_):
        delayed = tasks.retried_in_an_hour()
        wait_for(lambda: delayed.async_result.state == "RETRY")
        assert await echo("the only slot is free")
        moving = tasks.retried_until_elsewhere(log)
        wait_for(log.lines)
        first.terminate(wait=False)
        second = fleet.start_worker("-c", "1", include=modules)
        assert await moving == second.pid
        delayed.cancel()

    modules = ["tests.harness", "tests.flows.policies"]
    first = fleet.start_worker("-c", "1", include=modules)
    flow.invoke(0)
    _, ids, attempts = zip(*map(str.split, log.lines()), strict=True)
    assert len(set(ids)) == 1
    assert list(map(int, attempts)) == list(range(1, len(attempts) + 1))


def test_a_timeout_stops_each_attempt(mode, log):
    with pytest.raises(NodeTimeoutError, match=r"'hangs'.*run_timeout") as raised:
        call(tasks.hangs, log)
    assert (raised.value.kind, raised.value.timeout) == ("run", 0.05)
    assert log.lines() == ["attempt", "stopped"] * 2


def test_progress_holds_off_an_idle_timeout(distributed):
    @entrypoint()
    def flow(_):
        calls = [task(sign) for task in (tasks.busy, tasks.busy_strictly) for sign in ("heartbeat", "chunk")]
        return [each.exception().kind for each in calls]

    assert flow.invoke(0) == ["run", "run", "run", "idle"]


@both_forms
def test_a_timeout_stops_a_body(distributed, via):
    @entrypoint(timeout=0.05)
    async def flow(_):
        await asyncio.Event().wait()

    with pytest.raises(NodeTimeoutError, match="'flow'"):
        via(flow).invoke(0)
