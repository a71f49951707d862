"""One use of `invoke` or `stream`, and its usual kind: a leg of a run that this process coordinates."""

import contextlib
from collections.abc import Generator, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from funcgraph_dist import waiting
from funcgraph_dist.calls.log import Log
from funcgraph_dist.pregel import closing, opening, streams
from funcgraph_dist.pregel.checkpoint import Checkpoint
from funcgraph_dist.pregel.closing import Result
from funcgraph_dist.pregel.nodes import select, unwrap
from funcgraph_dist.pregel.supersteps import Supersteps
from funcgraph_dist.storage import events
from funcgraph_dist.storage import link as links
from funcgraph_dist.storage.events import Event, News, too_old
from funcgraph_dist.storage.journal import Journal
from funcgraph_dist.types import Chunk, Config, Durability

if TYPE_CHECKING:
    from funcgraph_dist.pregel.definition import Graph


class Invocation:
    """Made open. `run` takes it to its end."""

    journal: Journal
    _steps: Supersteps
    log: Log | None = None
    events = 0  # logged before it
    ns: tuple[str, ...] = ()
    finished = False  # whether there is nothing to run
    shown: Any = None  # if so, the only chunk of a `values` stream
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
                yield Chunk("", "values", self.shown, ())
            return
        journal, stash = self.journal, self.log.stash if self.log else None
        chunks = streams.Chunks(journal, modes, subgraphs=subgraphs, ns=self.ns, stash=stash)
        self._steps.tokens |= "messages" in modes
        future = waiting.spawn(self.run, "funcgraph-stream")
        future.add_done_callback(lambda _: journal.link.part(News).wake(journal.run_id))

        def is_over(seen: int) -> bool:
            return future.done() and self._has_read_all(seen)

        try:
            for page in streams.pages(journal, self.events, is_over, ask_always=True):
                # A task outlives the leg that called it, so a leg's end is not that of a stream nested in the task.
                end, question = len(page) if self.ns else _index(page, "end"), _index(page, "interrupt")
                yield from self._read(chunks, page[: min(question, end)])
                if question < end:  # its reader may leave and answer at once, so the pause must be recorded first
                    waiting.wait(future)
                    yield from self._read(chunks, page[question:end])
                if end < len(page):
                    break
            waiting.wait(future)
        except BaseException as cause:
            if not future.done():
                self.abandon(cause)
            raise
        self.result = future.result()

    def _read(self, chunks: streams.Chunks, page: list[Event]) -> Iterable[Chunk]:
        return chunks.of(page)

    def _has_read_all(self, seen: int) -> bool:
        run = self.journal.run()
        if run and run.get("events", 0) > seen and not events.read(self.journal, seen):
            raise too_old(self.journal, seen)
        return not run or run.get("events", 0) <= seen


def _index(page: list[Event], kind: str) -> int:
    return next((at for at, event in enumerate(page) if event.kind == kind), len(page))


class Coordinated(Invocation):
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
            self.shown = streaming and unwrap(select(plan.finished.values, graph.stream_channels))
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
        self._steps.tokens = False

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
    invocation = Coordinated(graph, plan, config, None, None, streaming=False)
    invocation.run()
    return invocation._steps.current
