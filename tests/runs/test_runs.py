"""Started runs: start, attach, cancel and list, and what happens when their worker goes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest

from funcgraph_dist import (
    Command,
    FuncgraphError,
    InMemorySaver,
    RedisSaver,
    RunCancelledError,
    ThreadBusyError,
    UnknownTaskError,
    WorkerLostError,
    alist_runs,
    entrypoint,
    list_runs,
)
from tests.flows import runs as flows
from tests.harness import PATIENCE, new_thread, run_python, unique, wait_for

STAGES = ["first", "held", "last"]
both_kinds = pytest.mark.parametrize("flow", [flows.staged, flows.astaged], ids=["sync", "async"])
ONLY_THESE = {"include": ["tests.flows.runs"]}


def carriers(log):
    return [int(line.split()[1]) for line in log.lines() if line.startswith("body ")]


@both_kinds
def test_start_returns_at_once_and_holds_the_thread(mode, flow, log, thread):
    run = flow.start(log, thread)
    log.wait_for("held")
    assert run.status == "running"
    with pytest.raises(TimeoutError, match="still running"):
        run.result(timeout=0)
    for begin in (flow.start, flow.invoke):
        with pytest.raises(ThreadBusyError):
            begin(log, thread)
    log.add("go")
    assert run.result(timedelta(seconds=PATIENCE)) == STAGES
    assert (run.status, flow.get_state(thread).values) == ("done", STAGES)


def start_staged(log, thread):
    return flows.staged.start(log, thread).id


def test_a_run_outlives_its_caller(distributed, log, thread):
    run_id = run_python(start_staged, log, thread)
    log.add("go")
    run = flows.staged.attach(thread)
    assert (run.id, run.result(PATIENCE)) == (run_id, STAGES)


def test_async_forms(mode, log, thread):
    async def main():
        run = await flows.astaged.astart(log, thread)
        assert await run.astatus() == "running"
        log.add("go")
        assert await (await flows.astaged.aattach(thread)).aresult(PATIENCE) == STAGES
        assert run.id in [each.id for each in (await alist_runs(entrypoint=flows.astaged)).runs]
        other = await flows.dormant.astart(3600, new_thread())
        await other.acancel()
        with pytest.raises(RunCancelledError):
            await other.aresult(PATIENCE)

    asyncio.run(main())


def test_a_resume_brings_its_own_context_and_config(mode, log):
    thread = new_thread(user="ada")
    run = flows.asking.start(log, thread, context={"key": 1})
    assert [each.value for each in run.result(PATIENCE)["__interrupt__"]] == ["sure?"]
    assert run.status == "paused"
    resumed = flows.asking.start(Command(resume="yes"), thread, context={"key": 2})
    assert resumed.result(PATIENCE) == ("yes", ({"key": 2}, "ada"))
    assert (resumed.id, log.lines()) == (run.id, ["before"])


def test_invoked_and_started_legs_mix(mode, log, thread):
    paused = flows.asking.invoke(log, thread)
    assert flows.asking.attach(thread).result() == paused
    assert flows.asking.start(Command(resume=1), thread).result(PATIENCE)[0] == 1
    flows.asking.start(log, thread).result(PATIENCE)
    assert flows.asking.invoke(Command(resume=2), thread)[0] == 2


def test_a_failed_run_raises_its_error_and_can_carry_on(mode, log, thread):
    run = flows.failing.start(log, thread)
    with pytest.raises(KeyError, match="broken"):
        run.result(PATIENCE)
    assert run.status == "failed"
    assert flows.failing.start(None, thread).result(PATIENCE) == "mended"
    assert log.count("first") == 1


def test_start_refuses_what_cannot_outlive_the_caller(embedded, thread):
    for checkpointer in (None, InMemorySaver()):
        with pytest.raises(ValueError, match="RedisSaver"):
            entrypoint(checkpointer=checkpointer)(lambda value: value).start(1, thread)
    with pytest.raises(UnknownTaskError, match="top level"):
        entrypoint(checkpointer=RedisSaver())(lambda value: value).start(1, thread)
    with pytest.raises(ValueError, match="idempotency_key"):
        flows.echo.start(1, thread, idempotency_key="")
    with pytest.raises(LookupError, match=thread["configurable"]["thread_id"]):
        flows.echo.attach(thread)


@pytest.mark.parametrize("timeout", ["1", -1, float("nan")])
def test_a_bad_timeout_is_refused(embedded, thread, timeout):
    with pytest.raises((TypeError, ValueError), match="timeout"):
        flows.echo.start(1, thread).result(timeout)


def test_racing_starts_give_one_run(mode, log):
    def race(thread, **options):
        with ThreadPoolExecutor(8) as pool:
            return [pool.submit(flows.staged.start, log, thread, **options) for _ in range(8)]

    keyed, unkeyed = race(new_thread(), idempotency_key="ключ 🔑"), race(new_thread())
    assert len({future.result().id for future in keyed}) == 1
    assert sum(isinstance(future.exception(), ThreadBusyError) for future in unkeyed) == 7
    log.add("go")
    assert all(future.result().result(PATIENCE) == STAGES for future in keyed + unkeyed if not future.exception())
    assert len(carriers(log)) == 2


@pytest.mark.parametrize("again", [Command(resume="no"), None, "new input"])
def test_a_key_gives_the_first_run_after_the_thread_has_moved_on(mode, log, thread, again):
    flows.asking.invoke(log, thread)
    first = flows.asking.start(Command(resume="yes"), thread, idempotency_key="answer")
    first.result(PATIENCE)
    flows.echo.invoke("later", thread)
    repeated = flows.asking.start(again, thread, idempotency_key="answer")
    assert (repeated.id, repeated.result()[0]) == (first.id, "yes")


@both_kinds
@pytest.mark.parametrize("begin", ["start", "invoke"])
def test_cancel_reaches_the_running_task_and_whoever_waits(mode, flow, begin, log, thread):
    with ThreadPoolExecutor() as pool:
        waiter = (
            pool.submit(flow.invoke, log, thread) if begin == "invoke" else pool.submit(flow.start(log, thread).result)
        )
        log.wait_for("held")
        run = flow.attach(thread)
        run.cancel()
        assert isinstance(waiter.exception(PATIENCE), RunCancelledError)
    log.wait_for("told")
    assert (run.status, log.count("last")) == ("cancelled", 0)
    log.add("go")
    assert flow.start(None, thread).result(PATIENCE) == STAGES
    assert log.count("first") == 1


def test_no_descendant_starts_after_a_cancel(mode, log, thread):
    run = flows.with_descendant.start(log, thread)
    log.wait_for("held")
    run.cancel()
    log.add("go")
    log.wait_for("unwound")
    assert log.count("child") == 0


@pytest.mark.parametrize(("flow", "line"), [(flows.retrying, "tried"), (flows.backlog, "queued")])
def test_cancel_leaves_nothing_waiting_in_redis(distributed, flow, line, log, thread):
    client = distributed.redis.client
    run = flow.start(log, thread)
    log.wait_for(line)

    def waiting():
        keys = [b"{funcgraph}:timers", *client.keys("{funcgraph}:lane:*")]
        return [entry for key in keys for entry in client.zrange(key, 0, -1) if run.id.encode() in entry]

    wait_for(waiting)
    run.cancel()
    wait_for(lambda: not waiting())
    assert not client.exists(f"{{funcgraph}}:secrets:{run.id}")


def test_cancel_ends_a_paused_run_and_spares_a_finished_one(mode, log, thread):
    flows.asking.invoke(log, thread)
    flows.asking.attach(thread).cancel()
    with pytest.raises(ValueError, match="cancelled"):
        flows.asking.start(Command(resume="yes"), thread)
    run = flows.echo.start(1, thread)
    run.result(PATIENCE)
    run.cancel()
    assert (run.status, run.result()) == ("done", 1)


def test_deleting_the_thread_ends_the_wait(mode, log, thread):
    run = flows.staged.start(log, thread)
    log.wait_for("held")
    RedisSaver().delete_thread(run.thread_id)
    with pytest.raises(FuncgraphError, match="deleted"):
        run.result(PATIENCE)
    log.wait_for("told")


def test_a_cancelled_task_stops_waiting_for_another_run(distributed, log):
    others = {how: new_thread() for how in ("result", "stream")}
    runs = [flows.following.start((log, other, how), new_thread()) for how, other in others.items()]
    log.wait_for("held", 2)
    for run in runs:
        run.cancel()
    log.wait_for("unwound", 2, timeout=PATIENCE / 2)
    log.add("go")
    assert [flows.staged.attach(other).result(PATIENCE) for other in others.values()] == [STAGES] * 2


def test_cancel_reaches_a_run_that_a_task_invoked(mode, log, thread):
    other = new_thread()
    run = flows.invoking.start((log, other), thread)
    log.wait_for("held")
    run.cancel()
    log.wait_for("told", timeout=PATIENCE / 2)
    with pytest.raises(RunCancelledError):
        flows.staged.attach(other).result(PATIENCE)


def test_a_wait_that_would_block_the_loop_is_refused(embedded, thread):
    with pytest.raises(asyncio.InvalidStateError, match="aresult"):
        flows.blocking.start(new_thread(), thread).result(PATIENCE)


def test_runs_wait_for_a_worker_and_need_only_one_slot(fleet, log):
    cancelled = flows.failing.start(log, new_thread())
    cancelled.cancel()
    runs = [flows.following.start((log, new_thread(), how), new_thread()) for how in ("result", "stream")]
    log.add("go")
    fleet.start_worker("-c", "1", **ONLY_THESE)
    assert [run.result(PATIENCE) for run in runs] == [STAGES, ["began", "ended"]]
    assert (cancelled.status, log.count("body")) == ("cancelled", 0)


@pytest.mark.fleet(lease_seconds=10)
def test_tasks_that_wait_for_a_run_are_capped_and_leave_room_for_it(fleet, log):
    worker = fleet.start_worker("-c", "4", **ONLY_THESE)
    first, second, third = new_thread(), new_thread(), new_thread()
    flows.staged.start(log, first)
    flows.late_waiter.start((log, second), third)
    crowd = flows.crowd.start((400, log, third), new_thread())
    log.wait_for(f"waiting for {third}", 250)
    flows.patient.start(1, new_thread()).result(PATIENCE)
    assert psutil.Process(worker.pid).num_threads() < 300
    held_back = flows.crowd.start((1, log, first), second)  # until the crowd comes to depend on it
    next(chunk for chunk in held_back.stream("tasks") if chunk.data["name"] == "await_run")
    log.add("late")
    log.wait_for(f"waiting for {first}")
    log.add("go")
    assert crowd.result(PATIENCE) == [[STAGES]] * 400


def test_a_run_cannot_wait_for_itself(embedded, thread):
    with pytest.raises(RuntimeError, match="its own run"):
        flows.waits_for_itself.start(1, thread).result(PATIENCE)


@pytest.mark.fleet(lease_seconds=2)
def test_runs_move_when_their_worker_is_killed_or_stopped(fleet, log):
    first = fleet.start_worker(**ONLY_THESE)
    runs = [flow.start(log, new_thread()) for flow in (flows.staged, flows.astaged)]
    log.wait_for("held", 2)
    first.kill()
    second = fleet.start_worker(**ONLY_THESE)
    log.wait_for("held", 4)
    log.wait_for(f"body {second.pid}", 2)
    second.terminate(wait=False)
    third = fleet.start_worker(**ONLY_THESE)
    log.wait_for(f"body {third.pid}", 2)
    log.add("go")
    assert [run.result(PATIENCE) for run in runs] == [STAGES] * 2
    assert second.wait() == 0
    assert carriers(log) == [first.pid] * 2 + [second.pid] * 2 + [third.pid] * 2
    assert [log.count(line) for line in STAGES] == [2, 4, 2]  # only the kill made a call run again
    assert [[chunk.data for chunk in run.stream("custom")] for run in runs] == [["began", "ended"]] * 2


@pytest.mark.fleet(lease_seconds=2)
def test_a_run_that_kills_three_workers_fails(fleet, log, thread):
    fleet.start_workers(3, **ONLY_THESE)
    run = flows.poison.start(log, thread)
    with pytest.raises(WorkerLostError, match="poison"):
        run.result(PATIENCE)
    assert (run.status, log.lines()) == ("failed", ["first", "body", "body", "body"])


def test_runs_are_listed_by_status_entrypoint_and_time(mode):
    flow = flows.durable(lambda value: value or flows.interrupt("sure?"))
    flow.identity = f"listed.{unique()}"
    threads = [new_thread() for _ in range(7)]
    for number, thread in enumerate(threads):
        flow.invoke(number % 3, thread)
    ids = [thread["configurable"]["thread_id"] for thread in threads]

    def listed(**filters):
        page = list_runs(entrypoint=flow, limit=2, **filters)
        return page.runs + (listed(**filters | {"cursor": page.cursor}) if page.cursor else [])

    everything = listed()
    assert [run.thread_id for run in everything] == ids[::-1]
    assert [run.thread_id for run in listed(status="paused")] == ids[::-3]
    for run in everything:
        assert run in listed(since=run.started_at, until=run.started_at)
        assert listed(until=run.started_at) == [each for each in everything if each.started_at <= run.started_at]
    RedisSaver().delete_thread(ids[-1])
    assert listed() == everything[1:]
    started = flows.echo.start(1, new_thread())
    assert list_runs(entrypoint="tests.flows.runs.echo", limit=1).runs[0].id == started.id


@pytest.mark.parametrize(
    "bad", [{"status": "ok"}, {"limit": 0}, {"cursor": "x"}, {"cursor": 1}, {"since": 0}, {"entrypoint": print}]
)
def test_bad_filters_are_refused(embedded, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        list_runs(**bad)
