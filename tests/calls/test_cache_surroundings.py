"""A cached result is reused only where all that its call read is equal."""

import pytest

from funcgraph_dist import CachePolicy, Command, RedisCache, RedisSaver, entrypoint, task
from tests.flows import surroundings as tasks
from tests.flows.faults import later
from tests.harness import PATIENCE, new_thread

durable = entrypoint(checkpointer=RedisSaver(), cache=RedisCache())


def as_user(flow, user, *args, **entries):
    """On a new thread, with the user in the context and the config, and beside them a key that nothing reads."""
    config = new_thread(user=user, **entries) | {"metadata": {"user": user}}
    result = flow.invoke(args, config, context={"user": user})
    if isinstance(result, dict):
        return flow.invoke(Command(resume=True), config, context={"user": user})
    return result


@durable
def reads(args):
    return tasks.read(*args).result()


@pytest.mark.parametrize("how", ["context", "key", "get", "copy", "child", "cached child", "failure", "nested"])
def test_a_result_is_shared_by_those_who_agree_on_what_it_read(mode, log, how):
    users = ["ann", "bob", "ann", "bob"]
    assert [as_user(reads, user, log, how, unread=n) for n, user in enumerate(users)] == users
    assert log.count("ran") == 2


@pytest.mark.parametrize("how", ["unpacked", "items", "metadata", "after a pause"])
def test_no_way_of_reading_goes_unseen(distributed, log, how):
    assert [as_user(reads, user, log, how) for user in ("ann", "bob")] == ["ann", "bob"]


@pytest.mark.parametrize("how", ["nothing", "hands on"])
def test_a_task_that_reads_nothing_stays_shared(mode, log, how):
    as_user(reads, "ann", log, how), as_user(reads, "bob", log, how)
    assert log.count("ran") == 1


def test_an_absent_key_counts_as_read(distributed, log):
    assert [reads.invoke((log, "absent"), new_thread()), as_user(reads, "ann", log, "absent")] == [False, True]


@pytest.mark.parametrize("how", ["thread", "thread of the runtime"])
def test_the_thread_counts_as_read(distributed, log, how):
    for thread in (new_thread(), new_thread()):
        assert reads.invoke((log, how), thread) == thread["configurable"]["thread_id"]


def test_previous_counts_as_read(distributed, log, thread):
    flow = durable(lambda save: entrypoint.final(value=tasks.read(log, "previous").result(), save=save))
    assert [flow.invoke(save, thread) for save in "abab"] == [None, "a", "b", "a"]
    assert log.count("ran") == 3


def test_a_key_func_is_the_users_word(distributed, log):
    flow = durable(lambda _: tasks.keyed(log).result())
    assert [as_user(flow, user) for user in ("ann", "bob")] == ["ann", "ann"]


def test_calls_that_joined_in_flight_run_side_by_side_if_they_turn_out_to_differ(distributed, log):
    first = later(as_user, reads, "ann", log, "context", "free")
    log.wait_for("ran")

    @durable
    def joins(_):
        future = tasks.read(log, "context", "free")
        tasks.child(log, "nothing").result()
        log.add("joined")
        return future.result()

    users = ["ann", "bob", "bob", "cy"]
    others = [later(as_user, joins, user) for user in users]
    log.wait_for("joined", 4)
    log.add("free ann")
    log.wait_for("ran", 3)
    log.add("free bob"), log.add("free cy")
    assert [each.result(PATIENCE) for each in [first, *others]] == ["ann", *users]
    assert log.count("ran") == 3


def test_a_cached_entrypoint_is_told_apart_by_what_it_and_its_tasks_read(distributed, log):
    @entrypoint(cache=RedisCache(), cache_policy=CachePolicy())
    def flow(_):
        log.add("ran")
        return tasks.child(log, "context").result()

    assert [as_user(flow, user) for user in ("ann", "bob", "ann")] == ["ann", "bob", "ann"]
    assert log.count("ran") == 2


def test_clients_that_cannot_be_compared_count_as_different(mode):
    class Client:
        def __init__(self, user):
            self.user = user

    whose = task(lambda runtime: runtime.context["client"].user, local=True, cache_policy=CachePolicy())
    flow = entrypoint(cache=RedisCache())(lambda _: whose().result())
    assert [flow.invoke(0, context={"client": Client(user)}) for user in ("ann", "bob")] == ["ann", "bob"]


def test_a_run_of_its_own_that_is_handed_the_config_reads_all_of_it(mode):
    inner = entrypoint(checkpointer=RedisSaver())(lambda _, config: config["configurable"]["user"])
    whose = task(lambda config: inner.invoke(0, config), local=True, cache_policy=CachePolicy())
    flow = entrypoint(cache=RedisCache())(lambda _: whose().result())
    assert [flow.invoke(0, new_thread(user=user)) for user in ("ann", "bob")] == ["ann", "bob"]


def test_clearing_a_tasks_cache_forgets_every_users_result(distributed, log):
    as_user(reads, "ann", log, "context")
    tasks.read.clear_cache(RedisCache())
    as_user(reads, "ann", log, "context")
    assert log.count("ran") == 2


def test_a_result_whose_reads_span_a_resume_goes_to_nobody_else(distributed, log):
    thread = new_thread(user="ann")
    reads.invoke((log, "after a pause"), thread, context={"user": "ann"})
    assert reads.invoke(Command(resume=True), thread, context={"user": "bob"}) == "ann"
    assert as_user(reads, "bob", log, "after a pause") == "bob"
