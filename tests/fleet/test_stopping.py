"""Time limits, the worker's flags and control commands, and each way of stopping it."""

import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from funcgraph_dist import NodeTimeoutError, RunCancelledError, entrypoint, task
from funcgraph_dist.fleet.app import app
from tests.flows import stopping
from tests.flows.faults import later, outcomes, step, wait_until_queued
from tests.harness import PATIENCE, Process, wait_for

ONLY = {"include": ["tests.flows.stopping", "tests.flows.faults"]}
NAP = "tests.flows.stopping.nap"


def run(*calls):
    return later(outcomes.invoke, list(calls)).result(PATIENCE)


def order(command, **arguments):
    (reply,) = app.control.broadcast(command, arguments, reply=True, limit=1, timeout=PATIENCE)
    return next(iter(reply.values()))


def test_a_time_limit_is_checked_and_recommended():
    with pytest.raises(ValueError, match="time_limit must be more than 0"):
        task(time_limit=0)(lambda: None)
    with pytest.raises(ValueError, match="time_limit="):
        task(timeout=1)(lambda: None)


def test_a_time_limit_ends_embedded_and_local_attempts(embedded):
    local = task(local=True, time_limit=0.1)(lambda: time.sleep(5))

    @entrypoint()
    def flow(_):
        return [type(call.exception()) for call in (stopping.hang(), local())]

    assert flow.invoke(0) == [NodeTimeoutError] * 2


@pytest.mark.fleet(lease_seconds=3)
def test_time_limits_free_the_only_slot_until_the_worker_retires(fleet, log):
    worker = fleet.start_worker("-c", "1", **ONLY)
    assert run((stopping.hang_once, log, "a"), (stopping.hang_once, log, "b")) == ["retried"] * 2
    log.add("release")
    log.wait_for("late", 2)
    assert run((stopping.wait_for_nap, 0.8), (stopping.hang_batch, 0)) == [worker.pid, 0]
    errors = run((stopping.hang_async,), (stopping.hang_batch, 600), (stopping.hang_batch, 600))
    assert [(type(each), each.timeout) for each in errors] == [(NodeTimeoutError, 0.1)] * 3
    run(*[(stopping.hang,)] * 6)
    assert run((stopping.nap, 0)) == [worker.pid]
    assert "stuck past" not in worker.output()
    run((stopping.hang,))
    assert worker.wait() == 1
    assert "8 threads are stuck past their time limits" in worker.output()


@pytest.mark.fleet(lease_seconds=3)
@pytest.mark.parametrize("pool", [(), ("-P", "prefork", "--max-tasks-per-child", "2")])
def test_the_flags_and_the_control_command_for_time_limits(fleet, log, pool):
    worker = fleet.start_worker("-c", "3", "--soft-time-limit", "0.5", "--time-limit", "1.5", *pool, **ONLY)
    tidied, cancelled, hung = run((stopping.tidy_up,), (stopping.nap_async, 600), (stopping.nap, 600))
    assert (tidied, type(cancelled)) == ("tidied", SoftTimeLimitExceeded)
    if pool:  # Only a signal can interrupt a blocking call.
        assert isinstance(hung, SoftTimeLimitExceeded)
        assert run((stopping.hold_gil, log)) == ["retried"]
    else:
        assert (type(hung), hung.timeout) == (NodeTimeoutError, 1.5)
    assert "ok" in order("time_limit", task_name=NAP, hard=0.2)
    (hung,) = run((stopping.nap, 600))
    assert (type(hung), hung.timeout) == (NodeTimeoutError, 0.2)
    assert worker.terminate() == 0


@pytest.mark.parametrize("stuck", [stopping.hold_gil, stopping.block_loop])
def test_the_keeper_kills_a_worker_that_is_stuck_past_a_limit(fleet, log, stuck):
    worker = fleet.start_worker(**ONLY)
    later(outcomes.invoke, [(stuck, log)])
    assert worker.wait() == -signal.SIGKILL
    assert "stuck past a task's time limit" in worker.output()


