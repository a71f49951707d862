"""What a body or a task is handed without asking its caller, and where config and context are kept."""

import contextlib
import threading
from dataclasses import dataclass
from typing import Any, Optional

import pytest
from pydantic import BaseModel, PrivateAttr, SecretStr

from funcgraph_dist import (
    Command,
    InMemoryStore,
    RedisSaver,
    StreamWriter,
    entrypoint,
    get_config,
    get_runtime,
    get_store,
    get_stream_writer,
    interrupt,
    task,
)
from funcgraph_dist.calls import secrets
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.storage.store.store import BaseStore
from funcgraph_dist.types import RunnableConfig
from tests.flows import injection as tasks
from tests.flows.basic import Declined
from tests.flows.injection import Account
from tests.harness import new_thread, unique


@pytest.mark.parametrize("reporter", [tasks.by_parameters, tasks.by_getters, tasks.two_levels_down])
def test_a_task_gets_what_its_body_gets(mode, reporter):
    store, thread = InMemoryStore(), new_thread(model="small")
    store.put(("users",), "ann", {"plan": "pro"})

    @entrypoint(checkpointer=RedisSaver(), store=store, context_schema=Account)
    def flow(_):
        return [reporter().result()]

    flow.update_state(thread, "before")
    chunks = list(flow.stream(0, thread, context={"user": "ann"}, stream_mode=["custom", "values"]))
    assert chunks == [("custom", "written"), ("values", [("before", "small", {"plan": "pro"}, Account("ann"))])]


def test_what_an_attempt_changes_reaches_no_other_on_its_worker(mode, thread):
    flow = entrypoint(checkpointer=RedisSaver())(lambda _: [tasks.scribble().result() for _ in range(3)])
    flow.update_state(thread, ["saved"])
    seen = flow.invoke(0, thread | {"tags": ["tag"]}, context=["context"])
    assert seen == [[["saved", "task"], ["tag", "task"], ["context", "task"]]] * 3


