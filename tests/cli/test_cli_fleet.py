"""`workers`, `doctor` and `dev`, which need servers of their own."""

import json
import signal
import sys

import psutil
import pytest

from funcgraph_dist import configure
from tests.cli.test_cli import as_json, funcgraph
from tests.conftest import EMBEDDED
from tests.flows import cli as flows
from tests.harness import Process, is_alive, new_thread, run_python, wait_for

APP = """
from funcgraph_dist import RedisSaver, entrypoint, task

@task
def greet():
    return "one"

@entrypoint(checkpointer=RedisSaver())
def flow(_):
    return greet().result()
"""
ON_ANOTHER_QUEUE = """
import sys
sys.path.append(sys.argv[1])
from app import entrypoint, greet

print(entrypoint()(lambda _: greet.with_options(queue="gpu")().result()).invoke(0))
"""


def findings(code):
    return {each["check"]: (each["level"], each["message"]) for each in as_json("doctor", code=code)["findings"]}


@pytest.mark.fleet("--maxmemory-policy", "allkeys-lru", "--appendonly", "no")
def test_doctor_names_each_fix_for_redis(fleet):
    found = findings(1)
    assert found["redis"][0] == "problem"
    assert "set maxmemory-policy noeviction" in found["redis"][1]
    assert found["persistence"] == ("warning", "A restart would lose recent results, or all. Set appendonly yes.")
    assert "celery -A workers worker" in found["workers"][1]

    fleet.redis.client.set("{funcgraph}:format", 99)
    assert findings(1)["versions"][1].startswith("Redis holds storage format 99")

    fleet.redis.stop()
    assert f"Cannot use Redis at {fleet.redis.url}" in funcgraph("doctor", code=6).stderr


@pytest.mark.fleet("--appendonly", "yes", lease_seconds=2)
def test_workers_queues_and_version_skew(fleet, log):
    runs = [flows.held.start(log.path, new_thread()) for _ in range(2)]
    (queue,) = as_json("workers")["queues"]
    assert (queue["name"], queue["depth"], queue["workers"]) == ("celery", 2, [])
    assert queue["oldest_task"] == "tests.flows.cli.held"
    wait_for(lambda: as_json("workers")["queues"][0]["oldest_ms"] > queue["oldest_ms"])
    assert "the queue 'celery', which has none" in as_json("show", runs[0].id)["waiting_for"][0]

    worker = fleet.start_worker("-c", "1", include=["tests.flows.cli"])
    log.wait_for("held")
    full = "a free slot on the queue 'celery' (1 of 1 busy)"
    assert full in " ".join(reason for run in runs for reason in as_json("show", run.id)["waiting_for"])
    (shown,) = as_json("workers", "--name", worker.name)["workers"]
    assert (shown["pid"], shown["queues"], shown["busy"]["sync"]) == (worker.pid, ["celery"], 1)
    assert "tests.flows.cli.hold" in shown["tasks"]
    assert {level for level, _ in findings(0).values()} == {"ok"}

    record = worker.record()
    record["worker"]["version"] = "0.0.1"
    fleet.redis.client.hset("{funcgraph}:processes", record["id"], json.dumps(record))
    assert f"{worker.name} has 0.0.1" in findings(0)["versions"][1]

    # Closing this process's link leaves nobody to reap the worker, so its silence alone must show.
    configure(**EMBEDDED)
    configure(**fleet.settings)
    worker.freeze()
    wait_for(lambda: not as_json("workers")["workers"][0]["live"])
    funcgraph("workers", "--name", worker.name, code=4)
    assert "has missed its lease" in " ".join(funcgraph("show", run.id).stdout for run in runs)


@pytest.mark.fleet(lease_seconds=10)
def test_show_says_when_a_worker_has_too_many_waiting_attempts(fleet, thread):
    fleet.start_worker(include=["tests.flows.cli"])
    run = flows.crowd.start(400, thread)
    reason = "waiting for room on a worker: too many attempts of needs_unserved are waiting"
    wait_for(lambda: reason in " ".join(as_json("show", run.id, "--limit", 1)["waiting_for"]))


@pytest.mark.fleet(lease_seconds=0.5)
def test_a_run_whose_coordinator_was_killed_says_so(fleet, thread, log):
    name = thread["configurable"]["thread_id"]
    with Process() as run:
        command = ["run", "tests.flows.cli:held", json.dumps(log.path), "--thread", name]
        run.launch([sys.executable, "-m", "funcgraph_dist.cli", *command])
        run.wait_until(lambda: as_json("workers")["queues"], "its call was queued")
    # Nobody is left to reap it, until listing runs makes this process one of the fleet.
    wait_for(lambda: "the process that invoked it, which has missed" in as_json("show", name)["waiting_for"][0])
    wait_for(lambda: as_json("runs", "--status", "abandoned")["runs"])
    assert as_json("show", name)["waiting_for"] == ["a retry: the process that invoked it is gone"]


def test_dev_reloads_its_worker_and_ctrl_c_stops_everything(embedded):
    command = [sys.executable, "-m", "funcgraph_dist.cli", "dev", "app", "--port", "0", "--json"]
    with Process() as dev, Process() as second:
        (app := dev.folder / "app.py").write_text(APP)
        (dev.folder / "workers.py").write_text("crew = ['Ann', 'Bo']")
        with (printed := dev.folder / "stdout").open("wb") as stdout:
            dev.launch(command, {"FUNCGRAPH_REDIS_URL": None}, stdout=stdout)
        dev.wait_until(lambda: printed.read_text().endswith("\n"), "it printed its addresses")
        configure(redis_url=(url := json.loads(printed.read_text())["redis_url"]))

        def tasks():
            return [task for worker in as_json("workers")["workers"] for task in worker["tasks"]]

        try:
            dev.wait_until(lambda: "app.greet" in tasks(), "the worker was up")
            assert run_python(ON_ANOTHER_QUEUE, dev.folder, env={"FUNCGRAPH_REDIS_URL": url}) == "one\n"
            app.write_text("this is not Python")
            dev.wait_until(lambda: "It starts again at the next edit" in dev.output(), "the worker failed")
            app.write_text(APP.replace("greet", "hello"))
            dev.wait_until(lambda: "app.hello" in tasks(), "the worker was reloaded")
        finally:
            configure(**EMBEDDED)

        second.launch(command, cwd=dev.folder)
        assert second.wait() == 5, second.output()
        children = psutil.Process(dev.pid).children(recursive=True)
        assert len(children) >= 2
        dev.signal(signal.SIGINT)
        assert dev.wait() == 0, dev.output()

        def have_ended():
            return not any(map(is_alive, children))

        wait_for(have_ended)
