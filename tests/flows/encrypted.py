"""Flows that pass a text through every place where a value is stored."""

from dataclasses import dataclass

from pydantic import SecretStr

from funcgraph_dist import (
    CachePolicy,
    Limit,
    RedisCache,
    RedisSaver,
    RedisStore,
    RetryPolicy,
    entrypoint,
    get_config,
    get_runtime,
    get_stream_writer,
    interrupt,
    task,
)

durable = entrypoint(checkpointer=RedisSaver())


@dataclass
class Login:
    token: SecretStr


@task(limit=Limit("by text", concurrency=2, key=lambda text, **_: text[:30]), cache_policy=CachePolicy())
def echo(text, also=None):
    get_stream_writer()(text)
    get_runtime().store.put(("notes",), "note", {"text": text})
    return text, also, get_runtime().context


@task
def fail_once(text):
    if get_runtime().execution_info.node_attempt == 1:
        raise ValueError(text)
    return text


@task
def ask(text):
    return interrupt(text, response_schema={"description": text})


@entrypoint(checkpointer=True)
def inner(text):
    get_stream_writer()(text)
    return text


@entrypoint(
    checkpointer=RedisSaver(),
    store=RedisStore(),
    cache=RedisCache(),
    retry_policy=RetryPolicy(initial_interval=0.01, jitter=False, retry_on=lambda error: isinstance(error, ValueError)),
)
def everything(text):
    results = [echo(text, also=text).result(), fail_once(text).result(), list(inner.stream(text, stream_mode="custom"))]
    return results, ask(text).result(), interrupt(text, response_schema=int)


@durable
def fails(text):
    raise KeyError(text)


@task
def pay(log, text):
    log.add("paid")
    return text


@entrypoint()
def narrates(text):
    get_stream_writer()(text)
    interrupt("in the middle")
    get_stream_writer()("end")


@durable
def pays_between_questions(job):
    log, text = job
    paid = [pay(log, text).result(), pay(log, text * 2000).result()]
    chunks = list(narrates.stream(text, stream_mode="custom"))
    return paid, chunks, interrupt("sure?")


@task
def reveal(secret):
    return secret, secret.get_secret_value()[::-1]


@task
def surroundings():
    return get_runtime().context.token.get_secret_value()[::-1], get_config()["configurable"].get("region")


@durable
def uses_login(secret):
    first = reveal(secret).result()
    interrupt("one")
    interrupt("two")
    return first, surroundings().result()
