"""With FUNCGRAPH_ENCRYPTION_KEYS."""

import contextlib
import hashlib
import json
import operator
import re
import secrets
import threading
from typing import Annotated, TypedDict

import pytest
import zstandard
from langgraph import types as langgraph
from langgraph.graph import StateGraph
from pydantic import SecretStr, ValidationError

from funcgraph_dist import (
    CachePolicy,
    Command,
    RedisCache,
    RedisSaver,
    RedisStore,
    ReplayError,
    SerializationError,
    StorageError,
    codec,
    configure,
    entrypoint,
    get_runtime,
    interrupt,
    settings,
    task,
)
from funcgraph_dist.langgraph import RedisCheckpointSaver
from funcgraph_dist.storage import namespace
from tests.cli.test_cli import funcgraph, name_of
from tests.flows import encrypted as flows
from tests.harness import Python, new_thread, unique, wait_for

INCLUDE = ["tests.harness", "tests.flows.encrypted"]
OLD, NEW = secrets.token_hex(32), secrets.token_hex(32)
PLANTED = "planted-in-plain-sight"
LARGE = "".join(f"{PLANTED} {n} " for n in range(3000))


@pytest.fixture
def use_keys(monkeypatch):
    """Gives keys to this process, which then connects anew, and to those that it starts."""

    def use(*keys):
        configure(encryption_keys=keys)
        monkeypatch.setenv("FUNCGRAPH_ENCRYPTION_KEYS", ",".join(keys))

    yield use
    # To configure no keys would hide the variable from later tests, and `configure` cannot unset.
    settings._configured.pop("encryption_keys", None)
    namespace.close()


@pytest.fixture
def apart(embedded):
    """Embedded data lasts as long as the process, so other tests must not find their namespace encrypted."""
    configure(namespace=unique())
    yield
    configure(namespace="funcgraph")


class State(TypedDict):
    turns: Annotated[list, operator.add]


def asking_graph(checkpointer=None):
    def ask(state):
        return {"turns": [langgraph.interrupt(state["turns"][0])]}

    return StateGraph(State).add_node(ask).set_entry_point("ask").compile(checkpointer=checkpointer)


def all_that_was_written(fleet):
    """The append-only file has every write, also of what has been deleted since. Compressed parts are added opened."""
    fleet.redis.stop()
    data = b"".join(file.read_bytes() for file in fleet.redis.folder.rglob("*.aof"))
    fleet.redis.start()
    opened = []
    for frame in re.finditer(re.escape(zstandard.FRAME_HEADER), data):
        with contextlib.suppress(zstandard.ZstdError):
            opened.append(zstandard.ZstdDecompressor().decompressobj().decompress(data[frame.start() :][: 2**18]))
    return data, b"".join(opened)


def plant(text):
    def thread():
        return new_thread(region=text, fairness_key=text) | {"metadata": {"note": text}, "tags": [text]}

    expected = [(text, text, text), text, [text]], text, 1
    modes = ["values", "updates", "custom", "debug"]
    config = thread()
    assert text in repr(list(flows.everything.stream(text, config, context=text, stream_mode=modes)))
    (question,) = flows.everything.get_state(config).interrupts
    assert (question.value, question.response_schema) == (text, {"description": text})
    flows.everything.invoke(Command(resume=text), config, context=text)
    with pytest.raises(ValidationError, match="planted"):
        flows.everything.invoke(Command(resume=text), config, context=text)
    assert flows.everything.start(Command(resume=1), config, context=text).result(30) == expected
    assert flows.everything.get_state(config).metadata["note"] == text
    assert RedisStore().get(("notes",), "note").value == {"text": text}
    again = flows.everything.stream(text, thread(), context=text)
    assert {"echo": (text, text, text), "__metadata__": {"cached": True}} in list(again)
    with pytest.raises(KeyError, match="planted"):
        flows.fails.invoke(text, thread())

    graph, config = asking_graph(RedisCheckpointSaver()), thread()
    graph.invoke({"turns": [text]}, config)
    assert graph.invoke(langgraph.Command(resume=text), config) == {"turns": [text, text]}
    outer, config = entrypoint(checkpointer=RedisSaver())(lambda turn: asking_graph().invoke(turn)), thread()
    outer.invoke({"turns": [text]}, config)
    assert outer.invoke(Command(resume=text), config) == {"turns": [text, text]}


