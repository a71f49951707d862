"""A program that every release can run. It may use only what the oldest one has."""

import dataclasses
import datetime
import operator
import os
import signal
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, StateGraph, add_messages

from funcgraph_dist import (
    CachePolicy,
    Limit,
    RedisCache,
    RedisSaver,
    RedisStore,
    RetryPolicy,
    entrypoint,
    interrupt,
    sleep,
    task,
)
from funcgraph_dist.langgraph import RedisCheckpointSaver
from tests.harness import Log, wait_for

LARGE = "".join(map(str, range(10_000)))
store = RedisStore()


@dataclasses.dataclass
class Receipt:
    label: str
    day: datetime.date = datetime.date(2027, 1, 4)


def on(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def note(line):
    return Log(os.environ["LOG"]).add(line)


@task
def pay(label, padding=""):
    note(label)
    return Receipt(label + padding)


@task
def confirm(label):
    return pay(label).result(), interrupt("sure?")


@task
def fails_once(label):
    if note(label) == 1:
        raise ValueError(label)
    return label


@task(queue="later", priority=3, limit=Limit("released", concurrency=2, rate=100))
def later(label):
    return note(label)


@task(queue="later", cache_policy=CachePolicy())
def later_cached(label):
    return note(label)


@task(retry_policy=RetryPolicy(initial_interval=6, jitter=False, retry_on=ValueError))
def retried(label):
    if note(label) == 1:
        raise ValueError(label)
    return label


@task(limit=Limit("single", concurrency=1))
def stuck_once(label):
    if note(label) == 1:
        signal.sigwait([signal.SIGUSR2])
    return label


@task(cache_policy=CachePolicy(ttl=3600))
def cached(label, padding=""):
    return note(label), padding


@task
def reply(messages):
    return AIMessage(f"reply {note('reply')}")


durable = entrypoint(checkpointer=RedisSaver(), cache=RedisCache())


@durable
def pauses(label):
    return pay(label, LARGE).result(), confirm(f"{label} nested").result()


@task
def look_up(key):
    return store.get(("users", "7"), key)


@durable
def keeps_an_item(key):
    item = look_up(key).result()
    interrupt(item)
    return item.value


@durable
def chats(text):
    messages = add_messages([], [HumanMessage(text)])
    messages = add_messages(messages, [reply(messages).result()])
    interrupt("more?")
    return [message.content for message in messages]


@durable
def sleeps(seconds):
    receipt = pay(f"slept {seconds}").result()
    sleep(seconds).result()
    return receipt


@durable
def queues(label):
    futures = [*(later(f"{label} {n}") for n in range(5)), later_cached(label), later_cached(label)]
    return [future.result() for future in futures]


@durable
def fails(label):
    return pay(f"{label} paid").result(), fails_once(label).result()


@durable
def retries(label):
    return retried(label).result()


@durable
def is_cut_off(label):
    return pay(f"{label} paid").result(), stuck_once(label).result()


@durable
def is_abandoned(label):
    receipt = pay(label).result()
    if note(f"{label} leg") == 1:
        os._exit(0)
    return receipt


@durable
def remembers(text, *, previous=None, writer):
    writer(text)
    return [*(previous or []), text]


@durable
def caches(label):
    return cached(label).result(), cached(f"{label} large", LARGE).result()


class State(TypedDict):
    turns: Annotated[list, operator.add]


def confirming(state):
    return {"turns": [confirm(f"turn {len(state['turns'])}").result()[1]]}


graph = StateGraph(State).add_node(confirming).add_edge(START, "confirming")
graph = graph.compile(checkpointer=RedisCheckpointSaver())


def store_everything():
    """Leave one of each thing in Redis. It ends this process, as the coordinator of a run that is then abandoned."""
    from langgraph.types import Command

    pauses.invoke("paused", on("paused"))
    chats.invoke("hello", on("chat"))
    for text in ("one", LARGE, "three"):
        remembers.invoke(text, on("history"))
    caches.invoke("cached", on("cached"))
    store.put(("users", "7"), "small", {"receipt": Receipt("kept")})
    store.put(("users", "7"), "large", {"text": LARGE}, ttl=60)
    keeps_an_item.invoke("small", on("item"))
    graph.invoke({"turns": [LARGE]}, on("graph"))
    graph.invoke(Command(resume="first"), on("graph"))
    graph.invoke({"turns": ["again"]}, on("graph"))
    failed = fails.start("failed", on("failed"))
    queues.start("queued", on("queued"))
    is_cut_off.start("cut off", on("cut off"))
    retries.start("retried", on("retried"))
    sleepers = [sleeps.start(seconds, on(f"sleeps {seconds}")) for seconds in (6, 86400)]
    wait_for(lambda: failed.status == "failed" and all(run.status == "sleeping" for run in sleepers))
    for line in ("cut off", "retried"):
        Log(os.environ["LOG"]).wait_for(line)
    is_abandoned.invoke("abandoned", on("abandoned"), context={"key": "sk-abandoned"})
