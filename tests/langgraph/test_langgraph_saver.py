"""RedisCheckpointSaver: LangGraph's conformance suite, and real graphs for what that suite leaves out."""

import asyncio
import operator
import sys
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from funcgraph_dist import FuncgraphError, SerializationError
from funcgraph_dist.langgraph import RedisCheckpointSaver
from tests.harness import Log, new_thread, run_python, unique


def extend(items, writes):
    return [*items, *(item for write in writes for item in write)]


class Notes(TypedDict, total=False):
    notes: Annotated[list, operator.add]
    big: object


class DeltaNotes(TypedDict):
    notes: Annotated[list, DeltaChannel(extend, snapshot_frequency=7)]


def noting(schema=Notes, saver=None):
    graph = StateGraph(schema).add_node("note", lambda state: {"notes": [len(state["notes"])]})
    return graph.add_edge(START, "note").compile(saver or RedisCheckpointSaver())


def id_of(thread):
    return thread["configurable"]["thread_id"]


def traces(fleet, thread):
    """Every field, index entry and listing that Redis holds for a thread."""
    client, prefix, key = fleet.redis.client, f"{{{fleet.namespace}}}:", f"main:{id_of(thread)}"
    listed = [each for each in client.zrange(f"{prefix}graph_threads:main", 0, -1) if key.encode() in each]
    return [
        *client.hgetall(f"{prefix}graph:{key}").values(),
        *client.zrange(f"{prefix}graph_index:{key}", 0, -1),
        *listed,
    ]


@pytest.mark.parametrize("where", ["embedded", "fleet"])
def test_the_conformance_suite_passes(where, request):
    request.getfixturevalue(where)

    @checkpointer_test(name="RedisCheckpointSaver")
    async def saver():
        yield RedisCheckpointSaver()

    results = asyncio.run(validate(saver)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert all(result.detected for result in results)
    assert sum(result.tests_passed for result in results) >= 81


class Review(TypedDict):
    log: str
    pages: list
    read: Annotated[list, operator.add]
    verdict: str


def review():
    def read(page):
        Log(page["log"]).add(f"read {page['number']}")
        return {"read": [(page["number"], AIMessage(f"page {page['number']}"))]}

    def fan_out(state):
        return [*(Send("reader", {"log": state["log"], "number": n}) for n in state["pages"]), Send("approval", state)]

    inner = StateGraph(Review).add_node("ask", lambda _: {"verdict": interrupt("Publish?")}).add_edge(START, "ask")
    graph = StateGraph(Review).add_node("reader", read).add_node("approval", inner.compile())
    return graph.add_conditional_edges(START, fan_out).compile(RedisCheckpointSaver())


def approve(thread):
    return asyncio.run(review().ainvoke(Command(resume="yes"), thread))


def test_another_process_resumes_a_graph_and_repeats_no_node(fleet, thread, log):
    paused = review().invoke({"log": log.path, "pages": [1, 2, 3]}, thread)
    assert [each.value for each in paused["__interrupt__"]] == ["Publish?"]
    done = run_python(approve, thread)
    assert done["verdict"] == "yes"
    assert done["read"] == [(n, AIMessage(f"page {n}")) for n in (1, 2, 3)]
    assert sorted(log.lines()) == ["read 1", "read 2", "read 3"]


def test_an_agent_pauses_before_a_tool_and_carries_on(embedded, thread):
    class Model(FakeMessagesListChatModel):
        def bind_tools(self, tools, **_):
            return self

    def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    model = Model(
        responses=[AIMessage("", tool_calls=[{"name": "double", "args": {"number": 4}, "id": "1"}]), AIMessage("ok")]
    )
    asking = HumanInTheLoopMiddleware({"double": True})
    agent = create_agent(model, [double], middleware=[asking], checkpointer=RedisCheckpointSaver())
    assert agent.invoke({"messages": ["go"]}, thread)["__interrupt__"]
    done = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread)
    assert [message.content for message in done["messages"]] == ["go", "", "8", "ok"]


def test_a_failed_node_shows_its_error(embedded, thread):
    graph = StateGraph(Notes).add_node("fail", lambda _: 1 / 0).add_edge(START, "fail").compile(RedisCheckpointSaver())
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"notes": []}, thread)
    assert isinstance(graph.get_state(thread).tasks[0].error, ZeroDivisionError)


def test_forks_keep_their_own_values(embedded, thread):
    graph = noting()
    graph.invoke({"notes": ["a"]}, thread)
    root = graph.get_state(thread).config
    forks = [graph.update_state(root, {"notes": [name]}) for name in "xy"]
    assert [graph.get_state(each).values["notes"] for each in (root, *forks)] == [
        ["a", 1],
        ["a", 1, "x"],
        ["a", 1, "y"],
    ]


