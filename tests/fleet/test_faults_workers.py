"""Workers that die, freeze, stall, shut down or lack a task."""

import os
import signal
import time

import psutil
import pytest

from funcgraph_dist import FuncgraphError, UnknownTaskError, WorkerLostError, entrypoint, sleep
from funcgraph_dist.fleet import app
from tests.flows import faults
from tests.flows.faults import at_once, in_turn, keys, later, outcomes, step, wait_leases, worker_of
from tests.harness import PATIENCE, is_alive, wait_for

AHEAD = """
import time
seconds, nanoseconds = time.time, time.time_ns
time.time, time.time_ns = lambda: seconds() + 86400, lambda: nanoseconds() + 86400 * 10**9
"""


def keepers(worker):
    return [child for child in psutil.Process(worker.pid).children() if is_alive(child)]


@pytest.mark.fleet(lease_seconds=600)
def test_a_killed_workers_jobs_move_without_waiting_for_its_lease(fleet, log, thread):
    faults.start_two_workers(fleet)
    run = later(in_turn.invoke, [(log, "a"), (log, "b", "go"), (log, "c")], thread)
    log.wait_for("b")
    worker_of(fleet, log, "b").kill()
    log.wait_for("b", 2)
    log.add("go")
    assert run.result(PATIENCE) == ["a", "b", "c"]
    assert [log.count(name) for name in "abc"] == [1, 2, 1]


@pytest.mark.fleet(lease_seconds=3)
def test_jobs_started_or_not_move_within_one_and_a_half_leases_when_the_keeper_dies_too(fleet, log, thread):
    doomed = faults.start_worker(fleet)

    @entrypoint()
    def flow(_):
        step(log, "finished").result()
        started = step(log, "started", "go")
        log.wait_for("started")
        doomed.freeze()
        unread = step(log, "unread")
        wait_for(lambda: fleet.redis.client.hlen(keys(fleet, "held:*")[0]) == 2, what="the frozen worker to get it")
        # The other worker is up already, and joins the queue only now.
        app.control.add_consumer("celery", destination=[spare.name])
        os.killpg(doomed.pid, signal.SIGKILL)
        killed = time.monotonic()
        log.wait_for("started", 2)
        unread.result()
        delay = time.monotonic() - killed
        log.add("go")
        return started.result(), delay

    spare = faults.start_worker(fleet, "-Q", "spare")
    result, delay = flow.invoke(0)
    assert result == "started"
    assert delay < 1.5 * fleet.lease_seconds
    assert [log.count(name) for name in ("finished", "started", "unread")] == [1, 2, 1]


def test_a_frozen_worker_is_replaced_and_can_record_nothing_when_it_thaws(fleet, log):
    faults.start_two_workers(fleet)

    @entrypoint()
    def flow(_):
        call = faults.parent(log, "p", "go")
        log.wait_for("p")
        frozen = worker_of(fleet, log, "p")
        frozen.freeze()
        log.wait_for("p", 2)
        heir = worker_of(fleet, log, "p")
        # The stale attempt goes first, while the call is open and before its worker can learn that it was replaced.
        heir.freeze()
        log.add("go")
        frozen.thaw()
        log.wait_for("p ended")
        heir.thaw()
        wait_for(frozen.record, what="the thawed worker to rejoin")
        return call.result()

    chunks = list(flow.stream(0, stream_mode=["custom", "values"]))
    attempt = log.count("p")  # 2, unless the heir stayed frozen for its lease as well
    assert chunks == [("custom", f"chunk {attempt}"), ("values", f"child {attempt}")]
    assert log.count("child 1") == 0
    assert "ERROR" not in "".join(worker.output() for worker in fleet.workers)  # being replaced is no failure
    assert len({line for line in log.lines() if line.startswith("key ")}) == 1


def test_what_lasts_many_leases_starts_once_even_on_clocks_that_are_days_apart(fleet, log, tmp_path, monkeypatch):
    (tmp_path / "ahead.py").write_text(AHEAD)
    seconds, nanoseconds = time.time, time.time_ns
    monkeypatch.setattr(time, "time", lambda: seconds() - 86400)
    monkeypatch.setattr(time, "time_ns", lambda: nanoseconds() - 86400 * 10**9)
    worker = faults.start_worker(fleet, include=["ahead", "tests.flows.faults"], cwd=tmp_path)
    (first,) = keepers(worker)
    first.kill()
    wait_for(lambda: [each for each in keepers(worker) if each != first and each.net_connections()], what="a keeper")

    @entrypoint()
    def flow(_):
        began = time.monotonic()
        long, retried, nap = step(log, "long", "go"), faults.retry_after_three_seconds(log), sleep(1)
        log.wait_for("long")
        log.wait_for("retried")
        gil = faults.hold_the_gil(log, 2)
        delays = [(each.result(), time.monotonic() - began)[1] for each in (nap, retried)]
        log.add("go")
        return [long.result(), retried.result(), gil.result()], delays

    names, (slept, waited) = later(flow.invoke, 0).result(PATIENCE)
    assert {name: log.count(name) for name in names} == {"long": 1, "retried": 2, "gil": 1}
    assert slept > 0.99
    assert waited > 2.99


