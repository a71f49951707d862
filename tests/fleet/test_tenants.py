"""Limits with keys and costs, and runs that take turns as one."""

import itertools
import random
import time
import uuid

import pytest

from funcgraph_dist import Limit, entrypoint, task
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.redis import commands
from tests.cli.test_cli import as_json
from tests.flows import tenants
from tests.harness import PATIENCE, new_thread, wait_for


def limit(**options):
    return {"name": uuid.uuid4().hex, **options}


def call(task, limits, log, line, cost=1, tenant=None):
    return task, limits, log, line, cost, tenant


def queued(*calls, **configurable):
    config = new_thread()
    config["configurable"] |= configurable
    run = tenants.fan.start(calls, config)
    next(run.stream("custom"))
    return run


def peak(log, weights):
    changes = (int(f"{line[0]}1") * weights.get(line[1:], 0) for line in log.lines())
    return max(itertools.accumulate(changes))


def test_each_key_has_the_limit_to_itself_and_leaves_nothing_behind(distributed, log):
    each, names = limit(concurrency=2, keyed=True), ["ann", "zoë\n{\ud800", "x" * 500 + "1", "x" * 500 + "2"]
    calls = [call("busy", [each], log, str(at), tenant=name) for at, name in enumerate(names)] * 4
    for run in [tenants.fan.start(calls, new_thread()) for _ in range(2)]:
        run.result(PATIENCE)
    assert [peak(log, {str(at): 1}) for at in range(4)] == [2] * 4
    assert peak(log, dict.fromkeys("0123", 1)) > 4
    client = distributed.redis.client
    assert not client.keys(f"*{each['name']}*")
    assert not [name for key in client.keys("*:limits") for name in client.hkeys(key) if each["name"].encode() in name]


def test_a_key_of_a_rate_leaves_nothing_once_its_window_has_passed(fleet, log):
    fleet.start_worker(include=["tests.flows.tenants"])
    each = limit(rate=2, per=0.2, keyed=True)
    queued(*[call("note", [each], log, "x", tenant=n % 3) for n in range(9)]).result(PATIENCE)
    client = fleet.redis.client
    wait_for(lambda: not client.keys(f"*{each['name']}*") and not client.keys("*:limits"), what="the keys to go")
    assert not [timer for key in client.keys("*:timers") for timer in client.zrange(key, 0, -1) if b"limit" in timer]


def test_a_blocked_key_holds_up_no_other_and_is_named(distributed, log):
    each = limit(concurrency=1, keyed=True)
    run = queued(
        call("hold", [each], log, "first", tenant="ann"),
        call("hold", [each], log, "second", tenant="ann"),
        call("hold", [each], log, "other", tenant="bob"),
    )
    log.wait_for("other")
    log.wait_for("first")
    assert not log.count("second")
    assert as_json("show", run.id)["calls"][1]["waiting_for"] == (
        f"a permit of the Limit {each['name']!r} for the key 'ann' (1 of 1 in use: 1 by hold in run {run.id})"
    )
    run.cancel()


def test_a_call_takes_all_its_limits_or_none(mode, log):
    first, second = limit(concurrency=1), limit(concurrency=5, costly=True)
    holder = queued(call("hold", [first], log, "held"))
    log.wait_for("held")
    both = queued(call("note", [second, first], log, "both", cost=5))
    assert queued(call("note", [second], log, "one", cost=5)).result(PATIENCE) == ["one"]
    log.add("free held")
    assert (both.result(PATIENCE), holder.result(PATIENCE)) == (["both"], [None])


def test_costs_count_against_a_concurrency(mode, log):
    memory, chance = limit(concurrency=10, costly=True), random.Random(1)
    calls = [call("busy", [memory], log, str(cost), cost) for cost in chance.choices([0, 1, 3, 7, 10], k=30)]
    for run in [tenants.fan.start(calls[at::3], new_thread()) for at in range(3)]:
        run.result(PATIENCE)
    assert peak(log, {str(cost): cost for cost in range(11)}) == 10


def test_costs_count_against_a_rate(mode, log):
    tokens, began = limit(rate=100, per=0.25, costly=True), time.monotonic()
    queued(*[call("note", [tokens], log, "x", 39.5)] * 8).result(PATIENCE)
    assert time.monotonic() - began >= 3 * 0.25  # Two fit in a window.


@pytest.mark.parametrize("numbers", [{"concurrency": 4}, {"rate": 8, "per": 0.1}], ids=["concurrency", "rate"])
def test_a_costly_call_is_not_starved_by_cheap_ones(distributed, log, numbers):
    shared = limit(costly=True, **numbers)
    cheap = [queued(*[call("busy", [shared], log, "cheap")] * 500) for _ in range(2)]
    queued(call("note", [shared], log, "costly", max(numbers.values()))).result(PATIENCE)
    assert log.count("+cheap") < 500
    for run in cheap:
        run.cancel()


