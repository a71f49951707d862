"""What `doctor` says of Redis's memory."""

import json
import random

import pytest
from langgraph.graph import START, MessagesState, StateGraph

from funcgraph_dist import RedisSaver, entrypoint
from funcgraph_dist.langgraph import RedisCheckpointSaver
from tests.cli.test_cli import as_json, funcgraph
from tests.flows.faults import key, keys
from tests.harness import new_thread


@entrypoint(checkpointer=RedisSaver())
def heavy(size):
    return random.randbytes(size)


@entrypoint(checkpointer=RedisSaver())
def light(_):
    return 0


def memory():
    return as_json("doctor", code=1)["memory"]  # No worker is up, which is a problem.


def test_doctor_says_what_takes_the_memory(fleet):
    heavy.invoke(2_000_000, {"configurable": {"thread_id": "[b]ig: é"}})
    light.invoke(0, new_thread())
    builder = StateGraph(MessagesState).add_node("model", lambda state: {}).add_edge(START, "model")
    graph = builder.compile(checkpointer=RedisCheckpointSaver())
    graph.invoke({"messages": [random.randbytes(100_000).hex()]}, {"configurable": {"thread_id": "graph"}})

    found = memory()
    first, second = found["entrypoints"]
    assert (first["name"], second["name"], found["share_read"]) == (f"{__name__}.heavy", f"{__name__}.light", 1)
    assert 2e6 < first["bytes"] == first["bytes_last_hour"] < 3e6
    assert 0 < second["bytes"] < 20_000
    assert 1e5 < found["others"]["graphs"] < 5e5
    assert found["bytes_last_hour"] == first["bytes"] + second["bytes"] + found["others"]["graphs"]
    assert found["threads"][:2] == [
        {"thread_id": "[b]ig: é", "entrypoint": first["name"], "bytes": first["bytes"]},
        {"thread_id": "graph", "entrypoint": None, "bytes": found["others"]["graphs"]},
    ]
    text = funcgraph("doctor", code=1).stdout
    assert all(each in text for each in ("[b]ig: é", first["name"], "in the last hour"))
    assert "sample" not in text


def test_doctor_samples_a_large_namespace_and_leaves_old_runs_out_of_its_growth(fleet):
    heavy.invoke(0, new_thread())
    client, count = fleet.redis.client, 30_000
    (journal,) = keys(fleet, "journal:*")
    record = json.loads(client.hget(journal, "run")) | {"thread": "main:old", "flow": "old.flow", "ended": 1}
    fill = """
        for n = 1, ARGV[1] do
            local id = string.format('%025d', n)
            redis.call('HSET', ARGV[2] .. id, 'run', ARGV[3])
            redis.call('RPUSH', KEYS[1], id)
        end
    """
    client.eval(fill, 1, key(fleet, "runs:main:old"), count, key(fleet, "journal:"), json.dumps(record))
    expected = count * client.memory_usage(key(fleet, f"journal:{1:025d}"))

    found = memory()
    assert 0.6 < found["share_read"] < 0.7
    assert found["entrypoints"][0] == {"name": "old.flow", "bytes": pytest.approx(expected, 0.15), "bytes_last_hour": 0}
    assert found["threads"][0] == {"thread_id": "old", "entrypoint": "old.flow", "bytes": pytest.approx(expected, 0.15)}


def test_doctor_goes_on_where_memory_may_not_be_measured(fleet):
    fleet.redis.client.execute_command("ACL", "SETUSER", "default", "-memory")
    found = as_json("doctor", code=1)
    assert found["memory"] is None
    assert (found["findings"][-1]["check"], found["findings"][-1]["level"]) == ("usage", "warning")
