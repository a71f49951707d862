"""Large values go to the bucket, and leave it when nothing names them."""

import asyncio
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import TypedDict

import pytest
import zstandard
from langgraph.graph import START, StateGraph

from funcgraph_dist import (
    Command,
    RedisCache,
    RedisSaver,
    RedisStore,
    SerializationError,
    StorageError,
    configure,
    entrypoint,
)
from funcgraph_dist.langgraph import RedisCheckpointSaver
from tests.flows import growth, objects, uploads
from tests.flows.faults import key, keys
from tests.harness import PATIENCE, new_thread, run_python, wait_for
from tests.s3 import SECRET, WEED, S3Server
from tests.storage.test_growth import forget, stored, text

ONLY_THESE = {"include": ["tests.flows.growth", "tests.flows.objects"]}
MB = 2**20


def noise(seed, size=2 * MB):
    return random.Random(seed).randbytes(size)


def files(folder):
    return sorted(folder.glob("*"))


def wait_until_empty(folder):
    wait_for(lambda: not files(folder), what="an empty bucket")


def id_of(thread):
    return thread["configurable"]["thread_id"]


@pytest.fixture
def use(monkeypatch):
    def use(url):
        monkeypatch.setenv("FUNCGRAPH_BLOB_URL", url)
        configure(blob_url=url)

    yield use
    configure(blob_url="")


@pytest.fixture
def folder(use, tmp_path):
    use((tmp_path / "bucket").as_uri())
    return tmp_path / "bucket"


@entrypoint(checkpointer=RedisSaver(keep_runs=1))
def keep(value):
    return value


def test_calls_and_the_cache_share_objects_which_go_with_the_last_to_name_them(fleet, folder, thread):
    fleet.start_worker(**ONLY_THESE)
    value, other = noise(1, 9 * MB), new_thread()
    result = growth.cached.invoke([value, 0], thread)
    assert result[0] == value and stored(fleet) < MB
    before = len(files(folder))
    RedisSaver().delete_thread(id_of(thread))
    wait_for(lambda: len(files(folder)) == 2 < before, what="only the cached result, in two segments")
    forget(fleet)
    assert growth.cached.invoke([value, 0], other) == result
    RedisCache().clear()
    forget(fleet)
    assert growth.cached.get_state(other).values == result
    RedisSaver().delete_thread(id_of(other))
    wait_until_empty(folder)
    wait_for(lambda: not any(keys(fleet, name) for name in ("objects", "*named*", "disowned*")), what="no counts")


@pytest.mark.parametrize("pool", ["threads", "prefork"])
def test_async_calls_and_runs_without_a_thread(fleet, folder, pool):
    RedisStore().put(("a",), "b", {"data": noise(0)})
    RedisStore().delete(("a",), "b")
    forget(fleet)  # It leaves this to the worker, whose children must still be able to use the bucket.
    recycling = ["--max-tasks-per-child", "1"] if pool == "prefork" else []
    fleet.start_worker("--pool", pool, "-c", "1", *recycling, **ONLY_THESE)
    values = [noise(1), b"small", noise(2)]
    assert asyncio.run(objects.each.ainvoke(values)) == [each[::-1] for each in values]
    assert stored(fleet) < MB and len(files(folder)) >= 4
    timers = key(fleet, "timers")
    (timer,) = [each for each in fleet.redis.client.zrange(timers, 0, -1) if each.startswith(b"blobs ")]
    fleet.redis.client.zadd(timers, {timer: 0})  # The run expires now.
    wait_until_empty(folder)


def test_dropped_runs_free_their_objects_but_not_those_of_a_later_thread(fleet, folder, thread):
    for n in (0, 1, 2, 2):  # A run also names its `previous`.
        keep.invoke(noise(n), thread)
    wait_for(lambda: len(files(folder)) == 1, what="trimming")
    (old,) = files(folder)
    RedisSaver().delete_thread(id_of(thread))
    keep.invoke(noise(2), thread)
    wait_for(lambda: not old.exists(), what="the deletion")
    forget(fleet)
    assert keep.get_state(thread).values == noise(2)


def test_chunks_questions_answers_and_started_runs(fleet, folder, thread):
    fleet.start_worker(**ONLY_THESE)
    assert list(objects.asking.stream(noise(1), thread, stream_mode="custom")) == [noise(1)[::-1]]
    assert objects.asking.start(Command(resume=noise(1)), thread).result() is True
    assert len(files(folder)) == 2 and stored(fleet) < MB


