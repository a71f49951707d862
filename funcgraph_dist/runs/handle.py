"""`Run`: following, awaiting and cancelling a run from any process."""

import asyncio
import contextlib
import math
import time
from collections.abc import Generator, Sequence
from typing import Any

from funcgraph_dist import async_bridge
from funcgraph_dist.attempts.process import process_in
from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.calls.stopping import stop_error
from funcgraph_dist.errors import FuncgraphError
from funcgraph_dist.runs import ending, streams
from funcgraph_dist.storage.journal import events, fields, records
from funcgraph_dist.storage.journal.records import Outcome, RunRecord
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.statuses import ACTIVE
from funcgraph_dist.storage.saver import Thread
from funcgraph_dist.types import Chunk, RunStatus, Seconds, StreamMode, to_seconds

_WATCH_SECONDS = 2


def _slot_given_up() -> contextlib.AbstractContextManager[None]:
    """A task or body that waits for another run frees its slot and permits, which that run may need."""
    if (caller := CURRENT.get()) is None:
        return contextlib.nullcontext()
    if caller.author.would_block_loop() and not async_bridge.on_loop():
        raise asyncio.InvalidStateError(
            f"'{caller.name}' would block the event loop by waiting for a run. Use aresult() or astream() there."
        )
    return caller.author.slot_given_up()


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

    def _record(self) -> RunRecord:
        if (record := self._journal.run()) is None:
            raise FuncgraphError(f"Run {self.id} is gone: its thread {self.thread_id!r} was deleted, or Redis lost it.")
        return record

    def _status(self) -> RunStatus:
        return self._record()["status"]

    status = property(_status)
    astatus = async_bridge.async_form(_status)

    def _watch(self) -> RunRecord:
        """The record, for someone who is waiting: so also see whether the run's own job is stuck, and say why."""
        if caller := CURRENT.get():
            caller.check()
        record, partition = self._record(), self._journal.partition
        if caller and record["status"] in ACTIVE:
            caller.journal.write(commands.need_run(run_id=self.id))
        if record["status"] == "running" and "carrier" in record and time.monotonic() > self._next_audit:
            self._audit_gap = min(4 * self._audit_gap, 60)  # Each audit may warn, so they grow rarer.
            self._next_audit = time.monotonic() + self._audit_gap
            process_in(partition)  # Its router hears what the audit finds.
            partition.send(commands.audit_call(call_id=f"{self.id}-{record['carrier']}"))
        return record

    def _wait(self, seconds: float = math.inf, event: float = math.inf) -> RunRecord:
        """The record, once the run has ended or paused, or has been resumed since it logged that event."""
        partition, deadline = self._journal.partition, time.monotonic() + seconds
        while True:
            with partition.news.expect(self.id) as news:
                record = self._watch()
                if record["status"] not in ACTIVE or record["leg_start"] >= event:
                    return record
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"Run {self.id} is still {record['status']} after {seconds:g} s. It carries on.")
                partition.send(commands.await_end(run_id=self.id))
                # A caller inside a run also has to notice that it was stopped, and to pass on a rise in its rank.
                patience = _WATCH_SECONDS if CURRENT.get() else partition.news.patience(_WATCH_SECONDS)
                with _slot_given_up():
                    async_bridge.wait(news, min(left, patience))

    def _result(self, record: RunRecord) -> Any:
        if record["status"] == "cancelled":
            raise stop_error("cancelled", self.id)
        if record["status"] == "abandoned":
            raise FuncgraphError(
                f"The process that invoked run {self.id} is gone. Carry on with invoke(None) or start(None) on the "
                f"thread {self.thread_id!r}."
            )
        if "fault" in record:
            raise records.fault_error(record["fault"], record["flow"])
        (outcome,) = self._journal.get([fields.OUTCOME])
        return ending.result_of(self._journal, Outcome.unpack(outcome)).shaped()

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
            if record["status"] in ACTIVE or record["events"] > read:
                return False
            if record["status"] not in ("done", "paused"):
                self._result(record)
            return True

        pages = streams.pages(journal, seen[0] - 1, is_over)
        while True:
            with _slot_given_up():
                if (page := next(pages, None)) is None:
                    return
            questions = {event.number for event in page if event.kind == "interrupt"}
            for chunk in chunks.of(page):
                if (position := streams.position_of(chunk.cursor, self.id)) <= seen:
                    continue
                # A question is logged before the pause is recorded, and until then an answer is refused.
                if position[0] in questions:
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
        self._journal.partition.ask(commands.cancel_run(run_id=self.id))

    aresult = async_bridge.async_form(result)
    astream = async_bridge.async_iterator_form(stream)
    acancel = async_bridge.async_form(cancel)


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
