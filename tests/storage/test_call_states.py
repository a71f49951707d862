"""A finished call is kept in a short form, which every reader understands."""

import pytest

from funcgraph_dist import Command, RedisSaver, entrypoint, interrupt
from tests.flows import growth
from tests.flows.faults import key, keys, start_worker, step
from tests.harness import wait_for


@entrypoint(checkpointer=RedisSaver())
def echoes(values):
    results = [future.result() for future in [growth.reply(value) for value in values]]
    interrupt("go?")
    return results


def test_a_finished_call_is_small_and_results_of_any_size_are_streamed_and_replayed(fleet, thread):
    worker = fleet.start_worker(include=["tests.flows.growth"])
    values = [*range(2000), None, b"\xff\x00", "é", *(bytes(size) for size in range(95, 105)), bytes(9000)]
    chunks = list(echoes.stream(values, thread))
    assert sorted(map(repr, (chunk["reply"] for chunk in chunks[:-1]))) == sorted(map(repr, values))
    (journal,) = keys(fleet, "journal:*")
    assert fleet.redis.client.memory_usage(journal, samples=0) / len(values) < 340
    worker.kill()  # So the results can come only from the journal.
    assert echoes.invoke(Command(resume=1), thread) == values


def coordinate(log, names):
    return entrypoint()(lambda _: [each.result() for each in [step(log, name, "go") for name in names]]).invoke(0)


@pytest.mark.fleet(lease_seconds=6)
def test_redis_sends_a_finished_calls_result_again_if_it_was_lost(fleet, spawn, log):
    names, client = ["short", "long" * 50], fleet.redis.client
    caller, worker = spawn(coordinate, log, names), start_worker(fleet)
    for name in names:
        log.wait_for(name)
    caller.freeze()
    (id,) = {each.decode() for each in client.hkeys(key(fleet, "processes"))} - {worker.record()["id"]}
    inbox = key(fleet, f"inbox:{id}")
    client.xadd(inbox, {"news": "ends the read that it was frozen in", "": ""})
    log.add("go")
    wait_for(lambda: all(name in repr(client.xrange(inbox)) for name in names), what="the results")
    client.xtrim(inbox, 0, approximate=False)
    caller.thaw()
    assert caller.result() == names
    assert [log.count(name) for name in names] == [1, 1]