def test_the_store(fleet, folder):
    store = RedisStore()
    for n in range(2):
        store.put(("a",), "b", {"data": noise(n)})
    wait_for(lambda: len(files(folder)) == 1, what="the old value to go")
    assert stored(fleet) < MB
    assert store.get(("a",), "b").value == store.search(("a",))[0].value == {"data": noise(1)}
    store.delete(("a",), "b")
    wait_until_empty(folder)


def test_a_graph_and_its_copy(fleet, folder, thread):
    class State(TypedDict):
        data: bytes

    saver, copy = RedisCheckpointSaver(), new_thread()
    builder = StateGraph(State).add_node("turn", lambda state: {"data": state["data"][::-1]})
    graph = builder.add_edge(START, "turn").compile(checkpointer=saver)
    graph.invoke({"data": noise(1)}, thread)
    assert stored(fleet) < MB
    saver.copy_thread(id_of(thread), id_of(copy))
    saver.delete_thread(id_of(thread))
    wait_for(lambda: not keys(fleet, "disowned*") and not keys(fleet, "unnamed"), what="the deletion")
    forget(fleet)
    assert graph.get_state(copy).values == {"data": noise(1)[::-1]}
    saver.delete_thread(id_of(copy))
    wait_until_empty(folder)


@pytest.mark.parametrize("first", [1000, 1500])
def test_a_conversation_stays_linear_whether_it_passes_the_threshold_or_begins_above_it(fleet, folder, thread, first):
    fleet.start_worker(**ONLY_THESE)
    history = [text(n) for n in range(first + 40)]
    growth.chat.invoke(history[:first], thread)
    for at in range(first, len(history), 4):
        growth.chat.invoke(history[at : at + 4], thread)
    assert len(files(folder)) <= (0 if first == 1000 else 8) and stored(fleet) < 3 * MB
    forget(fleet)
    assert growth.chat.get_state(thread).values == history


def test_a_damaged_or_missing_object_is_named(fleet, folder, thread):
    keep.invoke(noise(1), thread)
    (file,) = files(folder)
    forget(fleet)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(StorageError, match=f"{file.name} (does not match|is corrupt)"):
        keep.get_state(thread)
    file.unlink()
    with pytest.raises(StorageError, match=f"{file.name} is missing"):
        keep.get_state(thread)


def test_a_process_with_no_bucket_or_another_is_told(fleet, folder, use, thread):
    keep.invoke(noise(1), thread)
    for url, has in (("", "no bucket"), (f"{folder.as_uri()}2", f"{folder.as_uri()}2")):
        use(url)
        with pytest.raises(StorageError, match=f"in {folder.as_uri()}, but this process has {has}"):
            keep.invoke(1, thread)


def test_objects_are_encrypted(fleet, folder):
    program = """
        from funcgraph_dist import RedisStore
        from tests.flows.objects import once

        value = b"planted" + bytes(17 * 2**20) + b"planted"[::-1]
        RedisStore().put(("a",), "b", {"data": value})
        assert once.invoke(value) == RedisStore().get(("a",), "b").value["data"] == value
    """
    keys = {"FUNCGRAPH_ENCRYPTION_KEYS": "ab" * 32}
    fleet.start_worker(env=keys, **ONLY_THESE)
    run_python(program, env=keys)
    contents = [file.read_bytes() for file in files(folder)]
    assert len(contents) == 6 and not any(b"planted" in each or zstandard.FRAME_HEADER in each for each in contents)


def test_what_a_crash_leaves_is_swept(fleet, folder, spawn):
    crash = """
        import os
        from funcgraph_dist import RedisStore
        from funcgraph_dist.storage.redis import commands

        commands.store_put = lambda **_: os._exit(3)
        RedisStore().put(("a",), "b", {"data": os.urandom(2**21)})
    """
    assert spawn(crash).wait() == 3 and files(folder)
    assert RedisStore().get(("a",), "b") is None
    wait_until_empty(folder)


