"""What must not be left in Redis, or be written to it, when things go wrong."""

import pytest

from funcgraph_dist import RedisSaver, StorageError, entrypoint, list_runs
from tests.flows import faults
from tests.flows.faults import key, keys, later
from tests.harness import PATIENCE, wait_for


def secrets(fleet):
    return b"".join(value for name in keys(fleet, "secrets:*") for value in fleet.redis.client.hvals(name))


def test_an_abandoned_run_loses_its_context_when_its_calls_end_and_its_thread_at_the_ttl(fleet, log, thread, spawn):
    faults.start_worker(fleet)
    coordinator = spawn(faults.invoke_with_a_secret, log, thread, 3)
    log.wait_for("first")
    coordinator.kill()
    wait_for(lambda: list_runs(status="abandoned").runs)
    assert b"sk-secret" in secrets(fleet)
    log.add("go")
    wait_for(lambda: not secrets(fleet), what="the context to go")
    assert list_runs().runs
    wait_for(lambda: not list_runs().runs, what="the ttl to pass")


def test_a_coordinator_that_thaws_puts_its_context_back(fleet, log, thread, spawn):
    faults.start_worker(fleet)
    coordinator = spawn(faults.invoke_with_a_secret, log, thread, None)
    log.wait_for("first")
    coordinator.freeze()
    log.add("go")
    wait_for(lambda: not secrets(fleet), what="the context to go")
    coordinator.thaw()
    assert coordinator.result() == "sk-secret"


def test_an_error_in_admission_does_not_unrecord_a_result(fleet, log, thread):
    faults.start_worker(fleet)
    flow = entrypoint(checkpointer=RedisSaver())(lambda _: faults.limited(log).result())
    fleet.redis.client.zadd(key(fleet, "parked:limit:one"), {"garbage": 0})
    fleet.redis.client.set(key(fleet, "wakers:limit:one"), "of the wrong type")
    assert later(flow.invoke, 0, thread).result(PATIENCE) == 1
    assert flow.attach(thread).result() == 1
    assert log.count("limited") == 1


@pytest.mark.parametrize("size", [4_000, 100_000])
def test_chunks_stop_at_maxmemory(fleet, thread, size):
    faults.start_worker(fleet)
    client = fleet.redis.client
    flow = entrypoint(checkpointer=RedisSaver())(lambda count: faults.chatter(count, size).result())
    flow.invoke(1, thread)
    client.config_set("maxmemory", most := client.info()["used_memory"] + 5 * 2**20)
    with pytest.raises(StorageError, match="out of memory"):
        flow.invoke(200 * 2**20 // size, thread)
    assert client.info()["used_memory"] < most + 5 * 2**20


def test_a_reader_is_told_of_chunks_that_a_full_redis_refused_from_a_call_that_succeeded(fleet, log, thread):
    faults.start_worker(fleet)
    run = later(entrypoint(checkpointer=RedisSaver())(lambda _: faults.last_word(log).result()).invoke, 0, thread)
    log.wait_for("speaker")
    fleet.redis.client.config_set("maxmemory", 1)
    log.add("go")
    assert run.result(PATIENCE) == "said"
    with pytest.raises(StorageError, match="lost chunks"):
        list(faults.in_turn.attach(thread).stream("custom"))
