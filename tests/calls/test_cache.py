"""Cache policies, on tasks and on entrypoints."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from funcgraph_dist import CachePolicy, InMemoryCache, RedisCache, RedisSaver, SerializationError, entrypoint, task
from tests.flows import policies as tasks
from tests.flows.basic import Declined, echo
from tests.forms import both_forms
from tests.harness import PATIENCE, run_python, wait_for

CACHE = RedisCache()


def call(task, *args, cache=CACHE, **kwargs):
    return entrypoint(cache=cache)(lambda _: task(*args, **kwargs).result()).invoke(0)


def call_with_a_set(log):
    return call(tasks.cached, log, set("abcdefgh"))


@pytest.mark.fleet(lease_seconds=10)
def test_a_result_cached_by_one_worker_is_a_hit_for_another_and_for_other_callers(fleet, log):
    modules = ["tests.harness", "tests.flows.policies"]
    first = fleet.start_worker(include=modules)
    assert call(tasks.cached, log) == (1, first.pid)
    assert call_with_a_set(log) == (2, first.pid)
    first.terminate(wait=False)
    fleet.start_worker(include=modules)
    first.wait()
    assert call(tasks.parent_of_cached, log) == (1, first.pid)
    assert run_python(call_with_a_set, log, env={"PYTHONHASHSEED": "7"}) == (2, first.pid)


def test_keys_tell_equal_values_of_different_types_apart(mode, log):
    values = [1, 1.0, True, "1", [1], (1,)]
    assert [call(tasks.cached, log, value)[0] for value in values * 2] == [1, 2, 3, 4, 5, 6] * 2
    assert call(tasks.cached, log, a=1, b=2) == call(tasks.cached, log, b=2, a=1)


def test_key_func_says_which_calls_are_the_same(distributed, log):
    assert [call(tasks.cached_by_key, log, word) for word in ("Ab", "aB", "c")] == ["Ab", "Ab", "c"]


def test_a_key_that_cannot_be_made_is_explained(distributed):
    with pytest.raises(TypeError, match="returned a list"):
        entrypoint(cache=CACHE, cache_policy=CachePolicy(key_func=lambda value: [value]))(str.upper).invoke("a")
    with pytest.raises(SerializationError, match="give it a key_func"):
        entrypoint(cache=CACHE, cache_policy=CachePolicy())(lambda value: 1).invoke(object())


def test_an_inherited_key_func_that_fails_names_the_task(distributed):
    policy = CachePolicy(key_func=lambda order: order["id"])
    flow = entrypoint(cache=InMemoryCache(), cache_policy=policy)(lambda order: tasks.bare(order["cents"]).result())
    with pytest.raises(TypeError, match=r"key_func, given the arguments of '.*bare'"):
        flow.invoke({"id": "a", "cents": 1})


def test_a_call_never_waits_for_an_ancestor_that_has_its_key(mode):
    flow = entrypoint(cache=InMemoryCache())(lambda hops: tasks.crawl("a", hops).result(PATIENCE))
    assert flow.invoke(3) == "abab"


def test_an_entry_expires(distributed, log):
    assert call(tasks.cached_briefly, log) == 1
    wait_for(lambda: call(tasks.cached_briefly, log) == 2)


def test_a_failure_is_not_cached(distributed, log):
    with pytest.raises(Declined):
        call(tasks.cached_flaky, log)
    assert [call(tasks.cached_flaky, log) for _ in range(2)] == [2, 2]


def test_only_calls_with_the_same_cache_share_results(distributed, log):
    one, other = InMemoryCache(), InMemoryCache()
    assert [call(tasks.cached, log, cache=cache)[0] for cache in (None, None, one, other, one)] == [1, 2, 3, 4, 3]


def test_closures_of_one_name_share_no_results(distributed):
    def constant(number):
        return task(lambda: number, cache_policy=CachePolicy(), local=True)

    assert [call(constant(number)) for number in (1, 2)] == [1, 2]


@both_forms
def test_clearing_forgets_one_task_or_all(distributed, via, log):
    def both(word):
        return call(tasks.cached, log)[0], call(tasks.cached_by_key, log, word)

    assert both("a") == (1, "a")
    via(tasks.cached).clear_cache(CACHE)
    assert both("A") == (2, "a")
    via(CACHE).clear()
    assert both("A") == (3, "A")


@both_forms
def test_a_cached_entrypoint_skips_its_body_until_cleared(distributed, via, log):
    flow = via(entrypoint(cache=CACHE, cache_policy=CachePolicy())(lambda word: log.add(word)))
    assert [flow.invoke(word) for word in "aab"] == [1, 1, 1]
    assert list(flow.stream("a")) == [{"<lambda>": 1, "__metadata__": {"cached": True}}]
    with pytest.raises(ValueError, match="no node 'other'"):
        flow.clear_cache(["other"])
    flow.clear_cache()
    assert flow.invoke("a") == 2


def test_a_cached_entrypoint_still_sees_previous(distributed, thread):
    @entrypoint(checkpointer=RedisSaver(), cache=CACHE, cache_policy=CachePolicy())
    def total(number, previous):
        return number + (previous or 0)

    assert [total.invoke(1, thread) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("key_func", [None, lambda log, *rest: log.path], ids=["arguments", "key_func"])
def test_tasks_at_any_depth_inherit_the_policy_of_the_entrypoint(distributed, log, key_func):
    @entrypoint(cache=CACHE, cache_policy=CachePolicy(key_func=key_func))
    def flow(log):
        return tasks.bare(log, ()).result(), tasks.parent_of_bare(log).result()

    assert flow.invoke(log) == (1, 1)


def test_identical_calls_in_flight_run_once(distributed, log):
    @entrypoint(cache=CACHE)
    def flow(_):
        futures = [tasks.cached_slowly(log) for _ in range(3)]
        echo(0).result()  # so those have reached Redis
        log.add("called")
        return [future.result() for future in futures]

    with ThreadPoolExecutor() as pool:
        outputs = pool.submit(flow.batch, [1, 2])
        log.wait_for("called", 2)
        log.add("go")
        assert outputs.result() == [[1, 1, 1]] * 2


@pytest.mark.parametrize("how", ["pauses", "is cancelled"])
def test_a_waiter_takes_over_when_the_call_in_flight(distributed, log, thread, how):
    @entrypoint(checkpointer=RedisSaver(), cache=CACHE)
    async def first(_):
        future = tasks.cached_slowly(log, how)
        log.wait_for("joined")
        log.add("go")
        return await future if how == "pauses" else future.cancel()

    @entrypoint(cache=CACHE)
    def second(_):
        log.wait_for("ran")
        future = tasks.cached_slowly(log, how)
        echo(0).result()
        log.add("joined")
        return future.result()

    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(second.invoke, 0)
        first.invoke(0, thread)
        assert waiter.result() == 2
