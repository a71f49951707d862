"""Following a run's stream from anywhere, and rejoining it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from funcgraph_dist import Command, RunCancelledError, StorageError
from tests.flows import runs as flows
from tests.harness import PATIENCE, new_thread

MODES = ["updates", "values", "custom", "tasks", "checkpoints", "debug"]


def data(chunks):
    return [chunk.data for chunk in chunks]


def test_chunks_arrive_while_the_run_goes_on_and_a_reader_may_leave(mode, log, thread):
    run = flows.staged.start(log, thread)
    stream = run.stream(["custom", "updates"])
    early = [next(stream), next(stream)]
    stream.close()
    assert [(chunk.mode, chunk.data) for chunk in early] == [("custom", "began"), ("updates", {"note": "first"})]
    assert run.status == "running"
    log.add("go")
    rest = flows.staged.attach(thread).stream(["custom", "updates"], after=early[-1].cursor)
    assert data(rest) == [{"hold": "held"}, {"note": "last"}, "ended", {"staged": ["first", "held", "last"]}]


def test_rejoining_at_any_cursor_gives_exactly_the_rest(mode, log, thread):
    log.add("go")
    run = flows.staged.start(log, thread)
    chunks = list(run.stream(MODES))
    assert {chunk.mode for chunk in chunks} == set(MODES)
    for at, chunk in enumerate(chunks):
        assert list(run.stream(MODES, after=chunk.cursor)) == chunks[at + 1 :]


def test_many_readers_see_the_same(distributed, thread):
    run = flows.chatty.start(1200, thread)

    async def read():
        return [chunk.data async for chunk in run.astream("custom")]

    async def read_together():
        return await asyncio.gather(*(read() for _ in range(4)))

    with ThreadPoolExecutor(4) as pool:
        threads = [pool.submit(data, run.stream("custom")) for _ in range(4)]
        seen = asyncio.run(read_together()) + [each.result() for each in threads]
    assert seen == [list(range(1200))] * 8


def test_an_invoked_run_can_be_streamed_afterwards(mode, thread):
    flows.chatty.invoke(3, thread)
    assert data(flows.chatty.attach(thread).stream("custom")) == [0, 1, 2]


def test_a_stream_ends_at_a_pause_and_a_cursor_crosses_it(mode, log, thread):
    before = list(flows.asking.start(log, thread).stream())
    assert [next(iter(each)) for each in data(before)] == ["note", "__interrupt__"]
    run = flows.asking.start(Command(resume="yes"), thread)
    after = list(run.stream())
    assert [next(iter(each)) for each in data(after)] == ["read_settings", "asking"]
    assert list(run.stream(after=before[0].cursor)) == before[1:] + after


def test_a_question_can_be_answered_as_soon_as_its_chunk_is_read(distributed, log, thread):
    next(chunk for chunk in flows.slow_to_pause.start(log, thread).stream() if "__interrupt__" in chunk.data)
    assert flows.slow_to_pause.start(Command(resume="yes"), thread).result(PATIENCE) == "yes"


def test_a_stream_gives_its_chunks_and_then_the_error(mode, log, thread):
    stream = flows.failing.start(log, thread).stream()
    assert next(stream).data == {"note": "first"}
    with pytest.raises(KeyError, match="broken"):
        next(stream)
    run = flows.staged.start(log, thread)
    stream = run.stream("custom")
    assert next(stream).data == "began"
    run.cancel()
    with pytest.raises(RunCancelledError):
        next(stream)


def test_events_expire_an_hour_after_the_end_and_then_give_an_error(distributed, thread):
    client = distributed.redis.client
    run = flows.chatty.start(5, thread)
    cursors = [chunk.cursor for chunk in run.stream("custom")]
    key = f"{{funcgraph}}:events:{run.id}"
    assert 3500 < client.ttl(key) <= 3600
    for kept in (3, 0):
        client.xtrim(key, kept, approximate=False)
        for after in (None, cursors[0]):
            with pytest.raises(StorageError, match="no longer kept"):
                next(run.stream("custom", after=after))
    assert run.result() == 5


def test_bad_cursors_and_modes_are_refused(embedded, thread):
    run, other = flows.chatty.start(1, thread), flows.chatty.start(1, new_thread())
    run.result(PATIENCE)
    for cursor in ("", 7, next(other.stream()).cursor, f"{run.id}:0:0", f"{run.id}:999:0"):
        with pytest.raises(ValueError, match="not a cursor"):
            next(run.stream(after=cursor))
    with pytest.raises(ValueError, match="stream_mode"):
        next(run.stream("update"))


def test_a_question_shows_once_though_a_worker_dies_just_before_the_pause(fleet, log, thread):
    fleet.start_workers(2)
    run = flows.dies_as_it_pauses.start(log, thread)
    assert [[each.value for each in chunk["__interrupt__"]] for chunk in data(run.stream())] == [["Well?"]]
    assert log.count("began") == 2
