"""A worker is an ordinary Celery worker: signals, events, remote control, plain tasks and the stock pools all work."""

import os
import sys

import pytest

from funcgraph_dist import RunCancelledError, WorkerLostError, entrypoint
from tests.flows import faults
from tests.flows.faults import at_once, later, outcomes, step
from tests.harness import PATIENCE, Process, run_python

STEP = "tests.flows.faults.step"
PLAIN = """
import os
from celery import signals
from tests.harness import Log
from workers import app

@app.task
def divide(a, b):
    return a / b

def note(signal, sender, **facts):
    task = facts["request"] if signal is signals.task_received else sender
    Log(os.environ["SIGNALS"]).add(f"{signal.name} {task.name}")

for name in ("received", "prerun", "postrun", "success", "failure", "retry"):
    getattr(signals, f"task_{name}").connect(note)
"""


def use_plain_tasks():
    from celery import chord, group

    from workers import app

    def divide(*args):
        return app.signature("plain.divide", args)

    failure = divide(1, 0).delay().get(PATIENCE, propagate=False)
    chain = (divide(8, 2) | divide(2)).delay().get(PATIENCE)
    summed = chord([divide(1, 1), divide(4, 2)], app.signature("celery.accumulate")).delay().get(PATIENCE)
    return type(failure), chain, group(divide(n, 1) for n in range(3)).delay().get(PATIENCE), summed


def watch_events():
    from workers import app

    def show(event):
        print(event["type"], event.get("uuid"), event.get("name"))

    with app.connection() as connection:
        app.events.Receiver(connection, handlers={"*": show}).capture()


def inspect():
    from workers import app

    ask = app.control.inspect(limit=1, timeout=PATIENCE)
    return [next(iter(reply.values())) for reply in (ask.active(), ask.registered(), ask.stats())]


def celery(*args, env=None):
    with Process() as process:
        process.launch([sys.executable, "-m", "celery", "-A", "workers", *args], env)
        return process.wait(), process.output()


@pytest.mark.fleet(lease_seconds=10)
def test_signals_events_inspect_concurrency_and_plain_tasks(fleet, log, tmp_path, spawn):
    (tmp_path / "plain.py").write_text(PLAIN)
    watcher = spawn(watch_events)
    options = {"include": ["plain", "tests.flows.faults"], "cwd": tmp_path, "env": {"SIGNALS": log.path}}
    worker = fleet.start_worker("-E", "-c", "2", **options)
    assert f"transport:   {fleet.redis.url}" in worker.output()
    assert run_python(use_plain_tasks) == (ZeroDivisionError, 2, [0, 1, 2], [[1, 2]])
    watcher.wait_until(lambda: "worker-heartbeat" in watcher.stdout(), "it heard the worker")

    @entrypoint()
    def flow(_):
        calls = [step(log, name, "go") for name in "abc"]
        log.wait_for("a")
        log.wait_for("b")
        active, registered, stats = run_python(inspect)
        ids = [call.async_result.id for call in calls]
        assert sorted((each["name"], each["id"]) for each in active) == [(STEP, ids[0]), (STEP, ids[1])]
        assert {STEP, "plain.divide"} <= set(registered)
        assert (stats["pool"]["max-concurrency"], log.count("c")) == (2, 0)
        assert [call.async_result.state for call in calls] == ["STARTED", "STARTED", "PENDING"]
        log.add("go")
        assert [call.async_result.get(PATIENCE) for call in calls] == ["a", "b", "c"]
        failed, retried = faults.throw("SystemExit"), faults.retry_at_once(log)
        assert failed.exception() and retried.result() and faults.async_echo(1).result()
        return ids[0], failed.async_result.id, retried.async_result.id

    done, failed, retried = flow.invoke(0)
    for signal in ("received", "prerun", "success", "postrun"):
        log.wait_for(f"task_{signal} {STEP}", 3)
        log.wait_for(f"task_{signal} tests.flows.faults.async_echo")
    log.wait_for("task_failure tests.flows.faults.throw")
    log.wait_for("task_retry tests.flows.faults.retry_at_once")
    events = [
        f"received {done} {STEP}",
        f"started {done}",
        f"succeeded {done}",
        f"failed {failed}",
        f"retried {retried}",
    ]
    watcher.wait_until(lambda: all(f"task-{each}" in watcher.stdout() for each in events), "it saw every event")


@pytest.mark.fleet(lease_seconds=2)
def test_prefork_runs_leaf_tasks_and_outlives_its_children(fleet, log):
    worker = fleet.start_worker("-P", "prefork", "-c", "2")
    pid, awaited, nested, out_of_memory = later(
        outcomes.invoke,
        [(faults.process_id,), (faults.async_echo, 2), (faults.wait_for_child, 1), (faults.throw, "MemoryError")],
    ).result(PATIENCE)
    assert pid not in (worker.pid, os.getpid())
    assert awaited == 2
    assert isinstance(nested, RuntimeError)
    assert "default pool" in str(nested)
    assert isinstance(out_of_memory, MemoryError)

    neighbour = later(outcomes.invoke, [(step, log, "neighbour", "go")])
    log.wait_for("neighbour")
    (lost,) = later(outcomes.invoke, [(faults.kill_own_process, log)]).result(PATIENCE)
    assert isinstance(lost, WorkerLostError)
    assert log.count("poison") == 3
    worker.wait_until(lambda: "exited with" in worker.output(), "it logged the death")
    assert "Logging error" not in worker.output()

    fleet.redis.client.client_kill_filter(_type="normal")
    assert later(outcomes.invoke, [(faults.echo, n) for n in range(20)]).result(PATIENCE) == list(range(20))
    log.add("go")
    assert neighbour.result(PATIENCE) == ["neighbour"]
    assert log.count("neighbour") == 1
    assert worker.alive


def test_purge_cancels_the_calls_that_it_removes(fleet, log, thread):
    run = later(at_once.invoke, [(log, "a"), (log, "b")], thread)
    faults.wait_until_queued(fleet, 2)
    code, output = celery("purge", "-f")
    assert (code, "Purged 2 messages" in output) == (0, True), output
    with pytest.raises(RunCancelledError, match="celery purge"):
        run.result(PATIENCE)

    later(at_once.invoke, None, thread)  # resuming sends them again
    faults.wait_until_queued(fleet, 2)


@pytest.mark.parametrize("url", [None, "memory://"])
def test_a_worker_without_a_real_redis_exits_saying_so(url):
    code, output = celery("worker", env={"FUNCGRAPH_REDIS_URL": url})
    assert code != 0
    assert "A worker needs a real Redis. Set FUNCGRAPH_REDIS_URL" in output
    assert "Traceback" not in output