def test_a_costly_call_that_is_cancelled_gives_up_its_claim(distributed, log):
    shared = limit(concurrency=4, costly=True)
    holder = queued(call("hold", [shared], log, "held"))
    log.wait_for("held")
    costly, cheap = queued(call("note", [shared], log, "costly", 4)), queued(call("note", [shared], log, "cheap"))
    assert "after a call of note that costs 4" in as_json("show", cheap.id)["calls"][0]["waiting_for"]
    costly.cancel()
    assert cheap.result(PATIENCE) == ["cheap"]
    holder.cancel()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cost": lambda *_: 101}, ValueError, "costs 101, and the Limit 'odd' allows 100"),
        ({"cost": lambda *_: float("inf")}, ValueError, "could never start"),
        ({"cost": lambda *_: -1}, ValueError, "returned -1"),
        ({"cost": lambda *_: float("nan")}, ValueError, "returned nan"),
        ({"cost": lambda *_: "3"}, ValueError, "returned a str"),
        ({"key": lambda *_: object()}, TypeError, "returned a object"),
        ({"key": lambda: 1}, TypeError, "Raised by the key of the Limit 'odd'"),
    ],
)
def test_a_call_with_a_bad_key_or_cost_fails_at_once(embedded, log, options, error, message):
    limited = tenants.note.with_options(limit=Limit("odd", rate=100, **options))
    with pytest.raises(error, match=message):
        entrypoint()(lambda _: limited(log, "ran").result()).invoke(0)
    assert not log.lines()


def test_one_limit_cannot_be_given_twice():
    with pytest.raises(ValueError, match="two limits named 'a'"):
        task(limit=[Limit("a", rate=1), Limit("a", concurrency=1)])(print)


@pytest.mark.parametrize("keyed", [False, True], ids=["one lane", "a lane for each run"])
def test_runs_that_share_a_fairness_key_take_turns_as_one(distributed, log, keyed):
    one = limit(concurrency=1)
    holder = queued(call("hold", [one], log, "held"))
    log.wait_for("held")
    limits = [one, limit(concurrency=9, keyed=keyed)]
    large = [queued(*[call("note", limits, log, "large", tenant=n)] * 5, fairness_key="large") for n in range(10)]
    small = queued(*[call("note", limits, log, "small", tenant="small")] * 5, fairness_key=7)
    log.add("free held")
    for run in [holder, small, *large]:
        run.result(PATIENCE)
    assert log.lines()[2:13].count("small") == 5


def test_a_queues_oldest_age_outlives_a_worker(fleet, log):
    run = tenants.fan.stream([call("hold", [], log, "held")], new_thread(), stream_mode="custom")
    next(run)

    def oldest():
        return next((each["oldest_ms"] for each in as_json("workers")["queues"] if each["depth"]), 0)

    wait_for(lambda: oldest() > 2000, what="the call to age")
    before = oldest()
    worker = fleet.start_worker(include=["tests.flows.tenants"])
    log.wait_for("held")
    worker.kill()
    assert wait_for(oldest, what="the call to be put back") > before
    run.close()


def test_a_costly_call_keeps_its_claim_when_its_lane_is_looked_at_again(distributed, log):
    shared = limit(concurrency=4, costly=True)
    holder = queued(call("hold", [shared], log, "held"))
    log.wait_for("held")
    costly = queued(call("note", [shared], log, "costly", 4))
    cheap = queued(call("busy", [shared], log, "cheap"))
    (waiting,) = as_json("show", costly.id)["calls"]
    namespace.current().home.ask(commands.audit_call(call_id=f"{costly.id}-{waiting['id']}"))
    log.add("free held")
    for run in (holder, costly, cheap):
        run.result(PATIENCE)
    assert log.lines() == ["held", "free held", "costly", "+cheap", "-cheap"]


def test_a_call_under_two_busy_limits_is_not_starved(distributed, log):
    first, second = limit(concurrency=1), limit(concurrency=1)
    others = [queued(*[call("busy", [each], log, "other")] * 300) for each in (first, second)]
    queued(call("note", [first, second], log, "both")).result(PATIENCE)
    assert log.count("+other") < 300
    for run in others:
        run.cancel()


def test_each_call_is_held_to_its_own_period(mode, log):
    slow = limit(rate=2, per=3600)
    quick, began = slow | {"rate": 3, "per": 0.1}, time.monotonic()
    waiting = queued(*[call("note", [slow], log, "slow")] * 3)
    log.wait_for("slow", 2)
    queued(*[call("note", [quick], log, "quick")] * 10).result(PATIENCE)
    assert time.monotonic() - began >= 0.3
    assert log.count("slow") == 2
    waiting.cancel()
