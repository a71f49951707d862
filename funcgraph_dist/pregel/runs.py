"""Runs that outlive their caller: starting one on a worker, carrying it there, and following it from anywhere."""

import asyncio
import contextlib
import math
import time
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

from funcgraph_dist import waiting
from funcgraph_dist.calls import dispatch, hooks, secrets
from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.calls.holder import Board, stop_error
from funcgraph_dist.calls.jobs import Job
from funcgraph_dist.calls.log import Log
from funcgraph_dist.errors import FuncgraphError
from funcgraph_dist.pregel import closing, streams
from funcgraph_dist.pregel.checkpoint import Checkpoint
from funcgraph_dist.pregel.config import merge
from funcgraph_dist.pregel.opening import Leg, Plan
from funcgraph_dist.settings import DEFAULT_QUEUE
from funcgraph_dist.storage import events, records
from funcgraph_dist.storage.events import News
from funcgraph_dist.storage.records import Outcome, Spec
from funcgraph_dist.storage.saver import Thread
from funcgraph_dist.types import Chunk, RunStatus, Seconds, StreamMode, to_seconds

if TYPE_CHECKING:
    from funcgraph_dist.pregel.graph import Pregel

_BUSY = ("running", "sleeping")
_SECRETS = "start"
_WATCH_SECONDS = 2


def _seat_given_up() -> contextlib.AbstractContextManager[None]:
    """A task or body that waits for another run frees its slot and permits, which that run may need."""
    if (caller := CURRENT.get()) is None:
        return contextlib.nullcontext()
    if caller.holder.would_block_loop() and not waiting.on_loop():
        raise asyncio.InvalidStateError(
            f"'{caller.name}' would block the event loop by waiting for a run. Use aresult() or astream() there."
        )
    return caller.holder.vacated()


class Run:
    """A handle on a run. It holds nothing open, and works from any process."""

    def __init__(self, thread: Thread, id: str, events_before: int = 0) -> None:
        self.id = id
        self.thread_id = thread.id
        self._journal = thread.journal(id)
        self._events_before = events_before
        self._audit_gap = _WATCH_SECONDS
        self._next_audit = time.monotonic() + self._audit_gap

    def __repr__(self) -> str:
        return f"<Run {self.id} on thread {self.thread_id!r}>"

    def _record(self) -> dict[str, Any]:
        if (record := self._journal.run()) is None:
            raise FuncgraphError(f"Run {self.id} is gone: its thread {self.thread_id!r} was deleted, or Redis lost it.")
        return record

    def _status(self) -> RunStatus:
        status: RunStatus = self._record()["status"]
        return status

    status = property(_status)
    astatus = waiting.async_form(_status)

    def _watch(self) -> dict[str, Any]:
        """The record, for someone who is waiting: so also see whether the run's own job is stuck, and say why."""
        if caller := CURRENT.get():
            caller.check()
        record, link = self._record(), self._journal.link
        if caller and record["status"] in _BUSY:
            caller.journal.write("need", self.id)
        if record["status"] == "running" and "carrier" in record and time.monotonic() > self._next_audit:
            self._audit_gap = min(4 * self._audit_gap, 60)  # each audit may warn
            self._next_audit = time.monotonic() + self._audit_gap
            link.part(Board)
            link.send(("audit", f"{self.id}-{record['carrier']}"))
        return record

    def _wait(self, seconds: float = math.inf, event: float = math.inf) -> dict[str, Any]:
        """The record, once the run has ended or paused, or has been resumed since it logged that event."""
        link, deadline = self._journal.link, time.monotonic() + seconds
        while True:
            with link.part(News).expect(self.id) as news:
                if (record := self._watch())["status"] not in _BUSY or record["leg_start"] >= event:
                    return record
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"Run {self.id} is still {record['status']} after {seconds:g} s. It carries on.")
                link.send(("await_end", self.id))
                with _seat_given_up():
                    waiting.wait(news, min(left, _WATCH_SECONDS))

    def _result(self, record: dict[str, Any]) -> Any:
        if record["status"] == "cancelled":
            raise stop_error("cancelled", self.id)
        if record["status"] == "abandoned":
            raise FuncgraphError(
                f"The process that invoked run {self.id} is gone. Carry on with invoke(None) or start(None) on the "
                f"thread {self.thread_id!r}."
            )
        if "fault" in record:
            raise records.fault_error(record["fault"], record["flow"])
        return closing.result_of(self._journal, Outcome.unpack(self._journal.get(["outcome"])[0])).shaped()

    def result(self, timeout: Seconds | None = None) -> Any:
        """Wait until the run ends or pauses, and return or raise what `invoke` would have."""
        seconds = math.inf if timeout is None else to_seconds(timeout, "timeout", zero=True)
        if (caller := CURRENT.get()) and caller.journal.run_id == self.id:
            raise RuntimeError(f"'{caller.name}' would wait for ever for its own run. Attach to another thread_id.")
        return self._result(self._wait(seconds))

    def stream(
        self,
        stream_mode: StreamMode | Sequence[StreamMode] = "updates",
        *,
        after: str | None = None,
        subgraphs: bool = False,
    ) -> Generator[Chunk, None, None]:
        """Chunks since the run was last started or resumed, or since the cursor `after`, until it ends or pauses."""
        journal = self._journal
        chunks = streams.Chunks(journal, streams.modes_of(stream_mode), subgraphs=subgraphs)
        seen = (self._events_before + 1, -1) if after is None else streams.position_of(after, self.id)
        if after is not None and not 0 < seen[0] <= self._record()["events"]:
            raise ValueError(f"{after!r} is not a cursor that run {self.id} has given out. Stream it without after=.")

        def is_over(read: int) -> bool:
            record = self._watch()
            if record["events"] > read and not events.read(journal, read):
                raise events.too_old(journal, read)
            if record["status"] in _BUSY or record["events"] > read:
                return False
            if record["status"] not in ("done", "paused"):
                self._result(record)
            return True

        pages = streams.pages(journal, seen[0] - 1, is_over)
        while True:
            with _seat_given_up():
                if (page := next(pages, None)) is None:
                    return
            questions = {event.number for event in page if event.kind == "interrupt"}
            for chunk in chunks.of(page):
                if (position := streams.position_of(chunk.cursor, self.id)) <= seen:
                    continue
                if position[0] in questions:  # it is logged before the pause, and until then an answer is refused
                    self._wait(event=position[0])
                    if self._came_to_nothing(position[0]):
                        continue
                yield chunk

    def _came_to_nothing(self, question: int) -> bool:
        """Whether the pause that this event announced was never recorded, as when a worker dies and another asks."""
        after = question
        while page := events.read(self._journal, after):
            for event in page:
                if event.kind in ("interrupt", "end"):
                    return (event.kind, event.subject) != ("end", "paused")
            after = page[-1].number
        return False

    def cancel(self) -> None:
        """Stop the run and its calls. It holds even if no worker is up. A run that has ended keeps its outcome."""
        self._journal.link.request(("cancel_run", self.id))

    aresult = waiting.async_form(result)
    astream = waiting.async_iterator_form(stream)
    acancel = waiting.async_form(cancel)


