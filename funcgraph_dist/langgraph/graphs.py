"""Attaches the bridge to LangGraph's graphs. Loaded with `langgraph.pregel`."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from typing import Any

import wrapt
from langchain_core.runnables import Runnable
from langchain_core.tracers.context import register_configure_hook
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph.types import Command

import funcgraph_dist as ours
from funcgraph_dist import async_bridge
from funcgraph_dist.calls import context, hooks
from funcgraph_dist.calls.scope import find_nodes_with
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.langgraph import inner, nodes, private


def _prepare(graph: Pregel[Any], input: Any, config: Any = None, **options: Any) -> tuple[Any, Any, Any, Any]:
    """The input, config and options to run the graph with, and the caller if the graph is to be part of its run."""
    config = config or {}
    if isinstance(input, ours.Command):
        input = Command(resume=input.resume)
    caller = None if nodes.current_node() else context.CURRENT.get()
    if caller and inner.is_inner(graph, config, caller):
        if options.get("stream_mode") is None:  # LangGraph would take it for a node, and give "values".
            options["stream_mode"] = graph.stream_mode
        return input, config, options, caller
    if isinstance(input, Command) and input.resume is not None:
        # LangGraph saves a bare answer and offers it again to later invocations. Our questions take only this one's.
        config = {**config, "configurable": {**config.get("configurable", {}), private.ANSWER: input.resume}}
    return input, config, options, None


def _stream(stream: Callable[..., Any], graph: Pregel[Any], args: Any, kwargs: Any) -> Any:
    input, config, options, caller = _prepare(graph, *args, **kwargs)

    def inside() -> Iterator[Any]:
        run = inner.InnerGraph(graph, input, config, caller)
        with run.running():
            yield from stream(run.input, run.config, **options)

    return inside() if caller else stream(input, config, **options)


def _astream(astream: Callable[..., Any], graph: Pregel[Any], args: Any, kwargs: Any) -> Any:
    input, config, options, caller = _prepare(graph, *args, **kwargs)

    async def inside() -> AsyncIterator[Any]:
        run = await async_bridge.bridged(inner.InnerGraph, graph, input, config, caller)
        with run.running():
            async with contextlib.aclosing(astream(run.input, run.config, **options)) as chunks:
                async for chunk in chunks:
                    yield chunk

    return inside() if caller else astream(input, config, **options)


def _save_first(defaults: Callable[..., Any], graph: Pregel[Any], args: Any, kwargs: Any) -> Any:
    """A node's calls are filed under its checkpoint. If a crash lost that, they would all be made again.

    LangGraph saves it while the node runs, unless durability is "sync". Passing that as an option would hand it down
    to subgraphs without a checkpointer, which fail on it.
    """
    *others, saver, store, cache, durability = defaults(*args, **kwargs)
    conf = args[0].get("configurable", {})
    chosen = kwargs.get("durability") or conf.get(private.DURABILITY)
    if saver and type(saver) is not InMemorySaver and (private.INNER in conf or not chosen):
        durability = "sync"
    return *others, saver, store, cache, durability


def _explain(error: BaseException) -> BaseException:
    """LangGraph's own `interrupt`, `task` and the like find no graph in a function of ours, or the wrong one."""
    lost = type(error) is RuntimeError and "outside of a runnable context" in str(error)
    if not lost and (not isinstance(error, GraphInterrupt) or isinstance(error, Paused)):
        return error
    explained = RuntimeError(
        "LangGraph's interrupt, task, get_config, get_runtime, get_store or get_stream_writer was called in a task or "
        "an entrypoint of funcgraph_dist. Change the import: take it from funcgraph_dist, in place of langgraph."
    )
    explained.__cause__ = error
    return explained


wrapt.wrap_function_wrapper(Pregel, "stream", _stream)  # `invoke` goes through these too.
wrapt.wrap_function_wrapper(Pregel, "astream", _astream)
wrapt.wrap_function_wrapper(Pregel, "_defaults", _save_first)
register_configure_hook(ContextVar("funcgraph_watcher", default=nodes.Watcher()), inheritable=True)  # noqa: B039
find_nodes_with(nodes.node_scope)
hooks.explain.append(_explain)
Runnable.register(ours.Pregel)  # This lets an entrypoint be a node.
BaseStore.register(ours.BaseStore)  # This lets a tool be given one of our stores.
