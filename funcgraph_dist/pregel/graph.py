"""`Pregel`: a graph of nodes and channels, and everything that a user can do with one."""

import asyncio
import contextvars
import copy
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Self

from funcgraph_dist import waiting
from funcgraph_dist.calls import policies, registry
from funcgraph_dist.calls.function import Function
from funcgraph_dist.calls.holder import Holder
from funcgraph_dist.calls.jobs import Job
from funcgraph_dist.calls.log import Log
from funcgraph_dist.errors import InvalidUpdateError, UnknownTaskError
from funcgraph_dist.pregel import invocation, opening, runs, state, streams
from funcgraph_dist.pregel.channels import LastValue, json_schema
from funcgraph_dist.pregel.checkpoint import Checkpoint
from funcgraph_dist.pregel.config import coerce_context, merge, pointer
from funcgraph_dist.pregel.nodes import PregelNode, names
from funcgraph_dist.pregel.runs import Run
from funcgraph_dist.pregel.supersteps import Supersteps
from funcgraph_dist.storage.cache import RedisCache
from funcgraph_dist.storage.saver import RedisSaver, Thread
from funcgraph_dist.storage.store import BaseStore
from funcgraph_dist.storage.value import Value
from funcgraph_dist.types import (
    CONF,
    CachePolicy,
    Command,
    Config,
    Durability,
    RetryPolicy,
    StateSnapshot,
    StreamMode,
    check_name,
)

Version = Literal["v1", "v2"]