def test_sigterm_finishes_what_runs_with_its_children_and_leaves_the_rest(fleet, log):
    leaving = faults.start_worker(fleet, "-c", "1")
    run = later(outcomes.invoke, [(faults.parent, log, "p", "go")])
    log.wait_for("p")
    rest = later(outcomes.invoke, [(step, log, "unstarted")])
    faults.wait_until_queued(fleet, 1)
    os.killpg(leaving.pid, signal.SIGTERM)  # as systemd does, to the keeper too
    other = faults.start_worker(fleet)
    assert rest.result(PATIENCE) == ["unstarted"]
    assert worker_of(fleet, log, "unstarted") is other
    wait_leases(fleet, 1.5)
    assert other.terminate() == 0
    log.add("go")  # the only worker left for the child is the one that is shutting down
    assert run.result(PATIENCE) == ["child 1"]
    assert leaving.wait() == 0
    assert leaving.record() is None


@pytest.mark.fleet("--appendonly", "yes", lease_seconds=2)
def test_sigterm_during_an_outage_waits_to_write_outcomes_and_for_nothing_else(fleet, log, thread):
    faults.start_two_workers(fleet)
    run = later(at_once.invoke, [(log, "a", "go")], thread)
    log.wait_for("a")
    busy = worker_of(fleet, log, "a")
    (idle,) = set(fleet.workers) - {busy}
    fleet.redis.stop()
    log.add("go")
    log.wait_for("a ended")
    busy.terminate(wait=False)
    idle.terminate()
    time.sleep(1)  # long enough for the other to have gone too, if it were going to
    fleet.redis.start()
    assert run.result(PATIENCE) == ["a"]
    busy.wait()


@pytest.mark.fleet(lease_seconds=5)
def test_a_job_that_kills_three_workers_fails_and_its_neighbour_does_not(fleet, log):
    run = later(outcomes.invoke, [(faults.kill_own_process, log, "neighbour"), (step, log, "neighbour", "go")])
    for _ in range(2):
        assert faults.start_worker(fleet, wait=False).wait() == -signal.SIGKILL
    log.add("go")
    for _ in range(2):
        faults.start_worker(fleet, wait=False)
    lost, neighbour = run.result(PATIENCE)
    assert isinstance(lost, WorkerLostError)
    assert "kill_own_process" in str(lost)
    assert (log.count("poison"), neighbour, log.count("neighbour")) == (3, "neighbour", 3)


def test_a_base_exception_fails_the_call_and_spares_the_worker(mode):
    calls = [(function, name) for function in (faults.throw, faults.async_throw) for name in faults.RAISED]
    for (_, name), error in zip(calls, outcomes.invoke(calls), strict=True):
        cause = error if name == "MemoryError" else error.__cause__
        assert isinstance(error, MemoryError if name == "MemoryError" else FuncgraphError)
        assert name in repr(cause)
        assert "the cause" in str(error)
    assert outcomes.invoke([(faults.echo, 1), (faults.async_echo, 2)]) == [1, 2]


def test_a_rolling_deploy(fleet, log, caplog):
    run = later(outcomes.invoke, [(step, log, "early")])
    wait_for(lambda: "No worker serves the queue 'celery'" in caplog.text)
    assert not run.done()

    faults.start_worker(fleet, include=["tests.harness"])
    (error,) = run.result(PATIENCE)
    assert isinstance(error, UnknownTaskError)
    assert "tests.flows.faults.step" in str(error)

    new = faults.start_worker(fleet, "-c", "1")
    run = later(outcomes.invoke, [(step, log, name, "go") for name in "abc"])
    wait_leases(fleet, 1)  # a worker that knows the task counts even while it is busy
    log.add("go")
    assert run.result(PATIENCE) == ["a", "b", "c"]
    assert {worker_of(fleet, log, name) for name in "abc"} == {new}