@pytest.mark.fleet(lease_seconds=3)
def test_the_other_flags_and_control_commands(fleet, log):
    purged = later(outcomes.invoke, [(stopping.nap, 0)])
    wait_until_queued(fleet, 1)
    flags = "-c 1 --async-concurrency 1 --purge -Q celery,spare -X spare -O fair --prefetch-multiplier 9 -l INFO"
    flags += " --disable-prefetch --without-gossip --heartbeat-interval 1 -S state -f worker.log --pidfile worker.pid"
    worker = fleet.start_worker(*flags.split(), **ONLY)
    assert isinstance(purged.result(PATIENCE)[0], RunCancelledError)
    assert (worker.folder / "worker.pid").read_text().strip() == str(worker.pid)
    assert [queue["name"] for queue in order("active_queues")] == ["celery"]
    assert order("ping") == {"ok": "pong"}
    assert order("reserved") == order("scheduled") == order("revoked") == []
    assert [order(name)["ok"] for name in ("enable_events", "disable_events")] == [
        "task events enabled",
        "task events disabled",
    ]
    assert all("error" not in order(name) for name in ("conf", "report", "clock"))
    first, second = sorted(run((stopping.nap_async, 0.1), (stopping.nap_async, 0.1)))
    assert first[1] <= second[0]
    assert "Limit(" in order("rate_limit", task_name=NAP, rate_limit="1/s")["error"]
    assert "cannot shrink" in order("pool_shrink", n=1)["error"]
    assert "not enabled" in order("autoscale", max=2, min=1)["error"]
    assert "not enabled" in order("pool_restart")["error"]
    assert "ok" in order("pool_grow", n=1)
    assert run((step, log, "a", "b"), (step, log, "b", "a")) == ["a", "b"]
    assert "ok" in order("pool_shrink", n=1)
    assert order("stats")["pool"]["max-concurrency"] == 1
    crew = worker.record()["crew"]
    assert "ok" in order("add_consumer", queue="extra")
    assert run((stopping.nap.with_options(queue="extra"), 0)) == [worker.pid]
    assert worker.record()["crew"] != crew
    assert "ok" in order("cancel_consumer", queue="extra")
    wait_for(lambda: worker.record()["crew"] == crew)
    app.control.shutdown()
    assert worker.wait() == 0
    assert f"Task {NAP}" in (worker.folder / "worker.log").read_text()
    assert list(worker.folder.glob("state*"))


@pytest.mark.fleet(lease_seconds=3)
def test_prefork_scales_and_recycles_its_children(fleet, log):
    fleet.start_worker("-P", "prefork", "--autoscale", "2,1", "--max-memory-per-child", "1", **ONLY)
    assert run((step, log, "a", "b"), (step, log, "b", "a")) == ["a", "b"]
    assert len(set(run(*[(stopping.nap, 0)] * 3))) == 3


def test_flags_that_would_be_ignored_are_refused(fleet):
    refused = {
        ("--max-tasks-per-child", "1"): "--max-tasks-per-child needs child processes. Add -P prefork",
        ("--max-memory-per-child", "1"): "--max-memory-per-child needs child processes",
        ("--autoscale", "4,1"): "--autoscale needs child processes",
        ("-P", "threads", "--time-limit", "1"): "--time-limit cannot free a thread",
        ("-P", "prefork", "--async-concurrency", "1"): "--async-concurrency is for the default pool",
        ("-P", "prefork", "--pool-start-method", "spawn"): "spawn is not supported",
    }
    for green in filter(find_spec, ("gevent", "eventlet")):
        refused["-P", green] = f"-P {green} is not supported"
    workers = [fleet.start_worker(*flags, include=["tests.harness"], wait=False) for flags in refused]
    for worker, message in zip(workers, refused.values(), strict=True):
        assert (worker.wait(), message in worker.output()) == (1, True)


@pytest.mark.fleet(lease_seconds=10)
def test_shutdowns_that_do_not_wait_move_a_call_and_never_blame_it(fleet, log):
    def interrupt_twice(worker):
        worker.signal(signal.SIGINT)
        worker.wait_until(lambda: "Warm shutdown" in worker.output(), "it began to stop")
        worker.signal(signal.SIGINT)

    prefork = ("-P", "prefork", "-c", "1")
    result = later(outcomes.invoke, [(stopping.outlast_worker, log)])
    for count, (flags, stop) in enumerate(
        [
            ((), lambda worker: worker.signal(signal.SIGQUIT)),
            ((), interrupt_twice),
            (prefork, lambda worker: worker.signal(signal.SIGQUIT)),
            (prefork, lambda worker: os.killpg(worker.pid, signal.SIGTERM)),
        ],
        start=1,
    ):
        worker = fleet.start_worker(*flags, **ONLY)
        log.wait_for("began", count)
        stop(worker)
        worker.wait(8)
        assert "NotImplementedError" not in worker.output()
    fleet.start_worker(**ONLY)
    assert result.result(PATIENCE) == ["moved"]


def test_pid_1_hears_sigterm_while_it_imports(fleet, tmp_path):
    as_pid_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*as_pid_1, "true"], capture_output=True).returncode:
        pytest.skip("This system does not allow a PID namespace.")
    (tmp_path / "slow.py").write_text("import os, time\nos.kill(1, 15) if os.getpid() == 1 else 0\ntime.sleep(600)")
    with Process() as process:
        process.launch(
            [*as_pid_1, sys.executable, "-m", "celery", "-A", "workers", "worker", "-I", "slow"], cwd=tmp_path
        )
        assert process.wait() == 0
