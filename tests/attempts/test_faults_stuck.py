"""Workers that are alive but cannot get round to their jobs, and slots that nothing is using."""

import json
import sys
import time

import psutil
import pytest

from funcgraph_dist import entrypoint
from tests.flows import faults
from tests.flows.faults import later, outcomes, worker_of
from tests.harness import PATIENCE, Process, new_thread, wait_for


def funcgraph(*args):
    with Process() as command:
        command.launch([sys.executable, "-m", "funcgraph_dist.cli", *args])
        command.wait()
        return command.output()


@pytest.mark.fleet(lease_seconds=3)
@pytest.mark.parametrize(
    ("hog", "echo"), [(faults.hold_the_gil, faults.echo), (faults.block_the_loop, faults.async_echo)]
)
def test_a_stuck_worker_gives_up_the_jobs_it_has_not_begun(fleet, log, hog, echo, caplog):
    faults.start_two_workers(fleet)
    thread = new_thread()
    later(faults.durable_outcomes.invoke, [(hog.__name__, log, 600)], thread)
    log.wait_for("gil")
    began = time.monotonic()
    assert outcomes.invoke([(echo, number) for number in range(20)]) == list(range(20))
    assert time.monotonic() - began < 1.5 * fleet.lease_seconds

    stuck = worker_of(fleet, log, "gil")
    assert {each["name"] for each in json.loads(funcgraph("workers", "--json"))["workers"] if each["stuck"]} == {
        stuck.name
    }
    assert "which is stuck" in funcgraph("show", thread["configurable"]["thread_id"])
    wait_for(lambda: f"The worker {stuck.name!r} is stuck" in caplog.text)
    assert log.count("gil") == 1


@pytest.mark.parametrize(
    ("hog", "echo"), [(faults.hold_the_gil, faults.step), (faults.block_the_loop, faults.async_step)]
)
def test_a_worker_that_recovers_takes_jobs_again_and_runs_each_once(fleet, log, hog, echo):
    worker = faults.start_worker(fleet)

    @entrypoint()
    def flow(_):
        long = hog(log, 2)
        log.wait_for("gil")
        return [each.result() for each in [long, *(echo(log, name) for name in "abc")]]

    assert flow.invoke(0) == ["gil", "a", "b", "c"]
    assert [log.count(name) for name in ("gil", "a", "b", "c")] == [1, 1, 1, 1]
    wait_for(lambda: not worker.record().get("stuck"))


def test_a_started_runs_retry_delay_holds_no_slot(fleet, log):
    faults.start_worker(fleet, "-c", "1")
    faults.retried_in_an_hour.start(log, new_thread())
    log.wait_for("tried")
    assert later(outcomes.invoke, [(faults.echo, 1)]).result(PATIENCE) == [1]


def test_a_worker_does_not_keep_the_contexts_of_finished_runs(fleet):
    worker = psutil.Process(faults.start_worker(fleet).pid)
    flow = entrypoint()(lambda _: faults.size_of_context().result())
    flow.invoke(0, context="x")
    before = worker.memory_info().rss
    for number in range(100):
        assert flow.invoke(0, context=str(number % 10) * 2**21) == 2**21
    assert worker.memory_info().rss - before < 100 * 2**20


@pytest.mark.parametrize(
    "sleeper", [faults.naps, faults.async_naps, faults.waits_for_a_nap, faults.waits_for_a_local_nap]
)
def test_sigterm_hands_back_tasks_that_only_wait_for_a_long_sleep(fleet, log, sleeper):
    worker = faults.start_worker(fleet)
    run = later(outcomes.invoke, [(sleeper, log, 5)])
    log.wait_for("before")
    assert worker.terminate() == 0
    assert not run.done()
    faults.start_worker(fleet)
    assert run.result(PATIENCE) == ["after"]
    assert (log.count("before"), log.count("after")) == (1, 1)


def test_sigterm_hands_back_a_task_whose_child_sleeps_on_another_worker(fleet, log):
    worker = faults.start_worker(fleet)
    faults.start_worker(fleet, "-Q", "slow")
    run = later(outcomes.invoke, [(faults.waits_for_a_distant_nap, log, 5)])
    log.wait_for("before")
    assert worker.terminate() == 0
    assert not run.done()
    faults.start_worker(fleet)
    assert run.result(PATIENCE) == ["after"]
