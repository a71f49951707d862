"""A batched task is called with one item, and its function gets a list."""

import asyncio
import dataclasses

import pytest

from funcgraph_dist import (
    Batch,
    FuncgraphError,
    NodeTimeoutError,
    RedisCache,
    SerializationError,
    TimeoutPolicy,
    WorkerLostError,
    entrypoint,
    task,
)
from tests.flows import batches as flows
from tests.flows.batches import KINDS, batches, call_all, outcome
from tests.flows.faults import later, wait_until_queued
from tests.harness import PATIENCE, wait_for

each_kind = pytest.mark.parametrize("batched", KINDS.values(), ids=KINDS)
MODULES = ["tests.harness", flows.__name__]


@each_kind
def test_calls_of_several_runs_share_a_batch(mode, log, batched):
    runs = [later(call_all, batched, log, words) for words in ("ab", "c", "d")]
    assert [run.result(PATIENCE) for run in runs] == [["A", "B"], ["C"], ["D"]]
    assert batches(log) == [list("abcd")]


@each_kind
def test_a_batch_is_never_larger_than_its_size(mode, log, batched):
    words = [f"w{n}" for n in range(40)]
    assert call_all(batched, log, words) == [word.upper() for word in words]
    assert [len(each) for each in batches(log)] == [4] * 10


def test_a_local_async_batch_runs_on_the_loop_of_its_caller(embedded):
    @task(batch=Batch(size=2, wait=60))
    async def loop_id(items):
        return [id(asyncio.get_running_loop())] * len(items)

    @entrypoint()
    async def flow(_):
        return await asyncio.gather(loop_id(1), loop_id(2)) == [id(asyncio.get_running_loop())] * 2

    assert asyncio.run(flow.ainvoke(0))


@each_kind
def test_an_item_fails_alone_and_a_raise_fails_all(mode, log, batched):
    a, bad, lock, b = call_all(batched, log, ["a", "bad", "lock", "b"])
    assert (a, repr(bad), type(lock), b) == ("A", "ValueError('one')", SerializationError, "B")
    assert [repr(each) for each in call_all(batched, log, ["a", "b", "c", "raise"])] == ["KeyError('all')"] * 4
    assert [type(each) for each in call_all(batched, log, ["a", "b", "c", "exit"])] == [FuncgraphError] * 4


def test_an_argument_that_cannot_be_decoded_fails_alone(distributed, log):
    @entrypoint()
    def flow(_):
        return [outcome(each) for each in [flows.prompt((log, "x", OnlyHere())), flows.prompt((log, "a"))]]

    error, result = flow.invoke(0)
    assert (type(error), result, batches(log)) == (SerializationError, "A", [["a"]])


@dataclasses.dataclass
class OnlyHere:
    """The workers have not imported this module."""


def test_each_call_has_its_own_retry_and_cache_entry(mode, log):
    cache = RedisCache()
    assert call_all(flows.prompt, log, ["a", "b", "c", "flaky"], cache=cache) == ["A", "B", "C", "FLAKY"]
    assert call_all(flows.prompt, log, ["a", "new"], cache=cache) == ["A", "NEW"]
    assert sorted(word for each in batches(log) for word in each) == ["a", "b", "c", "flaky", "flaky", "new"]


def test_each_call_of_a_failed_batch_follows_its_own_retry_policy(mode, log):
    @entrypoint()
    def flow(_):
        retried = KINDS["local"].with_options(retry_policy=flows.AGAIN)
        calls = [retried((log, "outage")), retried((log, "a")), *(KINDS["local"]((log, word)) for word in "bc")]
        assert [type(call.exception()) for call in calls[2:]] == [ConnectionError] * 2
        return [call.result() for call in (*calls[:2], retried((log, "d")), retried((log, "e")))]

    assert flow.invoke(0) == ["OUTAGE", "A", "D", "E"]
    assert batches(log) == [["a", "b", "c", "outage"], ["a", "d", "e", "outage"]]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("short", "returned 1 results for 2 items"),
        ("none", "returned a NoneType"),
        ("str", "returned a str"),
        ("dict", "returned a dict"),
        ("set", "returned a set"),
        ("task", "The task 'plain' was called in the batched task"),
        ("interrupt", "interrupt() was called in the batched task"),
        ("config", "get_config() was called in the batched task"),
    ],
)
def test_misuse_fails_every_call_and_says_why(embedded, word, message):
    for error in misbehave_twice.invoke(word):
        assert message in str(error)
        assert "'misbehave'" in str(error)


@entrypoint()
def misbehave_twice(word):
    return [outcome(each) for each in [flows.misbehave(word), flows.misbehave(word)]]


def test_an_array_gives_each_call_a_row(mode):
    assert sorted(row.tolist() for row in misbehave_twice.invoke("array")) == [[0, 1], [1, 0]]


def test_a_local_batch_does_not_see_the_run_of_its_caller(embedded):
    @entrypoint()
    async def flow(_):
        return await flows.read_config(1)

    with pytest.raises(RuntimeError, match="in the batched task 'read_config'"):
        flow.invoke(0)


