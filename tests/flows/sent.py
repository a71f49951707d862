"""Entrypoints that are sent by name, and tasks that use an `AsyncResult`."""

import asyncio
from dataclasses import dataclass

from celery import current_task

from funcgraph_dist import RedisSaver, entrypoint, get_runtime, interrupt, task
from tests.flows.basic import decline, echo, held


@entrypoint(checkpointer=RedisSaver())
def count(_, *, previous=None):
    return (previous or 0) + 1


@entrypoint(checkpointer=RedisSaver())
def act(what):
    if what == "fail":
        return decline(402).result()
    if what == "ask":
        return interrupt("Sure?")
    return echo((what, get_runtime().context)).result()


@entrypoint()
def unsaved(_):
    return None


@task
def get_child(value):
    return echo(value).async_result.get()


@task
async def block_on_child(log):
    result = held(log, 1).async_result
    try:
        result.get()
    except asyncio.InvalidStateError as error:
        log.add("go")
        return str(error), await asyncio.to_thread(result.get)


@task
def hold_child(log):
    child = held(log, "child")
    log.add(child.async_result.id)
    return child.result()


@task
def request(*_):
    """The queue that this job came from, and its custom headers."""
    return current_task.request.delivery_info["routing_key"], current_task.request.headers


@dataclass
class Shown:
    log: object

    def __repr__(self):
        self.log.add("repr")
        return "shown"


@task
def show(log):
    return Shown(log)
