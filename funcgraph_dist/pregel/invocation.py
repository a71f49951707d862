"""One use of `invoke` or `stream`: a leg of a run that this process coordinates, or a graph nested in a caller."""

import contextlib
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from funcgraph_dist import codec, waiting
from funcgraph_dist.calls.context import find_scope
from funcgraph_dist.calls.log import Log
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.pregel import closing, opening, streams
from funcgraph_dist.pregel.checkpoint import Checkpoint, store_all, stored_all
from funcgraph_dist.pregel.closing import Result
from funcgraph_dist.pregel.config import merge
from funcgraph_dist.pregel.nodes import select, unwrap
from funcgraph_dist.storage import events
from funcgraph_dist.storage import link as links
from funcgraph_dist.storage.events import News, too_old
from funcgraph_dist.storage.journal import Journal, encode
from funcgraph_dist.storage.records import pack, unpack
from funcgraph_dist.storage.saver import RedisSaver, Thread
from funcgraph_dist.types import CONF, AnyConfig, Chunk, Command, Config, Durability

if TYPE_CHECKING:
    from funcgraph_dist.pregel.definition import Graph


class Invocation:
    """Made open. `run` takes it to its end."""

    journal: Journal
    log: Log | None = None
    events = 0  # logged before it
    ns: tuple[str, ...] = ()
    finished = False  # whether there is nothing to run
    result: Result  # once its stream has ended

    def run(self) -> Result:
        raise NotImplementedError

    def abandon(self, cause: BaseException) -> None:
        """The reader of its stream has gone."""

    def stream(self, modes: set[str], *, subgraphs: bool) -> Generator[Chunk, None, None]:
        """Run beside the caller, who reads the log at any pace: chunks that nobody has read wait in Redis."""
        if self.finished:
            self.result = self.run()
            if "values" in modes:
                yield Chunk("", "values", self.result.value, ())
            return
        journal, stash = self.journal, self.log.stash if self.log else None
        chunks = streams.Chunks(journal, modes, subgraphs=subgraphs, ns=self.ns, stash=stash)
        future = waiting.spawn(self.run, "funcgraph-stream")
        future.add_done_callback(lambda _: journal.link.part(News).wake(journal.run_id))
        try:
            for page in streams.pages(journal, self.events, lambda seen: future.done() and self._has_read_all(seen)):
                ends = [at for at, event in enumerate(page) if event.kind == "end"]
                yield from chunks.of(page[: ends[0]] if ends else page)
                if ends:
                    break
            waiting.wait(future)
        except BaseException as cause:
            if not future.done():
                self.abandon(cause)
            raise
        self.result = future.result()

    def _has_read_all(self, seen: int) -> bool:
        run = self.journal.run()
        if run and run.get("events", 0) > seen and not events.read(self.journal, seen):
            raise too_old(self.journal, seen)
        return not run or run.get("events", 0) <= seen


def open_invocation(
    graph: "Graph",
    input: Any,
    config: AnyConfig | None,
    context: Any,
    durability: Durability | None,
    *,
    streaming: bool,
) -> Invocation:
    if durability is not None and durability not in get_args(Durability):
        raise ValueError(f"durability must be 'sync', 'async' or 'exit', not {durability!r}.")
    opening.check_input(input)
    merged = merge(graph.config, config)
    if caller := find_scope():
        # With its own checkpointer and a thread that the caller is not writing, it is a run of its own.
        thread_id = merged[CONF].get("thread_id")
        own = not caller.frame.checkpointed or str(thread_id) != caller.frame.thread_id
        if not (isinstance(graph.checkpointer, RedisSaver) and thread_id is not None and own):
            return _Nested(graph, input, merge(caller.frame.config, merged), context, caller, streaming=streaming)
    return _Coordinated(graph, input, merged, context, durability, streaming=streaming)


