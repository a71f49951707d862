"""`stream()` and `astream()` of a run that this process coordinates."""

import asyncio
import contextlib
import threading

import pytest

from funcgraph_dist import Command, GraphOutput, RedisSaver, entrypoint, interrupt
from tests.flows.basic import Declined, aecho, decline, echo, held
from tests.forms import both_forms


@entrypoint(checkpointer=RedisSaver())
def flow(number, writer):
    writer("begun")
    doubled = echo(number * 2).result()
    writer({"half": doubled})
    return aecho(doubled + 1).result()


@entrypoint(checkpointer=RedisSaver())
def asking(number):
    return echo(number).result() + echo(interrupt("more?")).result()


@both_forms
def test_updates_are_the_default(mode, via, thread):
    assert list(via(flow).stream(1, thread)) == [{"echo": 2}, {"aecho": 3}, {"flow": 3}]


@both_forms
def test_several_modes_are_labelled_and_in_order(distributed, via, thread):
    chunks = list(via(flow).stream(1, thread, stream_mode=["values", "custom"]))
    assert chunks == [("custom", "begun"), ("custom", {"half": 2}), ("values", 3)]
    assert via(flow).invoke(1, thread, stream_mode="custom") == ["begun", {"half": 2}]


def test_tasks_mode_pairs_each_start_with_its_end(distributed, thread):
    chunks = list(flow.stream(1, thread, stream_mode="tasks"))
    starts = {each["id"]: each for each in chunks if "input" in each}
    assert [
        (each["name"], starts[each["id"]]["input"], list(each["result"].values()))
        for each in chunks
        if "result" in each
    ] == [("echo", ((2,), {}), [2]), ("aecho", ((3,), {}), [3]), ("flow", 1, [3])]


def test_checkpoints_and_debug_agree_with_the_history(distributed, thread):
    chunks = list(flow.stream(1, thread, stream_mode=["checkpoints", "debug"]))
    checkpoints = [data for mode, data in chunks if mode == "checkpoints"]
    debug = [data for mode, data in chunks if mode == "debug"]
    history = list(flow.get_state_history(thread))[::-1]
    assert [(each["config"], each["values"]) for each in checkpoints] == [(s.config, s.values) for s in history]
    assert [each["payload"] for each in debug if each["type"] == "checkpoint"] == checkpoints
    assert [each["type"] for each in debug[1:-1]] == ["task", *["task", "task_result"] * 2, "task_result"]


@both_forms
def test_a_stream_ends_at_a_question_and_resumes_without_repeats(distributed, via, thread):
    first, pause = via(asking).stream(1, thread)
    assert (first, pause) == ({"echo": 1}, {"__interrupt__": asking.get_state(thread).interrupts})
    assert list(via(asking).stream(Command(resume=5), thread)) == [{"echo": 5}, {"asking": 6}]


def test_a_question_can_be_answered_as_soon_as_its_chunk_is_read(distributed, log, thread):
    @entrypoint(checkpointer=RedisSaver())
    async def flow(_):
        straggler = held(log, 0)
        await asyncio.to_thread(log.wait_for, "held")
        straggler.cancel()  # a sync task goes on regardless, which holds up the pause
        threading.Timer(0.2, log.add, ["go"]).start()  # A chunk that came too early would come within this time.
        return interrupt("?")

    with contextlib.closing(flow.stream(0, thread)) as chunks:
        next(chunk for chunk in chunks if "__interrupt__" in chunk)
    assert flow.invoke(Command(resume="yes"), thread) == "yes"


def test_version_2_gives_typed_parts(distributed, thread):
    update, _, values = asking.stream(1, thread, stream_mode=["updates", "values"], version="v2")
    assert update == {"type": "updates", "ns": (), "data": {"echo": 1}}
    assert [each.value for each in values["interrupts"]] == ["more?"]
    assert asking.invoke(Command(resume=1), thread, version="v2") == GraphOutput(2, ())


@both_forms
def test_print_mode_prints_without_changing_what_is_returned(distributed, via, thread, capsys):
    assert via(flow).invoke(1, thread, print_mode="custom") == 3
    assert capsys.readouterr().out == "[custom] 'begun'\n[custom] {'half': 2}\n"
    assert list(via(flow).stream(1, thread, stream_mode="values", debug=True)) == [3]
    assert capsys.readouterr().out.splitlines()[-2:] == ["[updates] {'flow': 3}", "[values] 3"]
    assert via(asking).invoke(1, thread, print_mode="values")["__interrupt__"][0].value == "more?"


def test_a_chunk_arrives_while_its_task_is_running(mode, log):
    stream = entrypoint()(lambda _: held(log, (1, "a")).result()).stream(0, stream_mode="custom")
    assert next(stream) == (1, "a")
    assert not log.count("released")
    log.add("go")
    assert list(stream) == []


def test_chunks_come_before_the_error(distributed):
    stream = entrypoint()(lambda code: decline(echo(code).result()).result()).stream(402)
    assert next(stream) == {"echo": 402}
    with pytest.raises(Declined):
        next(stream)


def test_a_long_stream_loses_and_reorders_nothing(distributed):
    @entrypoint()
    def count(last, writer):
        for number in range(last):
            writer(number)

    assert list(count.stream(3000, stream_mode="custom")) == list(range(3000))


def test_a_chunk_is_copied_when_written_unless_it_cannot_be_encoded(distributed):
    lock = threading.Lock()

    @entrypoint()
    def writes(items, writer):
        writer(items)
        items.append(2)
        writer(lock)

    assert list(writes.stream([1], stream_mode="custom")) == [[1], lock]


@pytest.mark.parametrize("leave", ["close", "drop", "aclose"])
def test_leaving_a_stream_frees_the_thread(distributed, log, thread, leave):
    @entrypoint(checkpointer=RedisSaver())
    def waits(value):
        return held(log, value).result() if value else "free"

    async def aclose():
        stream = waits.astream(1, thread, stream_mode="custom")
        await anext(stream)
        await stream.aclose()

    if leave == "aclose":
        asyncio.run(aclose())
    elif leave == "close":
        next(stream := waits.stream(1, thread, stream_mode="custom"))
        stream.close()
    else:
        next(waits.stream(1, thread, stream_mode="custom"))
    assert waits.invoke(0, thread) == "free"
    log.add("go")
