"""LangGraph's functional API, spread over machines with Celery and plain Redis."""

import importlib
import logging

import wrapt

from funcgraph_dist.calls import dispatch
from funcgraph_dist.calls.context import get_config, get_runtime, get_store, get_stream_writer, interrupt, sleep
from funcgraph_dist.codec import register_type
from funcgraph_dist.errors import (
    EmptyInputError,
    FuncgraphError,
    GraphRecursionError,
    InvalidUpdateError,
    NodeTimeoutError,
    RemoteError,
    ReplayError,
    RunCancelledError,
    SerializationError,
    StorageError,
    ThreadBusyError,
    UnknownTaskError,
    WorkerLostError,
)
from funcgraph_dist.func.entrypoint import entrypoint
from funcgraph_dist.func.task import task
from funcgraph_dist.futures.future import SyncAsyncFuture
from funcgraph_dist.pregel.channels import EphemeralValue, LastValue
from funcgraph_dist.pregel.nodes import ChannelWrite, ChannelWriteEntry, PregelNode
from funcgraph_dist.runs.graph import Pregel
from funcgraph_dist.runs.handle import Run
from funcgraph_dist.settings import configure
from funcgraph_dist.storage.cache import InMemoryCache, RedisCache
from funcgraph_dist.storage.run_index import RunInfo, RunPage, alist_runs, list_runs
from funcgraph_dist.storage.saver import InMemorySaver, MemorySaver, RedisSaver
from funcgraph_dist.storage.store.items import Item, SearchItem
from funcgraph_dist.storage.store.store import BaseStore, InMemoryStore, RedisStore
from funcgraph_dist.types import (
    END,
    PREVIOUS,
    START,
    Batch,
    CachePolicy,
    Chunk,
    Command,
    Durability,
    GraphOutput,
    Interrupt,
    Limit,
    RetryPolicy,
    RunnableConfig,
    Runtime,
    StateSnapshot,
    StreamMode,
    StreamWriter,
    TimeoutPolicy,
)

dispatch.fleet = lambda: importlib.import_module("funcgraph_dist.fleet")


def _load_with(library: str, module: str, function: str | None = None) -> None:
    """Load an integration once its library has been imported, whether that was earlier, is later, or is never."""

    def load(_: object) -> None:
        try:
            loaded = importlib.import_module(f"{__name__}.{module}")
            if function:
                getattr(loaded, function)()
        except Exception:  # This runs inside the program's own import, which may have no use for the integration.
            logging.getLogger(__name__).exception(
                "funcgraph_dist cannot work with this version of %s, so that integration is off. "
                "Install a version that the package's extras allow.",
                library.partition(".")[0],
            )

    wrapt.register_post_import_hook(load, library)


_load_with("langchain_core", "langgraph.messages", "load_classes")
_load_with("langchain_core", "langgraph.ids", "watch_constructors")
_load_with("langchain_core", "langgraph.reads", "attach")
_load_with("langchain_core.tracers.context", "langgraph.tokens")
_load_with("langgraph.pregel", "langgraph.graphs")
_load_with("langgraph.graph.message", "langgraph.ids", "watch_add_messages")
_load_with("langgraph.graph.state", "langgraph.refusals", "guard_graphs")
_load_with("langgraph.func", "langgraph.refusals", "guard_decorators")
_load_with("opentelemetry.sdk.trace", "observability.traces", "attach")

__all__ = [
    "END",
    "PREVIOUS",
    "START",
    "BaseStore",
    "Batch",
    "CachePolicy",
    "ChannelWrite",
    "ChannelWriteEntry",
    "Chunk",
    "Command",
    "Durability",
    "EmptyInputError",
    "EphemeralValue",
    "FuncgraphError",
    "GraphOutput",
    "GraphRecursionError",
    "InMemoryCache",
    "InMemorySaver",
    "InMemoryStore",
    "Interrupt",
    "InvalidUpdateError",
    "Item",
    "LastValue",
    "Limit",
    "MemorySaver",
    "NodeTimeoutError",
    "Pregel",
    "PregelNode",
    "RedisCache",
    "RedisSaver",
    "RedisStore",
    "RemoteError",
    "ReplayError",
    "RetryPolicy",
    "Run",
    "RunCancelledError",
    "RunInfo",
    "RunPage",
    "RunnableConfig",
    "Runtime",
    "SearchItem",
    "SerializationError",
    "StateSnapshot",
    "StorageError",
    "StreamMode",
    "StreamWriter",
    "SyncAsyncFuture",
    "ThreadBusyError",
    "TimeoutPolicy",
    "UnknownTaskError",
    "WorkerLostError",
    "alist_runs",
    "configure",
    "entrypoint",
    "get_config",
    "get_runtime",
    "get_store",
    "get_stream_writer",
    "interrupt",
    "list_runs",
    "register_type",
    "sleep",
    "task",
]