def attach(thread: Thread) -> Run:
    if (record := thread.latest_run()) is None:
        raise LookupError(f"The thread {thread.id!r} has no run to attach to. Check the thread_id, or start one.")
    return Run(thread, record["id"], record["leg_start"])


def started_with(thread: Thread, idempotency_key: str) -> Run | None:
    (first,) = thread.get([f"key:{idempotency_key}"])
    if first is None:
        return None
    run_id, events_before = first.split()
    return Run(thread, run_id.decode(), int(events_before))


def start(thread: Thread, plan: Plan, options: dict[str, Any]) -> Run:
    """Open a leg and hand it to the workers. `options` are those of `open_run`; no user code is needed here."""
    if plan.finished:
        return ("key" in options and started_with(thread, options["key"])) or attach(thread)
    link, flow = thread.link, options["flow"]
    facts = {"answered": list(plan.answers), "is_new": bool(plan.source)}
    spec = Spec("run", flow, extra=facts | (hooks.call_extra() or {}))
    lane = records.lane(kind=options["kind"], queue=DEFAULT_QUEUE, task=flow, depth=0, gates=[])
    assert plan.given is not None
    sealed = secrets.seal(plan.given.config, plan.given.context)
    if link.settings.embedded:
        dispatch.fleet().embed(link, DEFAULT_QUEUE)

    def hand_over() -> None:
        leg.journal.write("put_secret", _SECRETS, sealed)
        leg.journal.write("hand_over", records.pack(spec), lane)

    with contextlib.closing(Leg(link, thread, plan)) as leg:
        leg.open(options, hand_over)
    return Run(thread, *(leg.first or (plan.run_id, leg.events)))


def carry(graph: "Pregel", job: Job) -> Any:
    """Coordinate a started run, as one attempt of its job."""
    journal = job.journal
    job.may_sleep, job.extra = True, job.spec.extra
    try:
        record, (sealed,) = journal.run(), journal.get([_SECRETS], "secrets")
        if record is None or sealed is None:
            raise stop_error("gone", journal.run_id)
        count, base = Thread(journal.link, journal.thread).get(["count", record.get("base", "none")])
        config, context = secrets.unseal(sealed)
        steps = graph.supersteps(job, merge(graph.config, config), context, Log())
        steps.count, steps.current = int(count or 0), Checkpoint.unpack(journal, base) if base else Checkpoint()
    except Exception as error:
        closing.fail(job, error)
        job.finish("failed")
        raise
    facts = job.spec.extra or {}

    def begin() -> None:
        closing.restore(steps)
        steps.replay = job.attempt > 1 or not facts["is_new"]  # else there is nothing to look for in the journal

    try:
        return closing.drive(steps, begin, facts["answered"]).shaped()
    finally:
        # If the leg was closed, that has settled the job, and this only frees its seat.
        job.finish("returned")
