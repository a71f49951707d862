"""A finished call is kept in a short form, which every reader understands."""

from funcgraph_dist import Command, RedisSaver, entrypoint, interrupt
from tests.flows import growth
from tests.flows.faults import keys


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
