"""The rarer flags, signals and control commands, and the pools that run in the worker's own process."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from funcgraph_dist import RunCancelledError, entrypoint
from tests.fleet.test_stopping import order, run
from tests.flows import faults
from tests.harness import PATIENCE, Process, run_python, wait_for
from workers import app

CELERY = Path(sys.executable).with_name("celery")
WORKER = [CELERY, "-A", "workers", "worker", "--without-mingle", "-I", "tests.flows.faults"]
PLAIN = """
import os
from celery import signals
from tests.harness import Log
from workers import app

log = Log(os.environ["LOG"])

@app.task
def hold(name):
    log.add(name)
    log.wait_for("go")
    log.add(f"{name} ended")

signals.task_revoked.connect(lambda request, **_: log.add(f"revoked {request.id}"), weak=False)
signals.heartbeat_sent.connect(lambda **_: log.add("heartbeat"), weak=False)
"""


@pytest.mark.fleet(lease_seconds=10)
def test_revoking_and_inspecting(fleet, log, tmp_path):
    (tmp_path / "plain.py").write_text(PLAIN)
    options = {"include": ["plain", "tests.flows.faults"], "cwd": tmp_path, "env": {"LOG": log.path}}
    worker = fleet.start_worker("-c", "1", "--heartbeat-interval", "1", **options)
    first, second = (app.send_task("plain.hold", [name]) for name in "ab")
    log.wait_for("a")
    assert "ok" in order("pool_grow", n=1)
    log.wait_for("b")
    second.revoke(terminate=True)
    log.wait_for(f"revoked {second.id}")
    assert second.state == "REVOKED"

    assert "ok" in order("revoke_by_stamped_headers", headers={"batch": "old"})
    stamped = app.signature("plain.hold", ["stamped"])
    stamped.stamp(batch="old")
    log.wait_for(f"revoked {stamped.delay().id}")

    @entrypoint()
    def flow(_):
        call = faults.step(log, "call", "go")
        log.wait_for("call")
        call_id = call.async_result.id
        assert order("query_task", ids=[call_id])[call_id][0] == "active"
        call.async_result.revoke(terminate=True)
        assert isinstance(call.exception(), RunCancelledError)
        return call_id

    call_id = flow.invoke(0)
    log.add("go")
    log.wait_for("b ended")
    first.get(PATIENCE)
    assert (log.count(f"revoked {call_id}"), log.count("stamped")) == (0, 0)

    log.wait_for("heartbeat")
    assert order("heartbeat") is None
    assert "not supported" in order("election", id="one", topic="task")["error"]
    assert order("memsample")
    assert "rss" in order("memdump")
    assert worker.terminate() == 0
    assert second.state == "REVOKED"
    assert "Traceback" not in worker.output()


@pytest.mark.fleet(lease_seconds=10)
def test_solo_and_threads_run_only_tasks_that_call_no_tasks(fleet):
    only = {"include": ["tests.flows.faults"], "wait": False}
    workers = {pool: fleet.start_worker("-P", pool, "-Q", pool, **only) for pool in ("solo", "threads")}
    for pool, worker in workers.items():
        calls = (faults.process_id,), (faults.async_echo, 2), (faults.wait_for_child, 1)
        pid, awaited, nested = run(*[(task.with_options(queue=pool), *args) for task, *args in calls])
        assert (pid, awaited, "default pool" in str(nested)) == (worker.pid, 2, True)


@pytest.mark.fleet(lease_seconds=10)
def test_sighup_restarts_a_worker(fleet):
    with Process() as worker:
        worker.launch([*WORKER, "--without-heartbeat"], fleet.env)
        assert run((faults.process_id,)) == [worker.pid]
        worker.signal(signal.SIGHUP)
        worker.wait_until(lambda: worker.output().count("[queues]") == 2, "it had started again")
        assert run((faults.process_id,)) == [worker.pid]


@pytest.mark.fleet(lease_seconds=10)
def test_a_detached_worker_serves(fleet):
    flags = f"--detach --uid={os.getuid()} --gid={os.getgid()} --umask 63 --pidfile worker.pid -f worker.log"
    with Process() as parent:
        parent.launch([*WORKER, *flags.split()], fleet.env)
        assert parent.wait() == 0, parent.output()
        pid_file = parent.folder / "worker.pid"
        worker = psutil.Process(int(wait_for(lambda: pid_file.exists() and pid_file.read_text())))
        try:
            assert run((faults.process_id,)) == [worker.pid]
        finally:
            for each in [*worker.children(), worker]:
                each.kill()


def test_an_embedded_worker_refuses_a_call_from_worker_process_init():
    program = """
        from celery.signals import worker_process_init
        from funcgraph_dist import entrypoint, task
        from tests.flows.faults import echo

        @worker_process_init.connect
        def warm_up(**_):
            print(entrypoint()(lambda _: task(local=True)(lambda: "local")().result()).invoke(0))
            try:
                flow.invoke(0)
            except RuntimeError as error:
                print(error)

        flow = entrypoint()(lambda value: echo(value).result())
        print(flow.invoke("served"))
    """
    local, refusal, served = run_python(program, env={"FUNCGRAPH_REDIS_URL": "memory://"}).splitlines()
    assert (local, "worker_process_init called a task" in refusal, served) == ("local", True, "served")
