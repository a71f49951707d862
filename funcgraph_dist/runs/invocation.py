"""One use of `invoke` or `stream`, and its usual kind: a leg of a run that this process coordinates."""

import contextlib
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

from funcgraph_dist import async_bridge
from funcgraph_dist.calls.log import Log
from funcgraph_dist.pregel.checkpoint import Checkpoint
from funcgraph_dist.pregel.definition import Graph
from funcgraph_dist.pregel.nodes import select, unwrap
from funcgraph_dist.pregel.supersteps import Supersteps
from funcgraph_dist.runs import ending, opening, streams
from funcgraph_dist.runs.ending import Result
from funcgraph_dist.storage.journal import events
from funcgraph_dist.storage.journal.events import Event, too_old
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.saver import Thread
from funcgraph_dist.types import Chunk, Durability


class Invocation:
    """A graph that has been given its input. Either `invoke` or `stream` takes it to its end."""

    journal: Journal
    _steps: Supersteps
    log: Log | None = None
    events = 0  # The run had logged this many events before this began.
    ns: tuple[str, ...] = ()
    finished = False  # This is true if there is nothing to run.
    shown: Any = None  # A `values` stream then gives only this chunk.
    result: Result  # This is set once its stream has ended.

    def open(self) -> None:
        """Take what `run` needs. Ctrl-C may come at any instant, so call it only where `abandon` would follow."""

    def run(self) -> Result:
        raise NotImplementedError

    def abandon(self, cause: BaseException) -> None:
        """Its caller, or the reader of its stream, has gone."""

    def invoke(self) -> Result:
        return self.run()

    def stream(self, modes: set[str], *, subgraphs: bool) -> Generator[Chunk, None, None]:
        """Run beside the caller, who reads the log at any pace: chunks that nobody has read wait in Redis."""
        if self.finished:
            self.result = self.run()
            if "values" in modes:
                yield Chunk("", "values", self.shown, ())
            return
        future: Future[Result] | None = None
        try:
            self.open()
            journal = self.journal
            stash = self.log.stash if self.log else None
            chunks = streams.Chunks(journal, modes, subgraphs=subgraphs, ns=self.ns, stash=stash)
            self._steps.tokens |= "messages" in modes
            future = async_bridge.spawn(self.run, "funcgraph-stream")
            future.add_done_callback(lambda _: journal.partition.news.wake(journal.run_id))
            for page in streams.pages(journal, self.events, partial(self._is_over, future), ask_always=True):
                # A task outlives the leg that called it, so a leg's end is not that of a stream nested in the task.
                end = len(page) if self.ns else _index(page, "end")
                question = _index(page, "interrupt")
                yield from self._read(chunks, page[: min(question, end)])
                if question < end:  # The reader may leave and answer at once, so the pause must be recorded first.
                    async_bridge.wait(future)
                    yield from self._read(chunks, page[question:end])
                if end < len(page):
                    break
            async_bridge.wait(future)
        except BaseException as cause:
            if not (future and future.done()):
                self.abandon(cause)
            raise
        self.result = future.result()

    def _read(self, chunks: streams.Chunks, page: list[Event]) -> Iterable[Chunk]:
        return chunks.of(page)

    def _is_over(self, future: Future[Result], seen: int) -> bool:
        if not future.done():
            return False
        run = self.journal.run()
        if run and run.get("events", 0) > seen and not events.read(self.journal, seen):
            raise too_old(self.journal, seen)
        return not run or run.get("events", 0) <= seen


def _index(page: list[Event], kind: str) -> int:
    """Where the first event of this kind is, or else the end of the page."""
    return next((at for at, event in enumerate(page) if event.kind == kind), len(page))


class Coordinated(Invocation):
    """A leg that this process coordinates. Nothing is written until it is opened."""

    _leg: opening.Leg | None = None

    def __init__(
        self,
        graph: Graph,
        thread: Thread | None,
        plan: opening.Plan,
        durability: Durability | None,
        *,
        streaming: bool,
    ) -> None:
        self._graph, self._thread, self._plan = graph, thread, plan
        self._durability, self._streaming = durability, streaming
        self.log = Log(stash=streaming) if thread or streaming else None
        if plan.finished:
            self.finished = True
            self.shown = streaming and unwrap(select(plan.finished.values, graph.stream_channels))

    def invoke(self) -> Result:
        if self.finished:
            return self.run()
        is_open = False
        try:
            self.open()
            is_open = True
            return self.run()
        except BaseException as cause:
            if not (is_open and isinstance(cause, Exception)):  # `run` records its own failures.
                self.abandon(cause)
            raise

    def open(self) -> None:
        graph, thread, given = self._graph, self._thread, self._plan.given
        assert given is not None
        self._leg = leg = opening.Leg(thread, self._plan)
        self.journal = leg.journal
        self._steps = steps = Supersteps.of(graph, leg, given.config, given.context, self.log)
        leg.open(flow=graph.identity, is_async=graph.is_async, logs_events=self.log is not None)
        if thread and self._streaming:
            opening.streamed_legs[thread.key] = leg
        self.events, steps.count, steps.current = leg.events, leg.count, leg.base
        steps.on_exit_only = self._durability == "exit"
        steps.tokens = False

    def run(self) -> Result:
        plan = self._plan
        if plan.finished:
            return Result(unwrap(select(plan.finished.values, self._graph.output_channels)))
        steps = self._steps
        begin = partial(ending.restore, steps) if plan.is_resume else partial(steps.enter, plan.writes, plan.source)
        with contextlib.closing(steps.author):
            return ending.drive(steps, begin, plan.answers, run=plan.source != "update")

    def abandon(self, cause: BaseException) -> None:
        """If the leg never had the thread, or has given it up, its fence makes this change nothing."""
        if self._leg:
            with contextlib.closing(self._leg):
                ending.abandon(self._leg, cause)


def update_state(graph: Graph, thread: Thread, plan: opening.Plan) -> Checkpoint:
    """An update is a run of its own, so it takes the thread as new input would, and executes nothing."""
    invocation = Coordinated(graph, thread, plan, None, streaming=False)
    invocation.invoke()
    return invocation._steps.current
