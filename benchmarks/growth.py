"""What growing and large values cost in Redis's memory and on the wire.

These are sizes, so load on the machine does not change them. Memory is Redis's own `used_memory`, less its clients'
buffers, and includes the stream events that expire an hour after their run.
"""

import base64
import random
import sqlite3
import tempfile
import time
from pathlib import Path

from benchmarks import flows
from benchmarks.rig import Figure, our_fleet
from tests.flows import growth
from tests.harness import new_thread

MARKS = (200, 500, 2000)
GRAPH_MARKS = (200, 500)  # LangGraph encodes and merges every message at every step, so its time is quadratic.
SQLITE_TURNS = 200
WINDOW = 100


def line(turn):
    """1 KB of text that is as random as text can be."""
    return base64.b64encode(random.Random(turn).randbytes(768)).decode()


def memory(fleet):
    info = fleet.redis.client.info("memory")
    return info["used_memory"] - info["mem_clients_normal"]


def traffic(fleet):
    stats = fleet.redis.client.info("stats")
    return stats["total_net_input_bytes"], stats["total_net_output_bytes"]


def check(result, expected):
    if result != expected:
        raise AssertionError(f"A benchmark gave a wrong result: {result!r:.200}")


def per_turn(fleet, label, take_turn, marks):
    """Take the turns, and give the mean cost of all so far and of the latest ones at each mark."""
    used = {0: memory(fleet)}
    for turn in range(1, marks[-1] + 1):
        take_turn(turn)
        if turn % WINDOW == 0:
            used[turn] = memory(fleet)
        if turn in marks:
            yield Figure(
                f"Redis memory per turn of {label}, over {turn:,} turns", (used[turn] - used[0]) / turn / 1e3, "KB"
            )
            latest = (used[turn] - used[turn - WINDOW]) / WINDOW / 1e3
            yield Figure(f"the same, in the last {WINDOW} of them", latest, "KB")


def chat():
    """The history is kept in `previous`, passed to a task on a worker, and returned by both."""
    with our_fleet(include=["tests.flows.growth"]) as fleet:
        thread, history, moved = new_thread(), [], []

        def take_turn(turn):
            history.append(line(turn))
            before = sum(traffic(fleet)) if turn > MARKS[-1] - WINDOW else None
            check(growth.chat.invoke(history[-1:], thread), history)
            if before:
                moved.append(sum(traffic(fleet)) - before)

        growth.chat.invoke([line(0)], new_thread())
        yield from per_turn(fleet, "a chat", take_turn, MARKS)
        label = (
            f"bytes to and from Redis for turn {len(history):,}, whose history is {sum(map(len, history)) / 1e6:.1f} MB"
        )
        yield Figure(label, moved[-1] / 1e3, "KB")
        yield Figure(f"the same, the most of the last {WINDOW} turns", max(moved) / 1e3, "KB")


def graph_turns(saver):
    """A function that takes a turn in a new thread of a `StateGraph`: 1 KB from the user, and a short answer."""
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph

    builder = StateGraph(MessagesState).add_node("model", lambda state: {"messages": [AIMessage("ok")]})
    graph, thread = builder.add_edge(START, "model").compile(checkpointer=saver), new_thread()

    def take_turn(turn):
        messages = graph.invoke({"messages": [line(turn)]}, thread)["messages"]
        check((len(messages), messages[-2].content), (2 * turn, line(turn)))

    return take_turn


def state_graph():
    from langgraph.checkpoint.sqlite import SqliteSaver

    from funcgraph_dist.langgraph import RedisCheckpointSaver

    with our_fleet(workers=0) as fleet:
        graph_turns(RedisCheckpointSaver())(1)
        yield from per_turn(fleet, "a `StateGraph`", graph_turns(RedisCheckpointSaver()), GRAPH_MARKS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "threads.db")
        connection = sqlite3.connect(path, check_same_thread=False)
        take_turn = graph_turns(SqliteSaver(connection))
        for turn in range(1, SQLITE_TURNS + 1):
            take_turn(turn)
        connection.close()  # This folds the write-ahead log into the file.
        size = path.stat().st_size / SQLITE_TURNS / 1e3
        yield Figure(f"the file of LangGraph's SQLite saver per turn, over {SQLITE_TURNS} turns", size, "KB")


def shared_argument():
    size, calls = 5 * 10**6, 200
    with our_fleet(include=["tests.flows.growth"]) as fleet:
        data, before = random.randbytes(size), traffic(fleet)
        flow = flows.saved(lambda _: [future.result() for future in [growth.size(data) for _ in range(calls)]])
        check(flow.invoke(0, new_thread()), [size] * calls)
        for way, start, end in zip(("to", "from"), before, traffic(fleet), strict=True):
            yield Figure(
                f"bytes {way} Redis for one 5 MB argument to {calls} calls on one worker", (end - start) / 1e6, "MB"
            )


def finished_call():
    values = list(range(20_000))
    with our_fleet() as fleet:
        flows.fan_out.invoke(("echo", [0]), new_thread())
        before = memory(fleet)
        check(flows.fan_out.invoke(("echo", values), new_thread()), values)
        time.sleep(2.5)  # The last jobs and outcomes leave their inboxes at the next tick.
        yield Figure("Redis memory per finished call", (memory(fleet) - before) / len(values), "B")