def test_a_worker_that_is_killed_during_an_upload_loses_and_leaves_nothing(fleet, folder, thread, tmp_path):
    marker = tmp_path / "first-segment"
    fleet.start_worker(include=["tests.flows.uploads"])
    with ThreadPoolExecutor() as pool:
        result = pool.submit(uploads.interrupted.invoke, [str(marker), int(signal.SIGKILL)], thread)
        wait_for(marker.exists, what="the first segment")
        fleet.start_worker(include=["tests.flows.uploads"])
        assert result.result(PATIENCE) == noise(1, 9 * MB)
    wait_for(lambda: not (folder / marker.read_text()).exists(), what="the sweep")
    forget(fleet)
    assert uploads.interrupted.get_state(thread).values == noise(1, 9 * MB) and len(files(folder)) == 2


def test_a_worker_that_is_told_to_stop_during_an_upload_still_reports(fleet, folder, thread, tmp_path):
    fleet.start_worker(include=["tests.flows.uploads"])
    run = ThreadPoolExecutor().submit(uploads.interrupted.invoke, [str(tmp_path / "m"), int(signal.SIGTERM)], thread)
    assert run.result(PATIENCE) == noise(1, 9 * MB) and (tmp_path / "m").exists()


def test_a_fork_of_a_process_that_has_used_the_bucket(fleet, folder):
    program = """
        import os
        from funcgraph_dist import RedisStore

        RedisStore().put(("a",), "b", {"data": bytes(2**21)})
        if not os.fork():
            RedisStore().put(("a",), "c", {"data": RedisStore().get(("a",), "b").value["data"] + b"!"})
            os._exit(0)
        os.wait()
    """
    run_python(program)
    assert RedisStore().get(("a",), "c").value == {"data": bytes(2**21) + b"!"}


def test_embedded_values_may_pass_128_mb_and_go_with_the_process(embedded, folder):
    program = """
        import os, sys
        from tests.flows.objects import once

        assert once.invoke(bytes(129 * 2**20)) == bytes(129 * 2**20) and os.listdir(sys.argv[1])
    """
    run_python(program, folder)
    assert not files(folder)


@pytest.mark.parametrize("url", ["http://host/path", "s3://key:hun/ter2@bucket", "file://relative", "s3://", 5])
def test_a_bad_url_is_refused_and_not_shown(url):
    with pytest.raises(ValueError, match="FUNCGRAPH_BLOB_URL") as caught:
        configure(blob_url=url)
    assert "ter2" not in str(caught.value)


def test_a_refusal_that_repeats_credentials_from_the_environment_does_not_show_them(fleet, use, monkeypatch):
    login = {"AWS_ACCESS_KEY_ID": "planted-id", "AWS_SECRET_ACCESS_KEY": "planted-2", "AWS_SESSION_TOKEN": "planted-3"}
    for name, value in login.items():
        monkeypatch.setenv(name, value)

    class Refusing(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(403)
            self.end_headers()
            self.wfile.write(f"Expired: {self.headers['x-amz-security-token']} of planted-id".encode())

    with HTTPServer(("127.0.0.1", 0), Refusing) as server, ThreadPoolExecutor() as pool:
        server.timeout = PATIENCE
        pool.submit(server.handle_request)
        use(f"s3://values?endpoint=http://127.0.0.1:{server.server_port}")
        with pytest.raises(StorageError, match="Expired") as caught:
            RedisStore().put(("a",), "b", {"data": noise(0)})
    assert "planted" not in str(caught.value)


@pytest.mark.skipif(not WEED, reason="SeaweedFS's `weed` is not on the PATH.")
def test_s3_through_an_outage_and_a_refusal(fleet, use, caplog, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with S3Server() as server, ThreadPoolExecutor() as pool:
        use(server.url.replace(SECRET, "wrong-secret"))
        with pytest.raises(SerializationError, match="s3://values/prefix") as caught:
            objects.once.invoke(noise(0))
        use(server.url)
        worker = fleet.start_worker(**ONLY_THESE)
        assert objects.once.invoke(noise(1, 9 * MB)) == noise(1, 9 * MB)[::-1]
        server.freeze()
        large = pool.submit(objects.once.invoke, noise(2))
        wait_for(lambda: "Waiting for it to come back" in caplog.text, what="a warning")
        assert objects.once.invoke(b"ab") == b"ba" and not large.done()
        server.thaw()
        assert large.result(PATIENCE) == noise(2)[::-1]
        said = f"{caught.value}{caplog.text}{worker.output()}"
        assert SECRET not in said and "wrong-secret" not in said
