"""Tokens from workers, and messages as values."""

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage, ToolMessage
from langgraph import types as lg
from langgraph.graph import START, MessagesState, StateGraph

from funcgraph_dist import Command, RedisSaver, entrypoint, interrupt
from tests.harness import new_thread
from tests.langgraph import flows


@pytest.fixture(params=["entrypoint", "graph", "entrypoint in a graph"])
def caller(request, way):
    """Makes something to stream, which calls a task and returns its reply."""

    def build(task, *args):
        def body(state):
            return {"messages": [(yield task(*args))]}

        node = way.node(body) if request.param == "graph" else entrypoint()(way.node(body))
        if request.param == "entrypoint":
            return node
        return StateGraph(MessagesState).add_node("reply", node).add_edge(START, "reply").compile()

    return build


@pytest.mark.parametrize("task", [flows.say, flows.say_async], ids=["sync task", "async task"])
def test_tokens_arrive_as_they_are_made_and_only_once(way, caller, task, log):
    streamed = caller(task, "one two", log.path)
    pairs = way.stream(streamed, {"messages": []}, stream_mode="messages", each=lambda _: log.add("go") and None)
    assert [(type(chunk), chunk.content) for chunk, _ in pairs] == [
        (AIMessageChunk, word) for word in ("one", "two", "")
    ]
    assert {(metadata["task"], metadata["attempt"]) for _, metadata in pairs} == {(task.__name__, 1)}


def test_the_metadata_tells_attempts_apart(way, caller, log):
    pairs = way.stream(caller(flows.say_twice, log), {"messages": []}, stream_mode="messages")
    assert [(chunk.content, data["attempt"]) for chunk, data in pairs if chunk.content] == [("try1", 1), ("try2", 2)]
    assert len({data["task_id"] for _, data in pairs}) == 1


def test_a_models_own_metadata_and_tags_count(way, caller):
    config = {"metadata": {"document": "a.txt"}, "tags": ["draft"]}
    pairs = way.stream(caller(flows.say, "one", "", config), {"messages": []}, stream_mode="messages")
    assert [(data["document"], data["tags"]) for _, data in pairs] == [("a.txt", ["draft"])] * 2


def test_a_body_streams_its_own_model_once(worker):
    @entrypoint()
    def flow(state):
        return {"out": flows.Echo().invoke("one two")}

    for streamed in (flow, flows.chain(flow)):
        assert [chunk.content for chunk, _ in streamed.stream({"given": 0}, stream_mode="messages")] == [
            "one",
            "two",
            "",
        ]


def test_a_node_that_streams_a_body_gets_its_tokens_and_so_does_the_graph_once(worker):
    flow = entrypoint()(lambda text: flows.Echo().invoke(text))
    graph = flows.chain(lambda _: {"out": [chunk.text for chunk, _ in flow.stream("one two", stream_mode="messages")]})
    assert graph.invoke({"given": 0})["out"] == ["one", "two", ""]
    assert [chunk.text for chunk, _ in graph.stream({"given": 0}, stream_mode="messages")] == ["one", "two", ""]


def test_a_model_that_cannot_stream_gives_one_whole_message(worker):
    def body(state):
        return {"out": flows.say_whole("one two").result()}

    for streamed in (entrypoint()(body), flows.chain(body)):
        ((message, _),) = streamed.stream({"given": 0}, stream_mode="messages")
        assert (type(message), message.content) == (AIMessage, "one two")


def test_streaming_can_be_turned_off(worker):
    flow = entrypoint()(lambda config_of_model: flows.say("one two", "", config_of_model).result())
    assert list(flow.stream({"tags": ["nostream"]}, stream_mode="messages")) == []
    assert list(flow.stream({}, new_thread(stream_tokens=False), stream_mode="messages")) == []


def test_a_model_streams_only_for_a_reader(worker):
    """Echo drops its spaces when it streams."""

    def body(state):
        return {"out": flows.say("one two").result().text}

    flow, nested = entrypoint(RedisSaver())(body), entrypoint()(body)
    for caller in (flow, entrypoint(RedisSaver())(lambda state: nested.invoke(state)), flows.chain(body)):
        assert caller.invoke({"given": 0}, new_thread())["out"] == "one two"
        assert list(caller.stream({"given": 0}, new_thread(), stream_mode="values"))[-1]["out"] == "one two"

    def reader(state):
        return {"out": [chunk.text for chunk, _ in nested.stream(state, stream_mode="messages")]}

    for caller in (entrypoint(RedisSaver())(reader), flows.chain(reader)):
        assert caller.invoke({"given": 0}, new_thread())["out"] == ["one", "two", ""]


def test_an_invoked_run_keeps_its_tokens_if_asked(worker):
    flow, thread = entrypoint(RedisSaver())(lambda text: flows.say(text).result()), new_thread(stream_tokens=True)
    flow.invoke("one two", thread)
    assert [chunk.data[0].text for chunk in flow.attach(thread).stream("messages")] == ["one", "two", ""]


def test_messages_survive_the_trip_and_replay(worker, thread):
    usage = {"input_tokens": 3, "output_tokens": 5, "total_tokens": 8, "input_token_details": {"cache_read": 2}}
    values = [
        HumanMessage([{"type": "text", "text": "hi"}], id="1", extra="kept"),
        AIMessage("", tool_calls=[{"name": "f", "args": {"at": (1, 2)}, "id": "c"}], usage_metadata=usage),
        ToolMessage("ok", tool_call_id="c", artifact={"raw": b"\xff", "nested": AIMessage("in")}, status="error"),
        AIMessageChunk("", tool_call_chunks=[{"name": "f", "args": '{"a', "id": "c", "index": 0}]),
        RemoveMessage("1"),
        AIMessage("text").text,
        lg.Command(update={"a": 1}, goto=[lg.Send("node", {"b": 2})]),
    ]
    seen = []

    @entrypoint(checkpointer=RedisSaver())
    def flow(given):
        seen.append(flows.identity(given).result())
        return interrupt("ok?")

    flow.invoke(values, thread)
    flow.invoke(Command(resume="yes"), thread)
    assert seen == [values, values]
    assert [type(each) for each in seen[1]] == [type(each) for each in values]
