"""`sleep`: its deadline is recorded, and a started run gives up its worker for a long one."""

import time

import psutil
import pytest

from funcgraph_dist import Command, RunCancelledError, ThreadBusyError, list_runs, sleep
from tests.flows import runs as flows
from tests.harness import PATIENCE, new_thread, wait_for

LONG = 3.0  # a started run gives up its worker for a little over two seconds or more


def test_long_sleeps_wake_with_their_context_and_repeat_no_chunk(distributed, log):
    naps = [flow.start((log, LONG), new_thread(user="ada"), context=7) for flow in (flows.napping, flows.anapping)]
    nested = [flow.start(LONG, new_thread()) for flow in (flows.nested_nap, flows.anested_nap)]
    until = flows.nap_until.start(time.time() + LONG, new_thread())
    slow = flows.slow_to_unwind.start(LONG, new_thread())
    for run in naps:
        slept, settings = run.result(PATIENCE)
        assert (slept >= LONG - 0.001, settings) == (True, (7, "ada"))
        assert [chunk.data for chunk in run.stream("custom")] == ["before", "after"]
        assert [name for chunk in run.stream() for name in chunk.data][:-1] == ["clock", "clock", "read_settings"]
    assert [run.result(PATIENCE) for run in [*nested, slow]] == ["rested"] * 3
    assert [chunk.data for chunk in until.stream("custom")] == ["woken", "tidied"]
    assert log.count("body") >= 4


@pytest.mark.parametrize("flow", [flows.napping, flows.anapping], ids=["sync", "async"])
def test_a_short_sleep_keeps_the_body_running(mode, flow, log, thread):
    assert flow.invoke((log, 0.1), thread)[0] >= 0.099
    assert flow.start((log, 0.1), thread).result(PATIENCE)[0] >= 0.099
    assert log.count("body") == 2


def test_tasks_can_sleep(mode, thread):
    assert min(flows.napping_tasks.start(0.1, thread).result(PATIENCE)) >= 0.099


@pytest.mark.parametrize("flow", [flows.dormant, flows.nested_nap], ids=lambda flow: flow.name)
def test_a_sleeping_run_holds_its_thread_id_until_cancelled(mode, flow, thread):
    run = flow.start(3600, thread)
    wait_for(lambda: run.status == "sleeping")
    assert run.id in [each.id for each in list_runs(status="sleeping").runs]
    for input in (1, None):
        with pytest.raises(ThreadBusyError):
            flow.start(input, thread)
    run.cancel()
    with pytest.raises(RunCancelledError):
        run.result()
    assert flows.echo.invoke(1, thread) == 1


@pytest.mark.parametrize("nested", [False, True])
def test_a_sleep_does_not_hold_up_other_branches(distributed, nested, log, thread):
    run = flows.nap_beside_work.start((log, nested), thread)
    log.wait_for("three", timeout=PATIENCE / 3)
    if not nested:
        wait_for(lambda: run.status == "sleeping")
    run.cancel()


@pytest.mark.parametrize("nested", [False, True])
def test_a_timeout_around_a_sleep_still_fires(distributed, nested, thread):
    assert flows.nap_with_timeout.start(nested, thread).result(PATIENCE / 3) == "gave up"


def test_a_sleep_that_loses_a_race_does_not_delay_the_end(mode, log, thread):
    log.add("go")
    assert flows.deadline_race.start(log, thread).result(PATIENCE) is True


def test_a_deadline_passes_while_the_run_is_paused(distributed, thread):
    flows.cooling_off.invoke(0.2, thread)
    run_id = flows.cooling_off.attach(thread).id.encode()
    wait_for(lambda: not any(run_id in timer for timer in distributed.redis.client.zrange("{funcgraph}:timers", 0, -1)))
    assert flows.cooling_off.invoke(Command(resume="yes"), thread) is True


def test_a_cancelled_sleep_keeps_its_deadline(distributed, thread):
    def deadlines():
        timers = distributed.redis.client.zrange("{funcgraph}:timers", 0, -1, withscores=True)
        return [due for timer, due in timers if timer.startswith(f"call {run.id}".encode())]

    run = flows.dormant.start(3600, thread)
    first = wait_for(deadlines)
    run.cancel()
    wait_for(lambda: not deadlines())
    flows.dormant.start(None, thread)
    assert wait_for(deadlines) == first
    run.cancel()


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "1", None])
def test_a_bad_length_is_refused(embedded, seconds, thread):
    with pytest.raises((TypeError, ValueError), match="sleep"):
        flows.durable(lambda _: sleep(seconds)).invoke(1, thread)


def test_sleeping_and_paused_runs_hold_nothing_and_outlive_the_worker(fleet, log, thread):
    worker = fleet.start_worker("-c", "2", include=["tests.flows.runs"])
    threads = psutil.Process(worker.pid).num_threads()
    for seconds in [0, 3600] * 100:
        flows.dormant.start(seconds, new_thread())
    wait_for(lambda: not list_runs(status="running").runs)
    assert [len(list_runs(status=status, limit=200).runs) for status in ("sleeping", "paused")] == [100, 100]
    wait_for(lambda: not any(worker.record()["busy"].values()))
    assert not fleet.redis.client.keys("{funcgraph}:held:*")
    assert psutil.Process(worker.pid).num_threads() < threads + 100

    run = flows.napping.start((log, LONG), thread)
    wait_for(lambda: run.status == "sleeping")
    worker.kill()
    wait_for(lambda: run.status == "running")  # its deadline has passed, with no worker there
    fleet.start_worker(include=["tests.flows.runs"])
    assert run.result(PATIENCE)[0] >= LONG - 0.001
    assert log.count("body") == 2