class _Coordinated(Invocation):
    def __init__(
        self,
        graph: "Graph",
        input: Any,
        config: Config,
        context: Any,
        durability: Durability | None,
        *,
        streaming: bool,
    ) -> None:
        thread = graph.thread(config)
        self._plan = plan = graph.plan(thread, input, config)
        self._output = graph.output_channels
        if plan.finished:
            self.finished = True
            return
        self._leg = leg = opening.Leg(thread.link if thread else links.current(), thread, plan)
        self.journal = leg.journal
        self.log = Log(stash=streaming) if thread or streaming else None
        try:
            self._steps = graph.supersteps(leg, config, context, self.log)
            leg.open(graph.run_options(events=self.log is not None))
        except BaseException as error:
            if not isinstance(error, Exception):  # stopped while waiting for the reply, so it may have the thread
                closing.abandon(leg, error)
            leg.close()
            raise
        self.events, self._steps.count, self._steps.current = leg.events, leg.count, leg.base
        self._steps.on_exit_only = durability == "exit"

    def run(self) -> Result:
        plan = self._plan
        if plan.finished:
            return Result(unwrap(select(plan.finished.values, self._output)))
        steps = self._steps
        begin = partial(steps.enter, plan.writes, plan.source) if plan.source else partial(closing.restore, steps)
        with contextlib.closing(self._leg):
            return closing.drive(steps, begin, plan.answers, run=plan.source != "update")

    def abandon(self, cause: BaseException) -> None:
        closing.abandon(self._leg, cause)


def update_state(graph: "Graph", config: Config, plan: opening.Plan) -> Checkpoint:
    """An update is a run of its own, so it takes the thread as new input would, and executes nothing."""
    invocation = _Coordinated(graph, plan, config, None, None, streaming=False)
    invocation.run()
    return invocation._steps.current


class _Nested(Invocation):
    """Shares its caller's run, and counts as one of the caller's calls."""

    def __init__(
        self, graph: "Graph", input: Any, config: Config, context: Any, caller: Scope, *, streaming: bool
    ) -> None:
        if isinstance(input, Command):
            raise RuntimeError(
                f"'{graph.name}' is nested, so it is resumed with its caller. Resume the outer entrypoint."
            )
        frame = caller.frame
        self.journal, self.ns, self.log = caller.journal, caller.path, frame.log
        self._graph, self._input, self._caller = graph, input, caller
        if streaming:  # its reader tells its chunks from those of its siblings by namespace
            self.ns += (f"{graph.name}:{id(self):x}",)
            self.log = Log(stash=True)
            self.events = int([*self.journal.request("keep_events"), b"0"][1])
        self._steps = steps = graph.supersteps(caller.holder, config, context, self.log)
        steps.checkpointed = frame.checkpointed and graph.checkpointer is not False
        steps.ns, steps.retrying = self.ns, caller.retrying
        steps.context = frame.context if context is None else steps.context
        steps.store = frame.store if graph.store is None else graph.store
        steps.cache_space = steps.cache_space or frame.cache_space

    def run(self) -> Result:
        graph = self._graph
        try:
            data = encode(self._input, f"the input of '{graph.name}'")
        except SerializationError:
            if self._steps.checkpointed:
                raise
            data = codec.dumps(None)
        try:
            return Result(self._caller.ledger.nest(graph.identity, data, self._run))
        finally:
            if self.log and self.log is not self._caller.frame.log:
                self.journal.link.request()

    def _run(self, name: str, replay: bool) -> Any:
        steps, journal = self._steps, self.journal
        steps.name, steps.replay = name, replay
        remembers = self._graph.checkpointer is True and steps.checkpointed
        field = "/".join(["nested", *(part.partition(":")[0] for part in self._caller.path), self._graph.name])
        if remembers:
            journal.link.request()  # an earlier use in this same caller may still be on its way
            start = (
                journal.get([f"{name}:start"])[0] or Thread(journal.link, journal.thread).get([field])[0] or pack({})
            )
            journal.write("put", f"{name}:start", start)
            steps.current = Checkpoint(stored_all(unpack(start), journal))
        steps.enter(self._graph.input_writes(self._input), "input")
        output = steps.run()
        if remembers:
            journal.write("put_thread", field, pack(store_all(steps.current.values, journal)))
        return unwrap(output)

    def abandon(self, cause: BaseException) -> None:
        for scope in list(self._caller.holder.scopes):
            if scope is not self._caller and not scope.is_task and scope.frame.ns[: len(self.ns)] == self.ns:
                scope.abort(cause, withdraw=True, noticed=True)