def test_history_is_paged_filtered_and_limited(fleet, thread):
    saver, config, ids = RedisCheckpointSaver(), thread, []
    for step in range(230):
        config = saver.put(config, {**empty_checkpoint(), "id": f"{step:04}"}, {"step": step, "odd": step % 2}, {})
        ids.insert(0, config["configurable"]["checkpoint_id"])

    def listed(config, **options):
        return [each.checkpoint["id"] for each in saver.list(config, **options)]

    assert listed(thread) == listed(None) == ids
    assert listed(thread, before=config, filter={"odd": 1}, limit=110) == ids[2::2][:110]
    assert listed(config) == ids[:1]
    assert listed(thread, limit=0) == []


def test_a_step_costs_the_same_on_a_long_thread_and_stores_only_what_changed(fleet, thread):
    graph, client = noting(), fleet.redis.client

    def commands_of_a_turn():
        """The fewest of several, since a tick that falls within a turn reads too."""
        turns = []
        for _ in range(4):
            client.config_resetstat()
            graph.invoke({"notes": []}, thread)
            stats = client.info("commandstats")
            turns.append([stats[f"cmdstat_{name}"]["calls"] for name in ("hmget", "zrevrangebylex", "hexists")])
        return min(turns)

    graph.invoke({"notes": [], "big": "x" * 1500}, thread)
    copies = sum(b"x" * 1500 in each for each in traces(fleet, thread))
    early = commands_of_a_turn()
    for _ in range(40):
        graph.invoke({"notes": []}, thread)
    assert commands_of_a_turn() == early
    assert 0 < sum(b"x" * 1500 in each for each in traces(fleet, thread)) == copies


def test_ids_may_hold_any_text(embedded):
    saver, stem = RedisCheckpointSaver(), unique()
    texts = ["", " ", "a", "a b", "a%20b", "a:b", "*", "{x}", "\0", "\n", "é😀", "\udc80"]
    places = [{"thread_id": stem + one, "checkpoint_ns": other} for one in texts for other in ("", one)]
    for place in places:
        checkpoint = {**empty_checkpoint(), "channel_values": {"place": place}, "channel_versions": {"place": 1}}
        saver.put({"configurable": place}, checkpoint, {}, {"place": 1})
    saver.delete_thread(stem)
    for place in places[2:]:
        assert saver.get({"configurable": place})["channel_values"] == {"place": place}
    listed = [each.config["configurable"] for each in saver.list(None)]
    assert {(each["thread_id"], each["checkpoint_ns"]) for each in listed if stem in each["thread_id"]} == {
        tuple(place.values()) for place in places[2:]
    }


def test_a_task_may_write_ten_thousand_times_and_writes_keep_their_order(fleet, thread):
    saver = RedisCheckpointSaver()
    config = saver.put(thread, empty_checkpoint(), {}, {})
    saver.put_writes(config, [("out", n) for n in range(10_000)], "a", "second")
    saver.put_writes(config, [("out", -1)], "z", "first")
    assert [value for _, _, value in saver.get_tuple(config).pending_writes] == list(range(-1, 10_000))


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_delta_channels_survive_forks_copies_and_pruning(embedded, thread, durability):
    graph, expected = noting(DeltaNotes), []
    saver = graph.checkpointer
    for turn in range(9):
        expected += [f"turn {turn}", len(expected) + 1]
        assert graph.invoke({"notes": [f"turn {turn}"]}, thread, durability=durability) == {"notes": expected}
    fork_point = graph.get_state(thread).config
    graph.invoke({"notes": ["left behind"]}, thread, durability=durability)
    graph.update_state(fork_point, {"notes": ["edit"]})
    for each in saver.list(thread):
        asked = {"config": each.config, "channels": ["notes", "absent"]}
        assert saver.get_delta_channel_history(**asked) == BaseCheckpointSaver.get_delta_channel_history(saver, **asked)

    values = graph.get_state(thread).values
    assert values["notes"][: len(expected)] == expected and values["notes"][-1] == "edit"
    copy, before = new_thread(), len(list(saver.list(thread)))
    saver.prune([id_of(thread)])
    saver.copy_thread(id_of(thread), id_of(copy))
    assert len(list(saver.list(copy))) < before
    assert graph.get_state(copy).values == values


def test_a_run_that_a_delta_channel_needs_is_not_deleted(embedded, thread):
    graph, runs = noting(DeltaNotes), [unique(), unique()]
    for run in runs:
        graph.invoke({"notes": ["a"]}, {**thread, "metadata": {"run_id": run}})
    with pytest.raises(ValueError, match="rebuild the channel 'notes'"):
        graph.checkpointer.delete_for_runs(runs[:1])
    assert graph.get_state(thread).values == {"notes": ["a", 1, "a", 3]}
    graph.checkpointer.delete_for_runs(runs[1:])
    assert graph.get_state(thread).values == {"notes": ["a", 1]}


