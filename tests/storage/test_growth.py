"""A value costs what is new in it, and what nothing refers to is freed."""

import base64
import random
import time

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, MessagesState, StateGraph

from funcgraph_dist import Command, RedisSaver, StorageError, configure, entrypoint, interrupt, list_runs
from funcgraph_dist.langgraph import RedisCheckpointSaver
from tests.flows import growth
from tests.flows.faults import key, keys
from tests.harness import PATIENCE, new_thread, wait_for

ONLY_THESE = {"include": ["tests.flows.growth"]}


def text(seed, size=1024):
    return base64.b64encode(random.Random(seed).randbytes(size * 3 // 4)).decode()


def forget(fleet):
    """Be a process that has seen nothing."""
    configure(lease_seconds=7)
    configure(**fleet.settings)


def stored(fleet):
    client = fleet.redis.client
    return sum(client.memory_usage(name, samples=0) or 0 for name in keys(fleet, "*") if b"inbox" not in name)


def traffic(fleet):
    stats = fleet.redis.client.info("stats")
    return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]


def settle(fleet):
    def is_due(timer):
        return timer.startswith((b"trim ", b"free "))

    wait_for(lambda: not any(map(is_due, fleet.redis.client.zrange(key(fleet, "timers"), 0, -1))), what="trimming")


def test_a_chat_stores_and_moves_only_what_is_new(fleet, thread):
    fleet.start_worker(**ONLY_THESE)
    history = [text(n) for n in range(600)]
    growth.chat.invoke(history[:580], thread)
    before, moved = stored(fleet), traffic(fleet)
    for line in history[580:]:
        result = growth.chat.invoke([line], thread)
    assert traffic(fleet) - moved < 20 * 60_000
    assert stored(fleet) - before < 20 * 20_000
    forget(fleet)
    assert result == growth.chat.get_state(thread).values == history


def test_a_state_graph_stores_only_what_is_new_and_frees_what_is_pruned(fleet, thread):
    saver, copy = RedisCheckpointSaver(), new_thread()
    builder = StateGraph(MessagesState).add_node("model", lambda state: {"messages": [AIMessage("ok")]})
    graph = builder.add_edge(START, "model").compile(checkpointer=saver)
    graph.invoke({"messages": [text(n) for n in range(200)]}, thread)
    before = stored(fleet)
    for n in range(10):
        messages = graph.invoke({"messages": [text(f"{n}")]}, thread)["messages"]
    grown = stored(fleet) - before
    assert grown < 10 * 25_000
    ids = [each["configurable"]["thread_id"] for each in (thread, copy)]
    saver.prune(ids[:1])
    saver.copy_thread(*ids)
    saver.delete_thread(ids[0])
    settle(fleet)
    assert stored(fleet) - before < grown / 3
    forget(fleet)
    assert graph.get_state(copy).values["messages"] == messages
    saver.delete_thread(ids[1])
    assert not keys(fleet, "*graph*")


def test_one_large_argument_to_many_calls_is_moved_once(fleet):
    fleet.start_worker(**ONLY_THESE)
    data, before = random.Random(0).randbytes(2**20), traffic(fleet)
    assert entrypoint()(lambda _: sum(each.result() for each in map(growth.size, [data] * 60))).invoke(0) == 60 * 2**20
    assert traffic(fleet) - before < 2.5 * 2**20


@pytest.mark.parametrize("how", ["deleted", "lost"])
def test_pieces_that_have_gone_are_sent_again(fleet, thread, how):
    fleet.start_worker(**ONLY_THESE)
    history = [text(n) for n in range(50)]

    @entrypoint(checkpointer=RedisSaver())
    def flow(count, *, writer):
        if how == "lost":
            fleet.redis.client.delete(*keys(fleet, "blobs:*"), *keys(fleet, "shares:*"), "none")
        writer(history[: count - 5])
        return growth.reply(history[:count]).result()

    flow.invoke(40, thread)
    if how == "deleted":
        RedisSaver().delete_thread(thread["configurable"]["thread_id"])
    run = list(flow.stream(41, thread, stream_mode=["custom", "values"]))
    forget(fleet)
    assert run == [("custom", history[:36]), ("values", history[:41])]
    assert flow.get_state(thread).values == history[:41]


def test_a_damaged_piece_is_an_error_and_never_a_wrong_value(fleet, thread):
    flow = entrypoint(checkpointer=RedisSaver())(lambda _: random.Random(0).randbytes(50_000))
    flow.invoke(0, thread)
    (blobs,), client = keys(fleet, "blobs:*"), fleet.redis.client
    field, record = max(client.hgetall(blobs).items(), key=lambda pair: len(pair[1]))
    client.hset(blobs, field, record[:-1] + bytes([record[-1] ^ 1]))
    forget(fleet)
    with pytest.raises(StorageError, match="gone from Redis"):
        flow.get_state(thread)


@pytest.mark.parametrize("size", [300, 4096, 4097, 9000, 2**17 + 1, 5 * 2**20])
@pytest.mark.parametrize("kind", ["zeros", "noise", "text"])
def test_any_value_comes_back_from_another_thread_through_the_cache(distributed, size, kind):
    value = {"zeros": bytes(size), "noise": random.Random(size).randbytes(size), "text": text(size, size)}[kind]
    first, second, salt = new_thread(), new_thread(), time.time()
    made = growth.cached.start((value, salt), first).result(PATIENCE)
    RedisSaver().delete_thread(first["configurable"]["thread_id"])
    assert growth.cached.start((value, salt), second).result(PATIENCE) == made
    assert made[0] == value


@pytest.mark.parametrize("seed", range(3))
def test_keep_runs_bounds_a_thread_and_keeps_all_that_is_needed(fleet, thread, seed):
    """Turns slide a window over a conversation. Some fail, pause or fork, and a nested flow has a memory of its own."""
    chance, failing = random.Random(seed), []

    @entrypoint(checkpointer=True)
    def memory(line, *, previous=None):
        return entrypoint.final(value=previous, save=previous or line * 5)

    @entrypoint(checkpointer=RedisSaver(keep_runs=2))
    def flow(turn, *, previous=None):
        line, how = turn
        if failing:
            raise KeyError(failing.pop())
        if how == "pause":
            interrupt(line * 9)
        if how == "recall":
            assert memory.invoke(line) in (None, text("first") * 5)
        return [*(previous or [])[-29:], line]

    state = flow.invoke((text("first"), "recall"), thread)
    for n in range(70):
        line, how = text(n), chance.choice(["plain", "plain", "pause", "fail", "give up", "fork", "recall"])
        config = thread
        if how in ("fail", "give up"):
            failing.append(n)
            with pytest.raises(KeyError):
                flow.invoke((line, how), thread)
            if how == "give up":
                continue
        elif how == "fork":
            settle(fleet)
            if ends := [each for each in flow.get_state_history(thread) if not each.next]:
                config, state = ends[-1].config, ends[-1].values
        result = flow.invoke(None if how == "fail" else (line, how), config, durability=chance.choice(["sync", "exit"]))
        if how in ("pause", "recall") or n % 10 == 0:
            settle(fleet)
            forget(fleet)
        state = [*state[-29:], line]
        assert (flow.invoke(Command(resume=1), thread) if how == "pause" else result) == state
    for _ in range(2):
        flow.invoke(("last", "recall"), thread)
    settle(fleet)
    forget(fleet)
    assert len(list_runs().runs) == len(keys(fleet, "journal:*")) == 2
    assert [each.values[-1] for each in flow.get_state_history(thread) if not each.next] == ["last", "last"]
    (blobs,) = keys(fleet, "blobs:*")
    assert sum(map(len, fleet.redis.client.hvals(blobs))) < 45_000
    RedisSaver().delete_thread(thread["configurable"]["thread_id"])
    assert not [name for kind in ("blobs", "shares", "holds", "released") for name in keys(fleet, f"{kind}:*")]


def test_keep_runs_works_embedded(embedded, thread):
    flow = entrypoint(checkpointer=RedisSaver(keep_runs=1))(
        lambda n, *, previous=None: (previous or "") + text(n, 4000)
    )
    for n in range(6):
        result = flow.invoke(n, thread)
    wait_for(lambda: len(list(flow.get_state_history(thread))) == 2, what="older checkpoints to go")
    assert flow.get_state(thread).values == result == "".join(text(n, 4000) for n in range(6))


def test_history_ends_where_keep_runs_has_cut_it(fleet, thread):
    flow = entrypoint(checkpointer=RedisSaver(keep_runs=2))(lambda n: text(n, 9000))
    for n in range(3):
        flow.invoke(n, thread)
    settle(fleet)
    assert [bool(each.parent_config) for each in flow.get_state_history(thread)] == [True, True, True, False]
    forget(fleet)
    history = flow.get_state_history(thread)
    assert next(history).values == text(2, 9000)
    for n in (3, 4):
        flow.invoke(n, thread)
    settle(fleet)
    assert len(list(history)) <= 1


def test_a_copy_onto_a_thread_that_was_just_emptied_is_whole(fleet):
    saver, value = RedisCheckpointSaver(), text(0, 3 * 2**20)
    checkpoint = {**empty_checkpoint(), "channel_values": {"text": value}, "channel_versions": {"text": 1}}
    saver.put({"configurable": {"thread_id": "live"}}, checkpoint, {"run_id": "only"}, {"text": 1})
    saver.put({"configurable": {"thread_id": "backup"}}, checkpoint, {}, {"text": 1})
    saver.delete_for_runs(["only"])
    saver.copy_thread("backup", "live")
    settle(fleet)
    forget(fleet)
    assert saver.get({"configurable": {"thread_id": "live"}})["channel_values"] == {"text": value}
