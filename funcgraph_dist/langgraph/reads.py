"""Keeps watching a cached call's config and context after LangChain or LangGraph has copied them.

Both make plain copies on the way to a tool or a node, whose reads would then go unseen.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.calls.reads import CONTEXT, Reads

_COPIERS = ("ensure_config", "merge_configs", "patch_config", "patch_configurable")


def _current_reads() -> Reads | None:
    scope = CURRENT.get()
    return scope.author.reads if scope else None


def _watching(copier: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(copier)
    def copy(*args: Any, **kwargs: Any) -> Any:
        config, reads = copier(*args, **kwargs), _current_reads()
        return reads.watch(config) if reads else config

    return copy


def _watch_configs(home: ModuleType) -> None:
    """The libraries' modules have imported these functions by name, so each holds a reference of its own."""
    users = [module for name, module in list(sys.modules.items()) if name.startswith(("langchain", "langgraph"))]
    for name in _COPIERS:
        if copier := vars(home).get(name):
            watching = _watching(copier)
            for module in users:
                if vars(module).get(name) is copier:
                    setattr(module, name, watching)


def _watch_context(runtime: type) -> None:
    slot = vars(runtime).get(CONTEXT)  # `Runtime` has slots, and `ToolRuntime` has none.

    def get(instance: Any) -> Any:
        if reads := _current_reads():
            reads.add_for_caller(CONTEXT)
        return slot.__get__(instance) if slot else vars(instance)[CONTEXT]

    def put(instance: Any, value: Any) -> None:
        slot.__set__(instance, value) if slot else vars(instance).update({CONTEXT: value})

    setattr(runtime, CONTEXT, property(get, put))


def attach() -> None:
    wrapt.register_post_import_hook(_watch_configs, "langchain_core.runnables.config")
    wrapt.register_post_import_hook(_watch_configs, "langgraph._internal._config")
    wrapt.register_post_import_hook(lambda module: _watch_context(module.Runtime), "langgraph.runtime")
    wrapt.register_post_import_hook(lambda module: _watch_context(module.ToolRuntime), "langgraph.prebuilt.tool_node")
