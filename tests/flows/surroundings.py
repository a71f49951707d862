"""Cached tasks that read their surroundings in each of the ways that there are."""

import json

from funcgraph_dist import CachePolicy, entrypoint, get_config, get_runtime, interrupt, task


def configurable():
    return get_config()["configurable"]


@task
def child(log, how):
    return READERS[how](log)


@task(cache_policy=CachePolicy())
def cached_child(log):
    return get_runtime().context["user"]


@task
def failing_child():
    raise LookupError(get_runtime().context["user"])


@entrypoint()
def nested(_, runtime):
    return runtime.context["user"]


def after_a_pause(log):
    user = nested.invoke(0)  # The replay does not run this again.
    interrupt("go on?")
    return user


READERS = {
    "context": lambda log: get_runtime().context["user"],
    "key": lambda log: configurable()["user"],
    "get": lambda log: configurable().get("user"),
    "copy": lambda log: configurable().copy()["user"],
    "unpacked": lambda log: {**configurable()}["user"],
    "items": lambda log: next(value for key, value in configurable().items() if key == "user"),
    "metadata": lambda log: json.loads(json.dumps(get_config()["metadata"]))["user"],
    "child": lambda log: child(log, "key").result(),
    "cached child": lambda log: cached_child(log).result(),
    "failure": lambda log: failing_child().exception().args[0],
    "nested": lambda log: nested.invoke(0),
    "after a pause": after_a_pause,
    "previous": lambda log: get_runtime().previous,
    "thread": lambda log: configurable()["thread_id"],
    "thread of the runtime": lambda log: get_runtime().execution_info.thread_id,
    "absent": lambda log: "user" in configurable(),
    "nothing": lambda log: get_runtime().execution_info.node_attempt and get_config() and None,
    "hands on": lambda log: entrypoint()(abs).invoke(0, get_config()),
}


@task(cache_policy=CachePolicy())
def read(log, how, gate=None):
    log.add("ran")
    if gate:
        log.wait_for(f"{gate} {READERS[how](log)}")
    return READERS[how](log)


@task(cache_policy=CachePolicy(key_func=lambda log: log.path))
def keyed(log):
    return get_runtime().context["user"]
