"""Replay, cache, streams and long threads beside LangGraph in one process, and calls from a real `StateGraph`."""

import statistics
import time
from types import SimpleNamespace
from typing import TypedDict

import langgraph.func
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, StateGraph
from langgraph.types import CachePolicy, Command, interrupt

import funcgraph_dist
from benchmarks import flows
from benchmarks.rig import Figure, our_fleet, seconds
from tests.harness import new_thread

PEER = "LangGraph, in memory"


def _theirs():
    """`flows` again, on LangGraph."""
    saved = langgraph.func.entrypoint(checkpointer=InMemorySaver(), cache=InMemoryCache())

    @langgraph.func.task
    def echo(value):
        return value

    @langgraph.func.task(cache_policy=CachePolicy())
    def cached(value):
        return value

    @langgraph.func.task
    def chatter(count):
        write = get_stream_writer()
        for n in range(count):
            write(n)
        return count

    @saved
    def in_sequence(request):
        return [{"cached": cached, "chatter": chatter}[request[0]](value).result() for value in request[1]]

    @saved
    def then_ask(count):
        return [sum(future.result() for future in [echo(n) for n in range(count)]), interrupt("go?")]

    @saved
    def turn(number, *, previous=None):
        return (previous or 0) + echo(number).result()

    return SimpleNamespace(in_sequence=in_sequence, then_ask=then_ask, turn=turn)


def resume(_):
    def measure(side, command, rounds):
        def paused():
            side.then_ask.invoke(10_000, thread := new_thread())
            return (thread,)

        answer = command(resume="yes")
        return seconds(lambda thread: side.then_ask.invoke(answer, thread), [sum(range(10_000)), "yes"], rounds, paused)

    peer = measure(_theirs(), Command, 1)  # making its 10,000 calls takes most of a minute
    with our_fleet():
        yield Figure("resuming 10,000 finished calls", measure(flows, funcgraph_dist.Command, 3), "s", peer, PEER)


def cache_hit(_):
    def measure(side):
        values = list(range(200))
        side.in_sequence.invoke(("cached", values), new_thread())
        return seconds(lambda: side.in_sequence.invoke(("cached", values), new_thread()), values) / 200 * 1000

    with our_fleet():
        yield Figure("a cache hit", measure(flows), "ms", measure(_theirs()), PEER)


def chunks(_):
    def measure(side):
        def stream():
            return list(side.in_sequence.stream(("chatter", [10_000]), new_thread(), stream_mode="custom"))

        return 10_000 / seconds(stream, list(range(10_000)))

    with our_fleet():
        yield Figure("10,000 chunks streamed from a task", measure(flows), "chunks/s", measure(_theirs()), PEER)


def turns(_):
    def measure(side):
        thread, times = new_thread(), []
        for number in range(1, 1011):
            times.append(seconds(lambda: side.turn.invoke(1, thread), number, 1, collect=False) * 1000)
        return statistics.median(times[:20]), statistics.median(times[-20:])

    with our_fleet():
        for number, ours, peer in zip(("10", "1,000"), measure(flows), measure(_theirs()), strict=True):
            yield Figure(f"turn {number} of a thread", ours, "ms", peer, PEER)


class State(TypedDict):
    values: list[int]


def from_a_node(stock):
    values = list(range(1000))

    def measure(call, **config):
        def node(state):
            return {"values": [future.result() for future in [call(value) for value in state["values"]]]}

        graph = StateGraph(State).add_node(node).add_edge(START, "node").compile(InMemorySaver())
        return seconds(lambda: graph.invoke({"values": values}, new_thread() | config), {"values": values}, 3)

    def with_glue(echo):
        glue = langgraph.func.task(lambda value: echo.delay(value).get())
        return min(measure(glue, max_concurrency=width) for width in (8, 64))

    peer, pool = stock.best(with_glue)
    with our_fleet():
        ours = 1000 / measure(flows.echo)
    yield Figure(
        "fan-out of 1,000 from a StateGraph node", ours, "calls/s", 1000 / peer, f"LangGraph's @task on {pool}"
    )


def token_delay(_):
    with our_fleet():
        stream = flows.in_sequence.stream(("tokens", [400]), new_thread(), stream_mode="messages")
        delays = [time.time() - float(chunk.content) for chunk, _ in stream if chunk.content]
    assert len(delays) == 400
    yield Figure("a token from worker to caller", statistics.median(delays) * 1000, "ms")
