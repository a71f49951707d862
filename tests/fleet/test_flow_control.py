"""Queues, priority, limits and fairness."""

import itertools
import time

import pytest

from funcgraph_dist import Limit, RunCancelledError, task
from tests.flows.flow_control import PACED, fan
from tests.harness import PATIENCE, new_thread, wait_for

ONLY_THESE = {"include": ["tests.flows.flow_control"]}


def queued(*calls, **config):
    """Start a run, and return it once Redis has all its calls."""
    run = fan.start(calls, new_thread() | config)
    next(run.stream("custom"))
    return run


def invoked(*calls):
    """Likewise for a run whose body needs no slot. Read the stream to finish it."""
    stream = fan.stream(calls, new_thread(), stream_mode="custom")
    next(stream)
    return stream


def finish(*runs):
    return [run.result(PATIENCE) for run in runs]


def peak(log):
    return max(itertools.accumulate({"+": 1, "-": -1}[line] for line in log.lines()))


@pytest.fixture
def blocked(distributed, log):
    """A run that keeps the only permit of the limit "one" until the test logs "go"."""
    run = queued(("one hold", log))
    log.wait_for("held")
    yield run
    run.cancel()


def test_concurrency_holds_across_tasks_runs_and_workers(mode, log):
    calls = [(name, log) for name in ("three busy", "three abusy", "three local")] * 4
    finish(*[fan.start(calls, new_thread()) for _ in range(3)])
    assert (peak(log), log.count("+")) == (3, 36)


@pytest.mark.parametrize(("most", "expected"), [(2, 2), (5, 3)])
def test_the_tighter_of_a_limit_and_max_concurrency_holds(distributed, log, most, expected):
    finish(queued(*[("three busy", log)] * 12, max_concurrency=most))
    assert peak(log) == expected


def test_a_rate_counts_retries(mode, log, thread):
    began = time.monotonic()
    fan.invoke([("paced", log, number) for number in range(7)], thread)
    assert len(log.lines()) == 14
    assert time.monotonic() - began >= 3 * PACED.per  # 14 attempts span four windows, and 7 only two


@pytest.mark.parametrize("config", [{}, {"max_concurrency": 1}], ids=["alone", "max_concurrency"])
def test_parents_and_children_share_one_permit(mode, log, config):
    assert finish(queued(("one parent", log, 2), ("one aparent", log, 1), **config)) == [[2, 1]]
    assert peak(log) == 1


def test_a_parent_that_stopped_waiting_can_wait_again(distributed, log):
    run = queued(("one impatient", log))
    try:
        wait_for(lambda: distributed.redis.client.keys("*:lane:*one note*"), what="the second child to be queued")
        log.add("go")
        assert run.result(PATIENCE / 3) == ["second"]
    finally:
        run.cancel()


def test_waiting_calls_hold_no_slot_and_cancelled_ones_never_start(blocked, log):
    waiting = queued(*[("one note", log, "never")] * 200)
    assert finish(queued(("note", log, "free"))) == [["free"]]
    waiting.cancel()
    log.add("go")
    finish(queued(("one note", log, "next")))
    assert log.lines() == ["held", "free", "go", "next"]


def test_a_cancelled_call_keeps_its_permit_until_it_returns(distributed, log):
    first = queued(("one stubborn", log))
    log.wait_for("held")
    first.cancel()
    second = queued(("one note", log, "second"))
    finish(queued(("note", log, "go")), second)
    assert log.lines() == ["held", "go", "second"]


def test_a_cache_hit_needs_no_permit(distributed, log):
    finish(queued(("one cached", log, "once")))
    holder = queued(("one hold", log))
    log.wait_for("held")
    assert finish(queued(("one cached", log, "once"))) == [["once"]]
    holder.cancel()
    assert log.count("once") == 1


def test_a_call_that_joined_a_cancelled_one_takes_its_place(blocked, log):
    leader, joiner = queued(("one cached", log, "once")), queued(("one cached", log, "once"))
    leader.cancel()
    log.add("go")
    assert (finish(joiner), log.count("once")) == ([["once"]], 1)
    with pytest.raises(RunCancelledError):
        leader.result()


@pytest.mark.parametrize(
    ("many", "few"),
    [("one note", "one note"), ("one note", "one other"), ("one note", "one anote"), ("one anote", "one note")],
)
def test_a_limit_is_shared_fairly(blocked, log, many, few):
    big = queued(*[(many, log, "big")] * 40)
    finish(queued(*[("note", log, "unlimited")] * 60))  # moves the queue on, while the limited calls stand still
    small = queued((few, log, "small"))
    log.add("go")
    finish(big, small)
    assert log.lines().index("small") - log.lines().index("go") <= 4


def test_priority_decides_who_gets_a_permit(blocked, log):
    run = queued(*[("one note", log, "plain")] * 3, *[("one urgent", log, "urgent")] * 3)
    log.add("go")
    finish(run)
    assert log.lines()[2:] == ["urgent"] * 3 + ["plain"] * 3


def test_embedded_mode_serves_every_queue(embedded, log):
    assert finish(queued(("note", log, "plain"), ("gpu", log, "gpu"))) == [["plain", "gpu"]]


def test_queues_priority_and_fairness_on_one_slot(fleet, log):
    fleet.start_worker("-c", "1", **ONLY_THESE)
    streams = [invoked(("hold", log))]
    log.wait_for("held")
    streams.append(invoked(("idle", log, "idle"), *[("note", log, number) for number in range(300)]))
    streams.append(invoked(("note", log, "small"), ("urgent", log, "urgent"), ("gpu", log, "gpu")))
    log.add("go")
    log.wait_for("idle")
    lines = log.lines()[2:]
    assert (lines[0], lines[-1], lines.index("small") <= 3) == ("urgent", "idle", True)
    assert [line for line in lines if line.isdigit()] == [str(number) for number in range(300)]
    assert "gpu" not in lines
    fleet.start_worker("-Q", "gpu", **ONLY_THESE)
    assert [list(stream) for stream in streams] == [[]] * 3
    assert log.count("gpu") == 1


def test_urgent_calls_do_not_put_a_small_run_behind_the_backlog_that_they_overtook(fleet, log):
    fleet.start_worker("-c", "1", **ONLY_THESE)
    big = invoked(*[("urgent", log, "urgent")] * 100, ("early hold", log), *[("note", log, "big")] * 50)
    log.wait_for("held")
    small = invoked(("other", log, "small"))
    log.add("go")
    assert [list(big), list(small)] == [[], []]
    assert log.lines().index("small") - log.lines().index("go") <= 3


@pytest.mark.fleet(lease_seconds=2)
def test_a_dead_workers_permit_comes_back(fleet, log):
    worker = fleet.start_worker(**ONLY_THESE)
    run = queued(("one hold", log), ("one hold", log))
    log.wait_for("held")
    worker.kill()
    log.add("go")
    fleet.start_worker(**ONLY_THESE)
    finish(run)
    assert log.count("held") == 3
    wait_for(lambda: not fleet.redis.client.exists("{funcgraph}:gates"))


@pytest.mark.parametrize(
    "bad",
    [
        {},
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"rate": -1},
        {"rate": True},
        {"rate": 1, "per": 0},
        {"rate": 1, "per": "1"},
    ],
)
def test_a_bad_limit_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="Limit"):
        Limit("vendor", **bad)


@pytest.mark.parametrize(
    "bad", [{"queue": ""}, {"queue": "a,b"}, {"queue": 1}, {"priority": 101}, {"priority": "high"}, {"limit": 3}]
)
def test_a_bad_option_is_refused_at_declaration(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        task(**bad)(lambda: None)