def test_only_a_task_that_reads_previous_needs_its_class(distributed, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        assert tasks.user().result() == "ann"
        with pytest.raises(SerializationError, match=r"`previous`.*DocumentStore"):
            tasks.by_parameters().result()

    flow.update_state(thread, DocumentStore())
    flow.invoke(0, thread, context=Account("ann"))


def test_a_secret_travels_in_the_context_and_not_as_an_argument(distributed):
    account = Account("ann", token=SecretStr("hunter2"))
    shown, value = entrypoint()(lambda _: tasks.token().result()).invoke(0, context=account)
    assert (shown, value) == (repr(account.token), "hunter2")
    with pytest.raises(SerializationError, match=r"argument of 'configured'.*SecretStr"):
        entrypoint()(lambda _: tasks.configured(account)).invoke(0)


def test_a_body_may_hand_a_task_its_own_config_writer_store_and_runtime(distributed):
    @entrypoint(store=InMemoryStore())
    def flow(_, config, store, runtime):
        store.put(("users",), "ann", {"plan": "pro"})
        by_name = tasks.by_parameters(config=config, writer=get_stream_writer(), store=store, runtime=runtime)
        return by_name.result(), tasks.configured("model", config).result()

    chunks = list(flow.stream(0, {"model": "small"}, context="ann", stream_mode=["custom", "values"]))
    assert chunks == [("custom", "written"), ("values", ((None, "small", {"plan": "pro"}, "ann"), "small"))]


def test_parameters_and_getters_agree_in_a_body(distributed):
    store = InMemoryStore()

    @entrypoint(store=store)
    def flow(_, config, writer, store, runtime):
        assert (config, writer, store, runtime) == (get_config(), get_stream_writer(), get_store(), get_runtime())
        return store

    assert flow.invoke(0) is store


@pytest.mark.parametrize("getter", [get_config, get_runtime, get_store, get_stream_writer])
def test_getters_fail_outside_a_run(getter):
    with pytest.raises(RuntimeError, match=f"{getter.__name__}.. was called outside"):
        getter()


class Config: ...


@dataclass
class DocumentStore: ...


@pytest.mark.parametrize(
    ("name", "annotation", "is_injected"),
    [
        ("config", RunnableConfig, True),
        ("config", Optional[RunnableConfig], True),  # noqa: UP045
        ("config", "RunnableConfig | None", True),
        ("config", Config | None, False),
        ("config", dict[str, Any], False),
        ("store", BaseStore | None, True),
        ("store", DocumentStore | None, False),
        ("writer", StreamWriter, True),
        ("writer", "StreamWriter", True),
        ("writer", "asyncio.StreamWriter", False),
        ("writer", str, False),
    ],
)
def test_a_parameter_annotated_as_something_else_keeps_its_default(distributed, name, annotation, is_injected):
    def flow(wanted, config: int = 0, store: int = 0, writer: int = 0):
        return locals()[wanted] != 0

    flow.__annotations__[name] = annotation
    assert entrypoint(store=InMemoryStore())(flow).invoke(name) is is_injected


def test_an_argument_that_the_caller_gives_is_left_alone(distributed):
    mine = {"configurable": {"a": "mine"}}
    flow = entrypoint()(lambda _: [tasks.configured("a", mine).result(), tasks.configured("a", config=mine).result()])
    assert flow.invoke(0, {"a": "the run's"}) == ["mine", "mine"]


def test_execution_info_names_the_thread_and_the_call(distributed, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        return [(future.async_result.id, future.result()) for future in (tasks.execution_info() for _ in range(2))]

    (first, info), (second, other) = flow.invoke(0, thread)
    assert info.task_id == first != second == other.task_id
    assert (info.thread_id, info.node_attempt) == (thread["configurable"]["thread_id"], 1)


def test_a_resume_brings_its_own_context(distributed, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        return tasks.user().result(), interrupt("?"), tasks.user().result()

    flow.invoke(0, thread, context=Account("ann"))
    assert flow.invoke(Command(resume=1), thread, context=Account("bob")) == ("ann", 1, "bob")


def test_a_client_fails_only_the_remote_task_that_reads_it(distributed):
    lock = threading.Lock()

    @entrypoint()
    def flow(_):
        assert (tasks.user().result(), tasks.configured("model").result()) == ("ann", "small")
        assert task(tasks.use_client.func, local=True)().result() is False
        return tasks.use_client().exception(), tasks.configured("db").exception()

    errors = flow.invoke(0, {"model": "small", "db": lock}, context=Account("ann", client=lock))
    for error, entry in zip(errors, ["context['client']", "['db']"], strict=True):
        assert isinstance(error, SerializationError)
        assert entry in str(error)
        assert "local=True" in str(error)


class Settings(BaseModel):
    user: str
    _client: Any = PrivateAttr(default_factory=threading.Lock)


def test_a_private_client_does_not_keep_the_rest_of_a_model_back():
    _, arrived = secrets.unseal(secrets.seal({"configurable": {}}, Settings(user="ann")))
    assert arrived.user == "ann"
    with pytest.raises(SerializationError, match="_client"):
        arrived._client.locked()


def keys_holding(client, text):
    read = {
        b"string": client.get,
        b"hash": client.hgetall,
        b"set": client.smembers,
        b"stream": client.xrange,
        b"list": lambda key: client.lrange(key, 0, -1),
        b"zset": lambda key: client.zrange(key, 0, -1),
        b"none": lambda key: "",
    }
    return [key.decode() for key in client.scan_iter(count=1000) if text in repr(read[client.type(key)](key))]


@pytest.mark.fleet(lease_seconds=10)
@pytest.mark.parametrize(
    ("end", "checkpointer"),
    [("returns", None), ("fails", None), ("returns", RedisSaver()), ("fails", RedisSaver()), ("pauses", RedisSaver())],
)
def test_config_and_context_are_kept_apart_and_only_while_the_run_needs_them(fleet, end, checkpointer):
    token, client = unique(), fleet.redis.client
    thread = new_thread(api_key=token)

    @entrypoint(checkpointer=checkpointer)
    def flow(_):
        task(tasks.user.func, local=True)().result()
        assert [key.split(":")[1] for key in keys_holding(client, token)] == ["secrets"]
        if end == "fails":
            raise Declined(1)
        if end == "pauses":
            interrupt("?")

    shown = []
    with contextlib.suppress(Declined):
        shown.extend(flow.stream(0, thread, context=Account("ann", token), stream_mode=["debug", "updates"]))
    assert keys_holding(client, token) == []
    assert shown
    assert token not in repr([shown, checkpointer and list(flow.get_state_history(thread))])
