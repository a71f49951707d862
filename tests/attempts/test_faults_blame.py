"""Which call is blamed when workers die, and what happens to the others."""

import contextlib
import signal
import threading

import pytest

from funcgraph_dist import WorkerLostError
from tests.flows import faults
from tests.flows.faults import later, outcomes, step
from tests.harness import PATIENCE, new_thread, wait_for

pytestmark = pytest.mark.fleet(lease_seconds=5)


@contextlib.contextmanager
def supervised(fleet, *args):
    """Keeps one worker up, and gives the list of those that have died."""
    dead, over = [], threading.Event()

    def supervise():
        while not over.is_set():
            worker = faults.start_worker(fleet, *args, wait=False)
            wait_for(lambda: over.is_set() or not worker.alive, timeout=80)  # noqa: B023
            if not worker.alive:
                dead.append(worker)

    supervisor = later(supervise)
    try:
        yield dead
    finally:
        over.set()
        supervisor.result(PATIENCE)


def test_only_the_calls_that_kill_are_blamed(fleet, log):
    calls = [(faults.convert, log, number, number in (1, 5)) for number in range(8)]
    with supervised(fleet, "-c", "4"):
        results = outcomes.invoke(calls)
    lost = [number for number, result in enumerate(results) if isinstance(result, WorkerLostError)]
    assert lost == [1, 5]
    assert [result for result in results if isinstance(result, int)] == [0, 2, 3, 4, 6, 7]


def test_suspects_are_narrowed_down_by_halves(fleet, log):
    calls = [(faults.convert, log, number, number == 0) for number in range(16)]
    with supervised(fleet):
        first, *others = outcomes.invoke(calls)
    assert isinstance(first, WorkerLostError)
    assert others == list(range(1, 16))
    assert log.count("convert 0") <= 3 + 4


def test_calls_that_lived_through_two_deaths_still_run_side_by_side(fleet, log):
    run = later(outcomes.invoke, [(step, log, "crowd", "go")] * 20)
    for deaths in (1, 2):
        worker = faults.start_worker(fleet)
        log.wait_for("crowd", 20 * deaths)
        worker.kill()
    faults.start_worker(fleet)
    log.wait_for("crowd", 50)
    log.add("go")
    assert run.result(PATIENCE) == ["crowd"] * 20


@pytest.mark.parametrize("local", [False, True])
def test_a_nested_call_that_kills_is_blamed_and_those_that_wait_for_it_are_not(fleet, log, local):
    run = faults.survives_a_killer.start((log, local), new_thread())
    with supervised(fleet, "-c", "1") as dead:
        assert run.result(60) == "WorkerLostError"
    assert log.count("poison") == len(dead) == 3


@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_a_worker_that_was_told_to_stop_blames_nobody_when_it_is_killed(fleet, log, holds_the_gil):
    run = later(outcomes.invoke, [(faults.ends_at_its_fourth_start, log, holds_the_gil)])
    for starts in (1, 2, 3):
        worker = faults.start_worker(fleet, wait=False)
        log.wait_for("long", starts)
        worker.signal(signal.SIGTERM)
        wait_for(lambda: worker.record().get("stopping"), what="Redis to hear of the signal")  # noqa: B023
        worker.kill()
    faults.start_worker(fleet, wait=False)
    assert run.result(PATIENCE) == ["ended"]


def test_a_suspect_gets_its_turn_on_a_worker_that_is_never_idle(fleet, log):
    run = later(outcomes.invoke, [(faults.rare, log, name) for name in "ab"])
    for deaths in (1, 2):
        worker = faults.start_worker(fleet, "-Q", "rare")
        for name in "ab":
            log.wait_for(name, deaths)
        worker.kill()
    log.add("go")
    worker = faults.start_worker(fleet, "-c", "4")
    busy = [faults.keeps_busy.start(log, new_thread()) for _ in range(2)]
    log.wait_for("busy", 8)
    faults.serve_also(worker, "rare")
    assert run.result(PATIENCE) == ["a", "b"]
    log.add("enough")
    assert [each.result(PATIENCE) for each in busy] == [None, None]


@pytest.mark.parametrize("waits_for", ["a sleep", "a child"])
def test_a_branch_that_kills_while_another_waits_is_blamed(fleet, log, waits_for):
    with supervised(fleet) as dead:
        (lost,) = later(outcomes.invoke, [(faults.kills_beside_a_wait, log, waits_for)]).result(60)
    assert isinstance(lost, WorkerLostError)
    assert "kills_beside_a_wait" in str(lost)
    assert len(dead) <= 6


@pytest.mark.fleet(lease_seconds=1)
def test_an_innocent_long_call_keeps_others_away_only_for_a_while(fleet, log):
    run = later(outcomes.invoke, [(step, log, "long", "go")] * 2)
    for deaths in (1, 2):
        worker = faults.start_worker(fleet)
        log.wait_for("long", 2 * deaths)
        worker.kill()
    faults.start_worker(fleet)
    log.wait_for("long", 5)
    assert later(outcomes.invoke, [(faults.echo, 1)]).result(PATIENCE) == [1]
    log.add("go")
    assert run.result(PATIENCE) == ["long", "long"]