class Pregel:
    function: Function  # set by @entrypoint, whose graphs a worker can find by name

    def __init__(
        self,
        *,
        nodes: Mapping[str, PregelNode],
        channels: Mapping[str, LastValue],
        input_channels: str | Sequence[str],
        output_channels: str | Sequence[str],
        stream_channels: str | Sequence[str] | None = None,
        stream_mode: StreamMode = "values",
        stream_eager: bool = False,
        checkpointer: RedisSaver | bool | None = None,
        store: BaseStore | None = None,
        cache: RedisCache | None = None,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        cache_policy: CachePolicy | None = None,
        context_schema: type | None = None,
        config: Config | None = None,
        name: str = "Pregel",
    ) -> None:
        policies.expect(None if isinstance(checkpointer, bool) else checkpointer, RedisSaver, "checkpointer")
        policies.expect(store, BaseStore, "store")
        policies.expect(cache, RedisCache, "cache")
        policies.expect(cache_policy, CachePolicy, "cache_policy")
        self.nodes = dict(nodes)
        self.channels = dict(channels)
        self.input_channels = input_channels
        self.output_channels = output_channels
        self.stream_channels = stream_channels or list(channels)
        self.stream_mode = stream_mode
        self.stream_eager = stream_eager
        self.checkpointer = checkpointer
        self.store = store
        self.cache = cache
        self.retry_policy = policies.retry_policies(retry_policy)
        self.cache_policy = cache_policy
        self.context_schema = context_schema
        self.config = config
        self.name = self.identity = name
        used = [input_channels, output_channels, self.stream_channels]
        for node in nodes.values():
            used += [
                node.channels,
                node.triggers,
                [entry.channel for writer in node.writers for entry in writer.writes],
            ]
        if unknown := [name for group in used for name in names(group) if name not in channels]:
            raise ValueError(
                f"The graph {name!r} uses the channel {unknown[0]!r}, which it lacks. Add it to channels=."
            )

    # Running

    def invoke(
        self,
        input: Any,
        config: Config | None = None,
        *,
        context: Any = None,
        stream_mode: StreamMode | Sequence[StreamMode] = "values",
        durability: Durability | None = None,
        version: Version = "v1",
    ) -> Any:
        """Run to the end and return the output, or to a pause and return `{"__interrupt__": [...]}`."""
        if stream_mode != "values":
            options: Any = {
                "context": context,
                "stream_mode": stream_mode,
                "durability": durability,
                "version": version,
            }
            return list(self.stream(input, config, **options))
        _check_version(version)
        return (
            invocation.open_invocation(self, input, config, context, durability, streaming=False).run().shaped(version)
        )

    def stream(
        self,
        input: Any,
        config: Config | None = None,
        *,
        context: Any = None,
        stream_mode: StreamMode | Sequence[StreamMode] | None = None,
        durability: Durability | None = None,
        subgraphs: bool = False,
        version: Version = "v1",
    ) -> Generator[Any, None, None]:
        """Run, and yield chunks as they are made. Closing or dropping the stream stops the run and frees the thread."""
        _check_version(version)
        chosen = stream_mode or self.stream_mode
        modes, labelled = streams.modes_of(chosen), not isinstance(chosen, str)
        opened = invocation.open_invocation(self, input, config, context, durability, streaming=True)
        chunks = opened.stream(modes, subgraphs=subgraphs)
        try:
            for chunk in chunks:
                yield streams.shape(chunk, labelled=labelled, subgraphs=subgraphs, version=version)
        finally:
            chunks.close()

    ainvoke = waiting.async_form(invoke)
    astream = waiting.async_iterator_form(stream)

    def batch(
        self,
        inputs: Sequence[Any],
        config: Config | Sequence[Config] | None = None,
        *,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Any]:
        pairs, width = self._pairs(inputs, config)
        with ThreadPoolExecutor(width or 32, "funcgraph-batch") as pool:
            futures = [pool.submit(contextvars.copy_context().run, self.invoke, *pair, **options) for pair in pairs]
        return [
            error if return_exceptions and isinstance(error := future.exception(), Exception) else future.result()
            for future in futures
        ]

    async def abatch(
        self,
        inputs: Sequence[Any],
        config: Config | Sequence[Config] | None = None,
        *,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Any]:
        pairs, width = self._pairs(inputs, config)
        room = asyncio.Semaphore(width or len(pairs))

        async def one(input: Any, config: Config | None) -> Any:
            async with room:
                return await self.ainvoke(input, config, **options)

        results = await asyncio.gather(*(one(*pair) for pair in pairs), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException) and not (return_exceptions and isinstance(result, Exception)):
                raise result
        return results

    def _pairs(self, inputs: Sequence[Any], config: Any) -> tuple[list[tuple[Any, Config | None]], int | None]:
        configs = config if isinstance(config, Sequence) else [config] * len(inputs)
        if len(configs) != len(inputs):
            raise ValueError(
                f"There are {len(inputs)} inputs and {len(configs)} configs. Pass one config, or one for each."
            )
        return list(zip(inputs, configs, strict=True)), merge(self.config, *configs[:1]).get("max_concurrency")

    def with_config(self, config: Config | None = None, **entries: Any) -> Self:
        """A copy with these defaults, which a call's own config overrides."""
        bound = copy.copy(self)
        bound.config = merge(self.config, config, entries)
        return bound

    # Runs that outlive their caller

    def start(
        self, input: Any, config: Config | None = None, *, context: Any = None, idempotency_key: str | None = None
    ) -> Run:
        """Have a worker run this, and return at once. An `idempotency_key` repeated on a thread gives the first run."""
        if not isinstance(self.checkpointer, RedisSaver) or self.checkpointer.leased:
            raise ValueError(
                f"'{self.name}' cannot outlive its caller without a lasting checkpointer. Use RedisSaver()."
            )
        if not registry.find("run", self.identity) or self.identity in registry.ambiguous:
            raise UnknownTaskError(
                f"No worker could find '{self.identity}' by its name. Declare it once, with @entrypoint at the top "
                "level of a module, or use invoke()."
            )
        merged, options = merge(self.config, config), self.run_options(events=True)
        thread = self._thread(merged)
        if idempotency_key is not None:
            check_name(idempotency_key, "idempotency_key")
            options["key"] = idempotency_key
        try:
            plan = self.plan(thread, input, merged)
        except Exception:
            if idempotency_key and (first := runs.started_with(thread, idempotency_key)):
                return first  # the answer that this repeats has been taken
            raise
        return runs.start(thread, plan, options, merged, coerce_context(self.context_schema, context))

    def attach(self, config: Config) -> Run:
        """The thread's current or latest run, however it was begun."""
        return runs.attach(self._thread(merge(self.config, config)))

    astart = waiting.async_form(start)
    aattach = waiting.async_form(attach)

    # State

    def get_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        merged = merge(self.config, config)
        return state.get_state(self, self._thread(merged), merged)

    def get_state_history(
        self,
        config: Config,
        *,
        filter: dict[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Generator[StateSnapshot, None, None]:
        """The thread's checkpoints, newest first."""
        merged = merge(self.config, config)
        yield from state.history(self, self._thread(merged), merged, filter or {}, before, limit)

    def update_state(self, config: Config, values: Any, as_node: str | None = None) -> Config:
        """Write a checkpoint as if the node had returned `values`. It replaces a paused run, as new input does."""
        if as_node is None and len(self.nodes) == 1:
            (as_node,) = self.nodes
        if as_node not in self.nodes:
            raise InvalidUpdateError(f"as_node must name one of the nodes {list(self.nodes)}, and is {as_node!r}.")
        merged = merge(self.config, config)
        thread = self._thread(merged)
        plan = opening.plan_input(thread, self.nodes[as_node].writes(as_node, values), merged, "update")
        return pointer(thread.id, invocation.update_state(self, merged, plan).id)

    def clear_cache(self, nodes: Sequence[str] | None = None) -> None:
        """Forget the results of the graph's nodes. Its tasks have a `clear_cache` of their own."""
        if self.cache is None:
            raise ValueError(f"'{self.name}' has no cache to clear. Declare it with cache=RedisCache().")
        self.cache.clear([self.cache_owner(name) for name in nodes or self.nodes])

    aget_state = waiting.async_form(get_state)
    aget_state_history = waiting.async_iterator_form(get_state_history)
    aupdate_state = waiting.async_form(update_state)
    aclear_cache = waiting.async_form(clear_cache)

    def get_input_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        return json_schema(f"{self.name}Input", self.channels, self.input_channels)

    def get_output_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        return json_schema(f"{self.name}Output", self.channels, self.output_channels)

    # For the engine

    def thread(self, config: Config) -> Thread | None:
        if self.checkpointer is True:
            raise RuntimeError(
                f"'{self.name}' has checkpointer=True, so it can only be nested. Give it a RedisSaver()."
            )
        return self._thread(config) if self.checkpointer else None

    def _thread(self, config: Config) -> Thread:
        if not isinstance(self.checkpointer, RedisSaver):
            raise ValueError(f"'{self.name}' keeps no threads, as it has no checkpointer. Give it a RedisSaver().")
        return self.checkpointer.thread(config[CONF].get("thread_id"))

    def plan(self, thread: Thread | None, input: Any, config: Config) -> opening.Plan:
        if isinstance(input, opening.Plan):
            return input
        if type(input).__name__ == "Command" and type(input).__module__.startswith("langgraph"):
            policies.expect(input, Command, "The input")
        if input is None or isinstance(input, Command):
            return opening.plan_resume(thread, self.identity, input, config)
        return opening.plan_input(thread, self.input_writes(input), config)

    def input_writes(self, input: Any) -> dict[str, Value]:
        what = f"the input of '{self.name}'"
        if isinstance(self.input_channels, str):
            return {self.input_channels: Value(input, what)}
        if not isinstance(input, Mapping) or not input or not set(input) <= set(self.input_channels):
            raise InvalidUpdateError(
                f"The input of '{self.name}' must be a dict with keys among {self.input_channels}."
            )
        return {name: Value(item, what) for name, item in input.items()}

    def run_options(self, *, events: bool) -> dict[str, Any]:
        is_async = any(node.function.is_async for node in self.nodes.values())
        return {"flow": self.identity, "kind": "async" if is_async else "sync", "events": events}

    def cache_owner(self, node: str) -> str:
        return f"{self.nodes[node].function.cache_owner} {self.name} {node}"

    def supersteps(self, holder: Holder, config: Config, context: Any, log: Log | None) -> Supersteps:
        return Supersteps(
            graph=self,
            holder=holder,
            config=config,
            context=coerce_context(self.context_schema, context),
            store=self.store,
            cache_space=self.cache.locate()[1] if self.cache else None,
            log=log,
            checkpointed=bool(holder.journal.thread),
            current=Checkpoint(),
        )

    def attempt(self, job: Job) -> Any:
        return runs.carry(self, job)


def _check_version(version: str) -> None:
    if version not in ("v1", "v2"):
        raise ValueError(f"version must be 'v1' or 'v2', not {version!r}.")