def test_a_timeout_fails_the_whole_batch(mode, log):
    assert [type(each) for each in call_all(flows.timed, log, ["a", "b", "c", "hold"])] == [NodeTimeoutError] * 4
    assert log.count("cancelled") == 1
    assert call_all(flows.timed, log, "abcd") == list("ABCD")


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_cancelled_call_is_dropped_before_the_start_and_stops_nothing_after(fleet, log, kind):
    worker = fleet.start_worker(include=MODULES)

    @entrypoint()
    async def flow(_):
        dropped, kept = KINDS[kind]((log, "dropped")), KINDS[kind]((log, "a"))
        await flows.plain(0)  # Messages arrive in order, so the worker has both.
        assert dropped.cancel()
        await asyncio.to_thread(wait_for, lambda: worker.record()["running"] == 1)
        late, *others = [KINDS[kind]((log, word)) for word in ("late", "b", "hold")]
        await asyncio.to_thread(log.wait_for, "batch a b hold late")
        assert late.cancel()
        await flows.plain(0)
        assert worker.record()["running"] == 4
        log.add("go")
        return await asyncio.gather(kept, *others)

    assert flow.invoke(0) == ["A", "B", "HOLD"]
    assert len(batches(log)) == 1


def test_an_async_batch_is_cancelled_with_its_last_call(mode, log):
    @entrypoint()
    async def flow(_):
        calls = [KINDS["async"]((log, "hold")) for _ in range(4)]
        await asyncio.to_thread(log.wait_for, "batch hold hold hold hold")
        assert all(call.cancel() for call in calls)
        await asyncio.to_thread(log.wait_for, "cancelled")

    flow.invoke(0)


def test_a_batch_takes_one_slot_and_a_backlog_makes_full_batches(fleet, log):
    fleet.start_worker("-c", "1", include=MODULES)
    first = later(call_all, flows.wide, log, ["hold"] * 10)
    wait_for(lambda: batches(log))
    backlog = later(call_all, flows.wide, log, ["a"] * 192)
    wait_until_queued(fleet, 192 - 54)
    # The 54 calls on the worker fall due meanwhile, but have no slot.
    with pytest.raises(AssertionError):
        wait_for(lambda: len(batches(log)) > 1, timeout=1.3)
    log.add("go")
    assert (first.result(PATIENCE), backlog.result(PATIENCE)) == (["HOLD"] * 10, ["A"] * 192)
    assert [len(each) for each in batches(log)] == [10, 64, 64, 64]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_stopping_worker_runs_what_it_has_gathered(fleet, log, kind):
    worker = fleet.start_worker(include=MODULES)

    @entrypoint()
    def flow(_):
        calls = [KINDS[kind]((log, word)) for word in "ab"]
        flows.plain(0).result()  # Jobs arrive in order, so the worker has both.
        assert worker.terminate() == 0
        return [call.result() for call in calls]

    assert flow.invoke(0) == ["A", "B"]
    assert batches(log) == [["a", "b"]]


def test_the_batch_of_a_killed_worker_is_taken_over(fleet, log):
    doomed = fleet.start_worker(include=MODULES)
    run = later(call_all, KINDS["sync"], log, ["a", "b", "c", "hold"])
    log.wait_for("batch a b c hold")
    doomed.kill()
    log.add("go")
    fleet.start_worker(include=MODULES)
    assert run.result(PATIENCE) == ["A", "B", "C", "HOLD"]
    assert log.count("batch a b c hold") == 2


def test_an_item_that_kills_workers_is_parted_from_the_others(fleet, log):
    run = later(call_all, flows.prompt, log, ["a", "b", "c", "kill"])
    while not run.done():
        worker = fleet.start_worker(include=MODULES, wait=False)
        wait_for(lambda worker=worker: run.done() or not worker.alive)
    *others, killer = run.result()
    assert (others, type(killer)) == (["A", "B", "C"], WorkerLostError)


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_a_stock_pool_refuses(fleet, log, pool):
    fleet.start_worker("-P", pool, "-c", "1", include=MODULES)
    for error in call_all(flows.prompt, log, "ab"):
        assert "start its worker without -P" in str(error)
    assert batches(log) == []


@pytest.mark.parametrize(
    "function",
    [
        lambda: None,
        lambda items, other: [],
        lambda *, items: [],
        lambda items, config=None: [],
        lambda items, *, runtime: [],
        lambda items, previous=None: [],
        lambda items, writer=None: [],
        lambda items, store=None: [],
    ],
)
def test_a_function_that_needs_more_than_a_list_is_refused(function):
    with pytest.raises(TypeError, match="batched task '<lambda>'"):
        task(function, batch=Batch(size=2))


def test_an_idle_timeout_is_refused():
    with pytest.raises(ValueError, match="run_timeout"):
        task(flows.async_shout, name="idle", batch=Batch(size=2), timeout=TimeoutPolicy(idle_timeout=1))


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((1, 2), {}), ((), {"words": 1}), ((1,), {"more": 2})])
def test_a_call_takes_one_positional_item(embedded, args, kwargs):
    @entrypoint()
    def flow(_):
        flows.misbehave(*args, **kwargs)

    with pytest.raises(TypeError, match="one item"):
        flow.invoke(0)
