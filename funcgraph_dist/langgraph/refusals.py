"""Refuses our classes where LangGraph would take them for its own, and fail later or not at all."""

from collections.abc import Callable
from typing import Any

import wrapt

from funcgraph_dist.func.entrypoint import entrypoint
from funcgraph_dist.storage.cache import RedisCache
from funcgraph_dist.storage.saver import RedisSaver
from funcgraph_dist.types import CachePolicy, Command, RetryPolicy, TimeoutPolicy

_INSTEAD = {
    RetryPolicy: "RetryPolicy from langgraph.types",
    CachePolicy: "CachePolicy from langgraph.types",
    TimeoutPolicy: "TimeoutPolicy from langgraph.types",
    RedisSaver: "RedisCheckpointSaver from funcgraph_dist.langgraph, or a saver from langgraph.checkpoint",
    RedisCache: "a cache from langgraph.cache",
    Command: "Command from langgraph.types",
    entrypoint.final: "entrypoint from langgraph.func",
}


def check(argument: Any) -> None:
    for value in argument if type(argument) in (list, tuple) else (argument,):
        for kind, instead in _INSTEAD.items():
            if isinstance(value, kind):
                raise TypeError(
                    f"LangGraph cannot use the {type(value).__qualname__} of funcgraph_dist. "
                    f"Change the import: use {instead}."
                )


def _checked(function: Callable[..., Any], instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for argument in (*args, *kwargs.values()):
        check(argument)
    return function(*args, **kwargs)


def guard_graphs() -> None:
    for name in ("add_node", "set_node_defaults", "compile"):
        wrapt.wrap_function_wrapper("langgraph.graph.state", f"StateGraph.{name}", _checked)


def guard_decorators() -> None:
    # `task` itself cannot be wrapped, since a module may have imported it by name before it imported this package.
    for name in ("entrypoint", "_TaskFunction"):
        wrapt.wrap_function_wrapper("langgraph.func", f"{name}.__init__", _checked)