@pytest.mark.fleet("--appendonly", "yes", lease_seconds=10)
@pytest.mark.parametrize("keys", [(OLD,), ()], ids=["with keys", "without keys"])
def test_no_value_or_digest_of_one_reaches_redis(use_keys, fleet, keys):
    use_keys(*keys)
    fleet.start_worker(include=INCLUDE)
    plant(PLANTED)
    plant(LARGE)
    data, decompressed = all_that_was_written(fleet)
    telltales = {
        "text": PLANTED.encode(),
        "reference": hashlib.sha256(codec.dumps(LARGE)).digest(),
        "piece": hashlib.sha256(codec.dumps(LARGE)[:64]).digest()[:16],
        "cache entry": hashlib.sha256(codec.fingerprint([[PLANTED], {"also": PLANTED}])).hexdigest()[:32].encode(),
        "tenant": hashlib.sha256(PLANTED.encode()).hexdigest()[:20].encode(),
    }
    found = {name for name, telltale in telltales.items() if telltale in data}
    assert found == (set() if keys else set(telltales))
    assert (PLANTED.encode() in decompressed) == (not keys)
    assert OLD.encode() not in data and bytes.fromhex(OLD) not in data


def test_a_paused_run_replays_after_keys_are_set_and_after_they_are_rotated(use_keys, fleet, log, thread):
    flow, job = flows.pays_between_questions, (log, "coins")
    worker = fleet.start_worker(include=INCLUDE)
    flow.invoke(job, thread)

    use_keys(OLD)
    flow.invoke(Command(resume=True), thread)
    wait_for(lambda: "has been encrypted since this process joined" in worker.output())
    assert worker.record() is None
    fleet.start_worker(include=INCLUDE)
    flow.invoke(job, later := new_thread())

    use_keys(NEW, OLD)
    expected = ["coins", "coins" * 2000], ["coins", "end"], "yes"
    assert flow.invoke(Command(resume="yes"), thread) == expected
    flow.invoke(Command(resume=True), later)
    assert flow.invoke(Command(resume="yes"), later) == expected
    assert log.count("paid") == 4
    RedisStore().put(("notes",), "new", {"n": 1})
    new_id, old_id = funcgraph("keygen", "--ids").stdout.split()

    use_keys(NEW)
    assert RedisStore().get(("notes",), "new").value == {"n": 1}
    with pytest.raises(StorageError, match=f"id is {old_id}, and this process has only {new_id}") as refusal:
        list(flow.get_state_history(later))
    assert OLD not in str(refusal.value) and NEW not in str(refusal.value)

    for keys in ((OLD,), ()):
        use_keys(*keys)
        with pytest.raises(StorageError, match=f"namespace 'funcgraph' is encrypted with the key whose id is {new_id}"):
            RedisStore().put(("notes",), "refused", {})
    shown = funcgraph("show", name_of(later), "--json").stdout
    assert json.loads(shown)["status"] == "done" and "UnreadableValue" in shown and "coins" not in shown


def test_results_that_were_cached_before_the_keys_are_still_found(use_keys, apart, log):
    @task(cache_policy=CachePolicy(ttl=3600))
    def by_arguments(text):
        return log.add("computed"), text

    @task(cache_policy=CachePolicy(key_func=lambda text: text))
    def by_key(text):
        return log.add("computed"), text

    @entrypoint(cache=RedisCache())
    def flow(_):
        return [each(text).result() for each in (by_arguments, by_key) for text in (PLANTED, LARGE)]

    first = flow.invoke(0)
    use_keys(OLD)
    assert flow.invoke(0) == first
    by_key.clear_cache(RedisCache())
    assert [count for count, _ in flow.invoke(0)] == [1, 2, 5, 6]


def test_a_process_that_was_running_without_keys_can_write_no_more(use_keys, fleet, log):
    program = """
        import sys
        from funcgraph_dist import RedisStore, StorageError
        from tests.harness import Log
        log, store = Log(sys.argv[1]), RedisStore()
        store.put(("notes",), "before", {})
        log.add("joined")
        log.wait_for("encrypted")
        try:
            store.put(("notes",), "after", {})
        except StorageError as error:
            print(error)
    """
    with Python(program, log.path) as keyless:
        log.wait_for("joined")
        use_keys(OLD)
        RedisStore().put(("notes",), "keyed", {})
        log.add("encrypted")
        assert "FUNCGRAPH_ENCRYPTION_KEYS" in keyless.result()
    assert [item.key for item in RedisStore().search(("notes",))] == ["before", "keyed"]