def test_deleting_leaves_nothing_behind(fleet):
    graph, threads = noting(), [new_thread() for _ in range(3)]
    saver = graph.checkpointer
    for thread in threads:
        for text in ("older", "newer"):
            graph.invoke({"notes": [], "big": text}, {**thread, "metadata": {"run_id": id_of(thread) + text}})
    saver.prune([id_of(threads[0])])
    assert graph.get_state(threads[0]).values == {"notes": [0, 1], "big": "newer"}
    assert not any(b"older" in each for each in traces(fleet, threads[0]))
    saver.prune([id_of(threads[0])], strategy="delete")
    saver.delete_thread(id_of(threads[1]))
    saver.delete_for_runs([id_of(threads[2]) + text for text in ("older", "newer")])
    assert fleet.redis.client.keys("*:graph*") == []


def test_a_checkpoint_is_whole_even_if_its_parent_was_deleted(embedded, thread):
    graph = noting()
    graph.invoke({"notes": [], "big": "kept"}, thread)
    saver, latest = graph.checkpointer, graph.checkpointer.get_tuple(thread)
    saver.delete_thread(id_of(thread))
    saver.put(latest.parent_config, latest.checkpoint, latest.metadata, {})
    assert graph.get_state(thread).values == {"notes": [0], "big": "kept"}


def test_bad_requests_are_refused_and_lose_nothing(embedded, thread):
    graph = noting()
    saver = graph.checkpointer
    graph.invoke({"notes": ["a"]}, thread)
    with pytest.raises(ValueError, match="it exists"):
        saver.copy_thread("other", id_of(thread))
    with pytest.raises(ValueError, match="no pruning strategy 'all'"):
        saver.prune([id_of(thread)], strategy="all")
    with pytest.raises(TypeError, match="not one string"):
        saver.prune(id_of(thread), strategy="delete")
    with pytest.raises(ValueError, match="needs a thread_id"):
        saver.get_tuple({})
    with pytest.raises(ValueError, match="the limit is 3000"):
        saver.put(thread, {**empty_checkpoint(), "channel_values": dict.fromkeys(map(str, range(3001)))}, {}, {})
    with pytest.raises(SerializationError, match=r"Cannot save the channel 'big' of thread .* type object"):
        saver.put(thread, {**empty_checkpoint(), "channel_values": {"big": object()}}, {}, {})
    assert graph.get_state(thread).values == {"notes": ["a", 1]}


def test_a_transcript_channel_is_refused(embedded, thread):
    transcript = pytest.importorskip("langgraph.channels.transcript")
    schema = TypedDict("Chat", {"notes": Annotated[list, transcript.TranscriptChannel(extend)]})  # noqa: UP013
    graph = StateGraph(schema).add_node("say", lambda _: {"notes": [AIMessage("hi", id="1")]}).add_edge(START, "say")
    with pytest.raises(SerializationError, match="TranscriptChannel is not supported"):
        graph.compile(RedisCheckpointSaver()).invoke({"notes": []}, thread)


def test_a_full_redis_refuses_checkpoints_but_reads_and_deletes(fleet, thread):
    graph = noting()
    graph.invoke({"notes": ["a"]}, thread)
    fleet.redis.client.config_set("maxmemory", 1)
    with pytest.raises(FuncgraphError, match="out of memory"):
        graph.invoke({"notes": ["b"]}, thread)
    assert graph.get_state(thread).values == {"notes": ["a", 1]}
    graph.checkpointer.delete_thread(id_of(thread))
    assert graph.get_state(thread).values == {}


def test_data_causes_no_import(embedded, thread, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("import dataclasses\n@dataclasses.dataclass\nclass Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)
    graph = noting()
    graph.invoke({"notes": [], "big": __import__("planted").Thing()}, thread)
    del sys.modules["planted"]
    with pytest.raises(SerializationError, match=r"Cannot load the channel 'big' .* Import 'planted'"):
        graph.get_state(thread)
    assert "planted" not in sys.modules


@dataclass
class Point:
    x: int


def test_another_serializer_is_used_only_when_it_is_passed(embedded, thread):
    graph = noting(saver=RedisCheckpointSaver(serde=JsonPlusSerializer(pickle_fallback=True)))
    graph.invoke({"notes": [], "big": Point(1)}, thread)
    assert graph.get_state(thread).values["big"] == Point(1)
    with pytest.raises(SerializationError, match="another serializer"):
        noting().get_state(thread)


def test_the_first_use_without_a_url_is_refused():
    snippet = """
        from funcgraph_dist import FuncgraphError
        from funcgraph_dist.langgraph import RedisCheckpointSaver

        saver = RedisCheckpointSaver()
        try:
            saver.get_tuple({"configurable": {"thread_id": "1"}})
        except FuncgraphError as error:
            print(error)
    """
    assert "RedisCheckpointSaver has no Redis" in run_python(snippet, env={"FUNCGRAPH_REDIS_URL": None})
