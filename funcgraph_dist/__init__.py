"""LangGraph's functional API, spread over machines with Celery and plain Redis."""

import importlib

from funcgraph_dist.calls import dispatch
from funcgraph_dist.calls.context import get_config, get_runtime, get_store, get_stream_writer, interrupt, sleep
from funcgraph_dist.calls.futures import SyncAsyncFuture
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
from funcgraph_dist.pregel.channels import EphemeralValue, LastValue
from funcgraph_dist.pregel.graph import Pregel
from funcgraph_dist.pregel.nodes import ChannelWrite, ChannelWriteEntry, PregelNode
from funcgraph_dist.pregel.runs import Run
from funcgraph_dist.settings import configure
from funcgraph_dist.storage.cache import InMemoryCache, RedisCache
from funcgraph_dist.storage.index import RunInfo, RunPage, alist_runs, list_runs
from funcgraph_dist.storage.items import Item, SearchItem
from funcgraph_dist.storage.saver import InMemorySaver, RedisSaver
from funcgraph_dist.storage.store import BaseStore, InMemoryStore, RedisStore
from funcgraph_dist.types import (
    END,
    PREVIOUS,
    START,
    CachePolicy,
    Chunk,
    Command,
    GraphOutput,
    Interrupt,
    Limit,
    RetryPolicy,
    Runtime,
    StateSnapshot,
    StreamWriter,
    TimeoutPolicy,
)

dispatch.fleet = lambda: importlib.import_module("funcgraph_dist.fleet")

__all__ = [
    "END",
    "PREVIOUS",
    "START",
    "BaseStore",
    "CachePolicy",
    "ChannelWrite",
    "ChannelWriteEntry",
    "Chunk",
    "Command",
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
    "Runtime",
    "SearchItem",
    "SerializationError",
    "StateSnapshot",
    "StorageError",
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