def test_the_digest_key_is_restored_if_redis_loses_it(use_keys, fleet):
    use_keys(OLD)
    RedisStore().put(("notes",), "one", {})
    stored = fleet.redis.client.get("{funcgraph}:digest_key")
    fleet.redis.restart()
    assert wait_for(lambda: fleet.redis.client.get("{funcgraph}:digest_key")) == stored


def test_an_altered_value_is_refused(use_keys, fleet):
    use_keys(OLD)
    RedisStore().put(("notes",), "one", {"amount": 1})
    client = fleet.redis.client
    (key,) = client.keys("*:store:*")
    sealed = client.hget(key, b"notes\0\0one")
    client.hset(key, b"notes\0\0one", sealed[:-1] + bytes([sealed[-1] ^ 1]))
    with pytest.raises(SerializationError, match="damaged or altered"):
        RedisStore().get(("notes",), "one")


@pytest.mark.fleet(lease_seconds=10)
def test_a_run_keeps_its_context_and_config_and_secrets_are_masked(use_keys, fleet):
    use_keys(OLD)
    fleet.start_worker(include=INCLUDE)
    secret, config = SecretStr("hunter2"), new_thread(region="north")
    name = name_of(config)
    bare = {"configurable": {"thread_id": name}}
    flows.uses_login.invoke(secret, config, context=flows.Login(SecretStr("token")))
    assert not json.loads(funcgraph("show", name, "--json").stdout).get("needs")
    # That process has not imported the context's class.
    with Python("import funcgraph_dist.cli.__main__", "resume", name, "true") as command:
        assert command.wait() in (0, 3), command.output()
    wait_for(lambda: [each.value for each in flows.uses_login.get_state(bare).interrupts] == ["two"])
    assert flows.uses_login.invoke(Command(resume=True), bare) == ((secret, "2retnuh"), ("nekot", "north"))
    shown = funcgraph("show", name, "--json").stdout
    assert "**********" in shown and "hunter2" not in shown
    assert not any(fleet.redis.client.hexists(key, "kept") for key in fleet.redis.client.keys("*:journal:*"))


def test_a_resume_may_replace_or_waive_what_was_kept_and_must_bring_what_was_not(use_keys, apart):
    use_keys(OLD)
    tries = []

    @entrypoint(checkpointer=RedisSaver())
    def flow(_, config):
        tries.append((get_runtime().context, config["configurable"].get("region")))
        raise KeyError

    def run(input, context=None, **entries):
        with pytest.raises(KeyError):
            flow.invoke(input, {"configurable": {"thread_id": name, **entries}}, context=context)
        return tries[-1]

    name, lock = name_of(new_thread()), threading.Lock()
    run(0, "first", region="north", client=lock)
    with pytest.raises(ValueError, match=r"was given configurable\.client, which"):
        run(None)
    assert run(None, client=lock) == ("first", "north")
    assert run(None, "second", resume_without=["client"]) == ("second", "north")
    assert run(None, resume_without=["region"]) == ("second", None)
    assert run(1) == (None, None)


def test_replay_tells_one_secret_from_another_and_shows_neither(use_keys, apart, thread):
    use_keys(OLD)
    given = iter(["first", "second"])

    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        flows.reveal(SecretStr(next(given))).result()
        interrupt("go on?")

    flow.invoke(0, thread)
    with pytest.raises(ReplayError, match=r"now calls reveal\('\*+'\) where it called reveal\('\*+'\)"):
        flow.invoke(Command(resume=True), thread)


def test_keygen_makes_keys_and_a_bad_one_is_not_echoed(use_keys, apart):
    first, second = (funcgraph("keygen").stdout.strip() for _ in range(2))
    assert first != second
    configure(encryption_keys=f"{first}, {second}")
    assert len(set(funcgraph("keygen", "--ids").stdout.split())) == 2
    for bad in (f"{first},{second[1:]}", [first, second.encode()], f"{first},"):
        with pytest.raises(ValueError, match="key number 2 is not 64 hex digits") as refusal:
            configure(encryption_keys=bad)
        assert first not in str(refusal.value) and second[1:] not in str(refusal.value)
