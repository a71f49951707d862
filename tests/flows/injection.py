from dataclasses import dataclass
from typing import Any

from funcgraph_dist import RetryPolicy, get_config, get_runtime, get_store, get_stream_writer, task


@dataclass
class Account:
    user: str
    token: str = ""
    client: Any = None


def _report(previous, config, writer, store, runtime):
    writer("written")
    return previous, config["configurable"]["model"], store.get(("users",), "ann").value, runtime.context


@task
def by_parameters(*, previous, config, writer, store, runtime):
    return _report(previous, config, writer, store, runtime)


@task
async def by_getters():
    return _report(get_runtime().previous, get_config(), get_stream_writer(), get_store(), get_runtime())


@task
def two_levels_down():
    return by_parameters().result()


@task
def user(runtime):
    return runtime.context.user


@task
def use_client(runtime):
    return runtime.context.client.locked()


@task
def configured(key, config):
    return config["configurable"][key]


@task
def execution_info(runtime):
    return runtime.execution_info


@task(retry_policy=RetryPolicy(initial_interval=0, jitter=False))
def scribble(previous, config, runtime):
    given = [previous, config["tags"], runtime.context]
    for each in given:
        each.append("task")
    if runtime.execution_info.node_attempt == 1:
        raise ConnectionError
    return given


@task
def token(runtime):
    return repr(runtime.context.token), runtime.context.token.get_secret_value()
