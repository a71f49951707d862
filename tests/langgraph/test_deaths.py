"""Processes that die, on a fleet with a short lease."""

import pytest

from funcgraph_dist import RedisSaver, entrypoint
from tests.harness import new_thread, wait_for
from tests.langgraph import flows

INCLUDE = ["tests.harness", "tests.langgraph.flows"]


@pytest.mark.fleet(lease_seconds=2)
def test_another_worker_carries_a_graph_on_as_a_new_attempt(fleet, log, thread):
    doomed, attempts = fleet.start_worker(include=INCLUDE), []
    flow = entrypoint(RedisSaver())(lambda log: flows.run_fatal_graph(log).result())
    for chunk, metadata in flow.stream(log, thread, stream_mode="messages"):
        if chunk.content:
            attempts.append(metadata["attempt"])
            if doomed.alive:
                log.wait_for("second")
                doomed.kill()
                fleet.start_worker(include=INCLUDE)
    assert flow.get_state(thread).values == "survived"
    assert attempts == [1, 2]
    assert log.lines() == ["first", "second", "second"]


def test_the_journal_of_a_node_that_nobody_resumes_expires(fleet, spawn, log):
    process = spawn(flows.run_held_graph, log, new_thread(journal_ttl=0.05), {"given": 0})
    process.wait_until(lambda: fleet.redis.client.keys("*:journal:*"), "the node had called")
    process.kill()
    RedisSaver().delete_thread("other")  # joins the fleet, so that some process keeps its clock
    wait_for(lambda: not fleet.redis.client.keys("*:journal:*"))
