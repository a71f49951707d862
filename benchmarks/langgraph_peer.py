"""Replay, cache, streams and long threads beside LangGraph in one process, and calls from a real `StateGraph`."""

import statistics
import time
from functools import partial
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
from benchmarks.celery_peer import call, numbers
from benchmarks.rig import Figure, both_fleets, echoes, once, our_fleet, race, seconds
from benchmarks.stock import make_app
from tests.harness import new_thread

PEER = "LangGraph"
# Memory does not outlast a crash, so LangGraph gives up nothing here if it saves only on exit.
DURABILITIES = {f'`durability="{mode}"`': {"durability": mode} for mode in ("async", "exit")}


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


def versus(fleet, make_side, *args, **kwargs):
    """Race `make_side(flows, options of invoke)` on ours, and on LangGraph in each of its modes."""
    peers = {name: make_side(_theirs(), options) for name, options in DURABILITIES.items()}
    return race(fleet, {"ours": make_side(flows, {})}, peers, *args, **kwargs)


def resume():
    """LangGraph's cost per call rises with the size of the run, so one size alone would mislead."""

    def side(work, options):
        answer = (funcgraph_dist.Command if work is flows else Command)(resume="yes")

        def one_round(count):
            work.then_ask.invoke(count, thread := new_thread(), **options)
            return seconds(lambda: work.then_ask.invoke(answer, thread, **options), [sum(range(count)), "yes"], 1)

        return one_round

    def figure(count, took, peer, setup):
        return Figure(f"resuming a run of {count:,} finished calls", took * 1000, "ms", peer * 1000, PEER, setup)

    with our_fleet() as fleet:
        for count, rounds in ((10, 9), (100, 5), (1000, 3)):
            took, peer, setup = versus(fleet, side, count, heat=10, rounds=rounds)
            yield figure(count, took * count, peer * count, setup)
        # LangGraph takes most of a minute to make these calls, so each side has one round.
        yield figure(10_000, side(flows, {})(10_000), side(_theirs(), DURABILITIES[setup])(10_000), setup)


def cache_hit():
    def side(work, options):
        return once(lambda count: work.in_sequence.invoke(("cached", numbers(count)), new_thread(), **options), numbers)

    with our_fleet() as fleet:
        took, peer, setup = versus(fleet, side, 200, heat=200)  # The heat fills the cache.
    yield Figure("a cache hit", took * 1000, "ms", peer * 1000, PEER, setup)


def chunks():
    def side(work, options):
        def stream(count):
            return list(work.in_sequence.stream(("chatter", [count]), new_thread(), stream_mode="custom", **options))

        return once(stream, numbers)

    with our_fleet() as fleet:
        took, peer, setup = versus(fleet, side, 10_000, heat=1000)
    yield Figure("10,000 chunks streamed from a task", 1 / took, "chunks/s", 1 / peer, PEER, setup)


def turns():
    def thread_of(work, options):
        """The milliseconds of each turn."""
        for _ in range(20):
            work.turn.invoke(1, new_thread(), **options)
        turn = partial(work.turn.invoke, 1, new_thread(), **options)
        for number in range(1, 1011):
            yield seconds(turn, number, 1, collect=False) * 1000

    threads = {"ours": thread_of(flows, {})} | {name: thread_of(_theirs(), each) for name, each in DURABILITIES.items()}
    times = {name: [] for name in threads}
    with our_fleet():
        for _ in range(101):
            for name, thread in threads.items():
                times[name] += [next(thread) for _ in range(10)]
    for label, around in (("10", slice(20)), ("1,000", slice(-20, None))):
        medians = {name: statistics.median(each[around]) for name, each in times.items()}
        setup = min(DURABILITIES, key=medians.get)
        yield Figure(f"turn {label} of a thread, with one call", medians["ours"], "ms", medians[setup], PEER, setup)


class State(TypedDict):
    values: list[int]


def from_a_node():
    def side(task, **config):
        def node(state):
            return {"values": [future.result() for future in [task(value) for value in state["values"]]]}

        def invoke(count):
            return graph.invoke({"values": numbers(count)}, new_thread() | config, durability="exit")["values"]

        graph = StateGraph(State).add_node(node).add_edge(START, "node").compile(InMemorySaver())
        return once(invoke, numbers)

    def glue(echo):
        return langgraph.func.task(lambda value: call(echo, value))

    with both_fleets() as (fleet, url):
        peers = {
            f"{pool}, `max_concurrency={width}`": side(glue(echo), max_concurrency=width)
            for pool, echo in echoes(make_app(url, url)).items()
            for width in (4, 16, 64)
        }
        took, peer, setup = race(fleet, {"ours": side(flows.echo)}, peers, 1000, heat=150, rounds=3)
    measure = "fan-out of 1,000 from a `StateGraph` node; the peer is LangGraph's `@task` around `delay().get()`"
    yield Figure(measure, 1 / took, "calls/s", 1 / peer, "Celery", setup)


def token_delay():
    with our_fleet():
        stream = flows.in_sequence.stream(("tokens", [400]), new_thread(), stream_mode="messages")
        delays = [time.time() - float(chunk.content) for chunk, _ in stream if chunk.content]
    assert len(delays) == 400
    yield Figure("a token from worker to caller", statistics.median(delays) * 1000, "ms")
