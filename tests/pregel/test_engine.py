"""Hand-built graphs of several nodes."""

import asyncio
import contextlib
import threading
from dataclasses import dataclass

import pytest

from funcgraph_dist import (
    ChannelWrite,
    ChannelWriteEntry,
    Command,
    EphemeralValue,
    GraphRecursionError,
    InvalidUpdateError,
    LastValue,
    Pregel,
    PregelNode,
    RedisSaver,
    ReplayError,
    entrypoint,
)
from tests.flows.basic import Declined, aecho, ask, echo
from tests.forms import both_forms


def node(reads, func, writes, **options):
    writers = [ChannelWrite([ChannelWriteEntry(writes, skip_none=True)])]
    return PregelNode(channels=reads, triggers=reads, bound=func, writers=writers, **options)


def diamond(left, right, **options):
    """`left` and `right` both read "a", and then "join" puts their results into "d"."""
    return Pregel(
        nodes={
            "left": node("a", left, "b"),
            "right": node("a", right, "c"),
            "join": node(["b", "c"], lambda both: (both["b"], both["c"]), "d"),
        },
        channels={"a": EphemeralValue(int), "b": LastValue(int), "c": LastValue(int), "d": LastValue(tuple)},
        **{"input_channels": "a", "output_channels": "d"} | options,
    )


@both_forms
def test_nodes_of_a_superstep_run_side_by_side_and_call_tasks(mode, via):
    both_running = threading.Barrier(2, timeout=30)

    def left(number):
        both_running.wait()
        return echo(number + 1).result()

    async def right(number):
        await asyncio.to_thread(both_running.wait)
        return await aecho(number * 10)

    assert via(diamond(left, right)).invoke(2) == (3, 20)


def test_lists_of_channels_take_and_give_dicts(distributed):
    graph = diamond(abs, str, input_channels=["a"], output_channels=["a", "b", "d"])
    assert graph.invoke({"a": -1}) == {"b": 1, "d": (1, "-1")}
    assert list(graph.stream({"a": -1})) == [{"b": 1, "c": "-1"}, {"b": 1, "c": "-1", "d": (1, "-1")}]
    assert list(graph.stream({"a": -1}, stream_mode="updates"))[-1] == {"join": {"d": (1, "-1")}}
    with pytest.raises(InvalidUpdateError, match="keys among"):
        graph.invoke({"z": 1})


@pytest.mark.parametrize("stop", ["pause", "failure"])
def test_a_node_that_finished_does_not_run_again(distributed, log, thread, stop):
    def right(_):
        if stop == "pause":
            return ask("?").result()
        if log.add("right") == 1:
            raise Declined(1)
        return "yes"

    graph = diamond(lambda _: log.add("left"), right, checkpointer=RedisSaver())
    with contextlib.suppress(Declined):
        graph.invoke(0, thread)
    assert [(task.name, task.result) for task in graph.get_state(thread).tasks] == [("left", {"b": 1}), ("right", None)]
    assert graph.invoke(Command(resume="yes") if stop == "pause" else None, thread) == (1, "yes")


def test_a_thread_whose_next_node_is_gone_says_so_and_keeps_its_question(distributed, thread):
    graph = diamond(abs, lambda _: ask("?").result(), checkpointer=RedisSaver())
    graph.invoke(-1, thread)
    graph.nodes["other"] = graph.nodes.pop("right")
    with pytest.raises(ReplayError, match="node 'right'"):
        graph.invoke(Command(resume=2), thread)
    graph.nodes["right"] = graph.nodes.pop("other")
    assert graph.invoke(Command(resume=3), thread) == (1, 3)


def test_an_update_as_one_node_triggers_the_next(distributed, thread):
    graph = diamond(abs, abs, checkpointer=RedisSaver())
    graph.invoke(1, thread)
    with pytest.raises(InvalidUpdateError, match="as_node"):
        graph.update_state(thread, 7)
    graph.update_state(thread, 7, as_node="left")
    assert graph.get_state(thread).next == ("join",)
    assert graph.invoke(None, thread) == (7, 1)


def test_a_loop_ends_by_itself_or_at_the_recursion_limit_and_can_go_on(distributed, thread):
    graph = Pregel(
        nodes={"count": node("n", lambda n: echo(n + 1).result() if n < 5 else None, "n")},
        channels={"n": LastValue(int)},
        input_channels="n",
        output_channels="n",
        checkpointer=RedisSaver(),
    )
    with pytest.raises(GraphRecursionError, match="after 3 supersteps"):
        graph.invoke(0, thread | {"recursion_limit": 3})
    assert graph.get_state(thread).values == {"n": 3}
    assert graph.invoke(None, thread) == 5


def test_two_writes_to_a_channel_in_one_superstep_are_refused_unless_it_allows_them(distributed):
    def graph(channel):
        nodes = {"one": node("a", abs, "b"), "two": node("a", str, "b")}
        return Pregel(nodes=nodes, channels={"a": LastValue(), "b": channel}, input_channels="a", output_channels="b")

    with pytest.raises(InvalidUpdateError, match="'b' was written 2 times"):
        graph(LastValue()).invoke(1)
    assert graph(EphemeralValue(guard=False)).invoke(1) == "1"


def test_a_node_can_be_an_entrypoint(distributed, thread):
    graph = diamond(entrypoint()(lambda _: ask("?").result()), abs, checkpointer=RedisSaver())
    graph.invoke(-1, thread)
    assert graph.invoke(Command(resume="yes"), thread) == ("yes", 1)


def test_a_graph_that_cannot_run_is_refused_when_built():
    with pytest.raises(ValueError, match="uses the channel 'e'"):
        diamond(abs, abs, output_channels="e")
    with pytest.raises(ValueError, match="would start no node"):
        diamond(abs, abs, input_channels="d")
    with pytest.raises(NotImplementedError, match="interrupt_before_nodes"):
        diamond(abs, abs, interrupt_before_nodes=["join"])
    with pytest.raises(TypeError, match="The channel 'a' cannot be a list"):
        Pregel(nodes={}, channels={"a": []}, input_channels="a", output_channels="a")


@dataclass
class Order:
    cents: int


def test_json_schemas_come_from_the_annotations():
    @entrypoint(context_schema=Order)
    def flow(order: "Order") -> entrypoint.final[list[str], int]: ...

    assert flow.get_input_jsonschema()["properties"] == {"cents": {"title": "Cents", "type": "integer"}}
    assert flow.get_context_jsonschema() == flow.get_input_jsonschema()
    assert flow.get_output_jsonschema() == {"title": "flowOutput", "type": "array", "items": {"type": "string"}}
    assert list(diamond(abs, abs, output_channels=["b", "d"]).get_output_jsonschema()["properties"]) == ["b", "d"]
