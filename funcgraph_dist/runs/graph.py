"""`Pregel`: everything that a user can do with a graph."""

import copy
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from funcgraph_dist import async_bridge
from funcgraph_dist.calls import reads, registry
from funcgraph_dist.calls.context import find_scope
from funcgraph_dist.calls.function import Function
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.errors import InvalidUpdateError, UnknownTaskError
from funcgraph_dist.pregel import unsupported
from funcgraph_dist.pregel.checkpoint import pointer
from funcgraph_dist.pregel.definition import Graph
from funcgraph_dist.runs import handle, invocation, planning, started, state, streams
from funcgraph_dist.runs.batches import Batches
from funcgraph_dist.runs.config import for_tasks, merge
from funcgraph_dist.runs.given import Given
from funcgraph_dist.runs.handle import Run
from funcgraph_dist.runs.nested import Nested
from funcgraph_dist.runs.stream_view import View
from funcgraph_dist.runs.threads import thread_of, thread_to_run_on
from funcgraph_dist.storage.saver import RedisSaver
from funcgraph_dist.types import CONF, AnyConfig, Config, Durability, StateSnapshot, StreamMode, check_name

Version = Literal["v1", "v2"]
Modes = StreamMode | Sequence[StreamMode]


class Pregel(Graph, Batches):
    """A graph of nodes and channels, built by hand or by `@entrypoint`."""

    function: Function  # @entrypoint sets this, so that a worker can find the graph by name.

    def invoke(
        self,
        input: Any,
        config: AnyConfig | None = None,
        *,
        context: Any = None,
        stream_mode: Modes = "values",
        print_mode: Modes = (),
        durability: Durability | None = None,
        subgraphs: bool = False,
        debug: bool | None = None,
        version: Version = "v1",
        **others: Any,
    ) -> Any:
        """Run to the end and return the output, or to a pause and return `{"__interrupt__": [...]}`."""
        unsupported.refuse_options("invoke", others)
        wants_chunks = stream_mode != "values"
        view = self._view(stream_mode if wants_chunks else (), print_mode, subgraphs, debug, version)
        streaming = wants_chunks or bool(view.printed)
        invoked = self._prepare(input, config, context, durability, streaming=streaming)
        if not streaming:
            return invoked.invoke().shaped(version)
        chunks = list(view.of(invoked.stream(view.modes | view.printed, subgraphs=subgraphs)))
        return chunks if wants_chunks else invoked.result.shaped(version)

    def stream(
        self,
        input: Any,
        config: AnyConfig | None = None,
        *,
        context: Any = None,
        stream_mode: Modes | None = None,
        print_mode: Modes = (),
        durability: Durability | None = None,
        subgraphs: bool = False,
        debug: bool | None = None,
        version: Version = "v1",
        **others: Any,
    ) -> Generator[Any, None, None]:
        """Run, and yield chunks as they are made. Closing or dropping the stream stops the run and frees the thread."""
        unsupported.refuse_options("stream", others)
        view = self._view(stream_mode or self.stream_mode, print_mode, subgraphs, debug, version)
        invoked = self._prepare(input, config, context, durability, streaming=True)
        yield from view.of(invoked.stream(view.modes | view.printed, subgraphs=subgraphs))

    ainvoke = async_bridge.async_form(invoke)
    astream = async_bridge.async_iterator_form(stream)

    def _prepare(
        self, input: Any, config: AnyConfig | None, context: Any, durability: Durability | None, *, streaming: bool
    ) -> invocation.Invocation:
        if durability is not None and durability not in get_args(Durability):
            raise ValueError(f"durability must be 'sync', 'async' or 'exit', not {durability!r}.")
        registry.refuse_while_importing(self.name)
        planning.check_input(input)
        merged = merge(self.config, config)
        if caller := find_scope():
            if not self._has_own_thread(merged, caller):
                inherited = for_tasks(merge(caller.surroundings.config, merged))
                return Nested(self, input, inherited, context, caller, streaming=streaming)
            if config and isinstance(config.get(CONF), reads.Watched):  # Nobody watches what that run reads of it.
                caller.author.note_reads([CONF, reads.METADATA, reads.THREAD])
        thread = thread_to_run_on(self, merged)
        plan = planning.plan_for(self, thread, input, merged, context)
        return invocation.Coordinated(self, thread, plan, durability, streaming=streaming)

    def _has_own_thread(self, config: Config, caller: Scope) -> bool:
        """With its own checkpointer and a thread that the caller is not writing, it is not nested but a run itself."""
        thread_id = config[CONF].get("thread_id")
        if not isinstance(self.checkpointer, RedisSaver) or thread_id is None:
            return False
        return not caller.surroundings.checkpointed or str(thread_id) != caller.surroundings.thread_id

    def _view(self, modes: Modes, printed: Modes, subgraphs: bool, debug: bool | None, version: str) -> View:
        if version not in ("v1", "v2"):
            raise ValueError(f"version must be 'v1' or 'v2', not {version!r}.")
        if self.debug if debug is None else debug:
            printed = ("updates", "values")
        labelled = not isinstance(modes, str)
        return View(streams.modes_of(modes), streams.modes_of(printed), labelled, subgraphs, version)

    def with_config(self, config: AnyConfig | None = None, **entries: Any) -> Self:
        """A copy with these defaults, which a call's own config overrides."""
        bound = copy.copy(self)
        bound.config = merge(self.config, config, entries)
        return bound

    # Runs that outlive their caller

    def start(
        self, input: Any, config: AnyConfig | None = None, *, context: Any = None, idempotency_key: str | None = None
    ) -> Run:
        """Have a worker run this, and return at once. An `idempotency_key` repeated on a thread gives the first run."""
        registry.refuse_while_importing(self.name)
        if not isinstance(self.checkpointer, RedisSaver) or self.checkpointer.leased:
            raise ValueError(
                f"'{self.name}' cannot outlive its caller without a lasting checkpointer. Use RedisSaver()."
            )
        if not registry.find("run", self.identity) or self.identity in registry.ambiguous:
            raise UnknownTaskError(
                f"No worker could find '{self.identity}' by its name. Declare it once, with @entrypoint at the top "
                "level of a module, or use invoke()."
            )
        merged = merge(self.config, config)
        thread = thread_of(self, merged)
        if idempotency_key is not None:
            check_name(idempotency_key, "idempotency_key")
        try:
            plan = planning.plan_for(self, thread, input, merged, context)
        except Exception:
            if idempotency_key and (first := handle.started_with(thread, idempotency_key)):
                return first  # This repeats an answer that has been taken already.
            raise
        return started.start(thread, plan, flow=self.identity, is_async=self.is_async, idempotency_key=idempotency_key)

    def attach(self, config: AnyConfig) -> Run:
        """The thread's current or latest run, however it was begun."""
        return handle.attach(thread_of(self, merge(self.config, config)))

    astart = async_bridge.async_form(start)
    aattach = async_bridge.async_form(attach)

    # State

    def get_state(self, config: AnyConfig, *, subgraphs: bool = False) -> StateSnapshot:
        merged = merge(self.config, config)
        return state.get_state(self, thread_of(self, merged), merged)

    def get_state_history(
        self,
        config: AnyConfig,
        *,
        filter: dict[str, Any] | None = None,
        before: AnyConfig | None = None,
        limit: int | None = None,
    ) -> Generator[StateSnapshot, None, None]:
        """The thread's checkpoints, newest first."""
        merged = merge(self.config, config)
        yield from state.history(self, thread_of(self, merged), merged, filter or {}, before and merge(before), limit)

    def update_state(self, config: AnyConfig, values: Any, as_node: str | None = None) -> Config:
        """Write a checkpoint as if the node had returned `values`. It replaces a paused run, as new input does."""
        if as_node is None and len(self.nodes) == 1:
            (as_node,) = self.nodes
        if as_node not in self.nodes:
            raise InvalidUpdateError(f"as_node must name one of the nodes {list(self.nodes)}, and is {as_node!r}.")
        merged = merge(self.config, config)
        thread = thread_of(self, merged)
        writes = self.nodes[as_node].writes(as_node, values)
        plan = planning.plan_input(thread, writes, Given.of(merged, None, None), "update")
        return pointer(thread.id, invocation.update_state(self, thread, plan).id)

    def clear_cache(self, nodes: Sequence[str] | None = None) -> None:
        """Forget the results of the graph's nodes. Its tasks have a `clear_cache` of their own."""
        if self.cache is None:
            raise ValueError(f"'{self.name}' has no cache to clear. Declare it with cache=RedisCache().")
        if unknown := set(nodes or ()).difference(self.nodes):
            raise ValueError(f"'{self.name}' has no node {unknown.pop()!r}. Pass a list of any of {list(self.nodes)}.")
        self.cache.clear([self.cache_owner(name) for name in nodes or self.nodes])

    aget_state = async_bridge.async_form(get_state)
    aget_state_history = async_bridge.async_iterator_form(get_state_history)
    aupdate_state = async_bridge.async_form(update_state)
    aclear_cache = async_bridge.async_form(clear_cache)

    if not TYPE_CHECKING:  # Type checkers must not see this, or they would pass any misspelt name.

        def __getattr__(self, name: str) -> Any:
            raise unsupported.missing_attribute(self, name)
