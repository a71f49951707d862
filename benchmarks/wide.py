"""Every feature through every interface, at a usual size and at ten times that. The cost per item should not rise."""

import asyncio
import subprocess
import sys
from typing import TypedDict

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, StateGraph

from benchmarks import flows
from benchmarks.rig import Figure, our_fleet, seconds
from funcgraph_dist import Command, RedisStore, configure, list_runs
from funcgraph_dist.dashboard.pages import create_app
from funcgraph_dist.langgraph import RedisCheckpointSaver
from tests.harness import new_thread, unique


def calls(flow, name, invoke=lambda flow, *args: flow.invoke(*args)):
    def case(size):
        values = list(range(size))
        return seconds(lambda: invoke(flow, (name, values), new_thread()), values, 3)

    return case


def ainvoke(flow, *args):
    return asyncio.run(flow.ainvoke(*args))


def streamed(flow, *args):
    return list(flow.stream(*args, stream_mode=["updates", "debug", "values"]))[-2][1]


def astreamed(flow, *args):
    async def last():
        return [chunk async for chunk in flow.astream(*args)][-1][flow.name]

    return asyncio.run(last())


def started(flow, *args):
    return list(flow.start(*args).stream())[-1].data[flow.name]


def conversation(size):
    messages = [(AIMessage if n % 2 else HumanMessage)(f"Message {n}. " * 30, id=unique()) for n in range(size)]
    return seconds(lambda: flows.in_sequence.invoke(("echo", [messages]), new_thread()), [messages], 3)


def resume(size):
    def paused():
        flows.then_ask.invoke(size, thread := new_thread())
        return (thread,)

    return seconds(lambda thread: flows.then_ask.invoke(Command(resume=1), thread), [sum(range(size)), 1], 3, paused)


def history(size):
    thread = new_thread()
    for _ in range(size):
        flows.turn.invoke(1, thread)
    return seconds(lambda: len(list(flows.turn.get_state_history(thread))), 2 * size, 3)


def listing(size):
    flows.turn.batch([1] * size, [new_thread() for _ in range(size)])
    return seconds(lambda: len(list_runs(limit=size).runs), size, 3)


def store_puts(size):
    store, namespace = RedisStore(), (unique(),)
    return seconds(lambda: [store.put(namespace, str(n), {"n": n}) for n in range(size)], [None] * size, 3)


def store_search(size):
    store, namespace = RedisStore(), (unique(),)
    for n in range(size):
        store.put(namespace, str(n), {"n": n})
    return seconds(lambda: len(store.search(namespace, filter={"n": {"$gte": 1}}, limit=size)), size - 1, 3)


class State(TypedDict):
    n: int


def graph_steps(size):
    builder = StateGraph(State).add_node("add", lambda state: {"n": flows.echo(state["n"]).result() + 1})
    builder.add_edge(START, "add").add_conditional_edges("add", lambda state: "add" if state["n"] < size else "__end__")
    graph = builder.compile(RedisCheckpointSaver())
    return seconds(lambda: graph.invoke({"n": 0}, new_thread()), {"n": size}, 3)


def finished_run(size):
    flows.fan_out.invoke(("echo", list(range(size))), thread := new_thread())
    return thread


def show(size):
    command = [sys.executable, "-m", "funcgraph_dist.cli", "show", finished_run(size)["configurable"]["thread_id"]]
    return seconds(lambda: subprocess.run(command, capture_output=True).returncode, 0, 3)


def dashboard(size):
    """The server's share. The page has 200 rows at any size, so the browser's is fixed."""
    client = create_app(None).test_client()
    page = f"/runs/{flows.fan_out.attach(finished_run(size)).id}"
    return seconds(lambda: f"200 of {size:,}" in client.get(page).text, True, 3)


DISTRIBUTED = {
    "sync calls in sequence": (100, calls(flows.in_sequence, "echo")),
    "async calls in sequence": (100, calls(flows.async_sequence, "aecho", ainvoke)),
    "gather of async calls": (1000, calls(flows.async_fan_out, "aecho", ainvoke)),
    "parents with one child each": (500, calls(flows.fan_out, "parent")),
    "cache hits in a fan-out": (1000, calls(flows.fan_out, "cached")),
    "fan-out under stream(), three modes": (1000, calls(flows.fan_out, "echo", streamed)),
    "fan-out under astream()": (1000, calls(flows.async_fan_out, "aecho", astreamed)),
    "fan-out in a started run, followed": (1000, calls(flows.fan_out, "echo", started)),
    "messages in, through a task and out": (200, conversation),
    "finished calls on resume": (2000, resume),
    "turns in get_state_history": (100, history),
    "runs in list_runs": (100, listing),
    "store puts": (200, store_puts),
    "items in a filtered store search": (500, store_search),
    "StateGraph steps that call a task, RedisCheckpointSaver": (50, graph_steps),
    "calls in funcgraph show": (2000, show),
    "calls in the dashboard's page of a run": (2000, dashboard),
}
EMBEDDED = {
    "embedded calls in sequence": (30, calls(flows.in_sequence, "echo")),
    "embedded fan-out": (200, calls(flows.fan_out, "echo")),
}


def measure(cases):
    for label, (size, case) in cases.items():
        usual, large = (case(count) / count * 1e6 for count in (size, 10 * size))
        yield Figure(label, large, "µs", usual, setup=f"{size:,}")


def wide():
    with our_fleet(include=["langchain_core.messages"]):
        yield from measure(DISTRIBUTED)
    configure(redis_url="memory://")
    yield from measure(EMBEDDED)
