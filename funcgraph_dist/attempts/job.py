"""A job: one attempt of a call that Redis has granted to this process, from its grant to its report."""

import asyncio
import contextlib
import time
from concurrent.futures import Future, InvalidStateError
from typing import Protocol

from funcgraph_dist import codec, cpython
from funcgraph_dist.attempts.executors import Threads
from funcgraph_dist.attempts.slots import Slots
from funcgraph_dist.attempts.time_limits import Clock, Watch
from funcgraph_dist.attempts.vitals import Vitals
from funcgraph_dist.calls.author import Author, Host
from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.calls.reads import Reads
from funcgraph_dist.calls.surroundings import Surroundings, SurroundingsCache
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import Spec
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.commands import Verdict
from funcgraph_dist.storage.redis.messages import JobGranted
from funcgraph_dist.storage.redis.partition import Partition


class HandedBack(BaseException):
    """Unwinds a started run's body on a worker that is shutting down. Its calls are left running."""


class JobTable(Protocol):
    """What a job needs from `Jobs`."""

    partition: Partition
    host: Host
    slots: Slots
    surroundings: SurroundingsCache
    vitals: Vitals | None
    watch: Watch

    def forget(self, fence: str) -> None:
        """The job's report has been queued."""


class Job(Author):
    has_slot = True
    threads: Threads | None = None  # A sync attempt runs on one of these, and an async one on the loop.
    loop: asyncio.AbstractEventLoop | None = None
    has_begun = False
    time_limit: float | None = None
    soft_time_limit: float | None = None
    clock: Clock | None = None  # Only an attempt with a time limit has one.
    is_abandoned = False  # It has passed its time limit, so nothing waits for its function to end.
    verdict: Verdict | None = None
    local_surroundings: Surroundings | None = None  # A local call shares its caller's very objects.
    _surroundings: Surroundings | None = None
    _waiting_branches = 0
    _slot_back: Future[None] | None = None

    def __init__(self, table: JobTable, granted: JobGranted, worker_id: str) -> None:
        """`worker_id` is the process that was granted the job, which is not this one in a prefork pool's child."""
        self.granted = granted
        self.fence, self.lane, self.depth = granted.fence, granted.lane, granted.lane.depth
        self.call_id, _, attempt = self.fence.partition("#")
        run_id, _, self.name = self.call_id.partition("-")
        self.attempt = int(attempt)
        self.spec = Spec.unpack(granted.spec)
        self.watch = table.watch
        self.received = time.monotonic()
        self._table, self._slots, self._worker_id = table, table.slots, worker_id
        super().__init__(Journal(table.partition, run_id, granted.thread, self.fence), table.host)
        if granted.watch_reads:
            self.reads = Reads(self.journal)

    def surroundings(self) -> Surroundings:
        if self._surroundings is None:
            journal = self.journal
            self._surroundings = self.local_surroundings or self._table.surroundings.get(
                journal.run_id, journal.thread, self.granted.leg, self.spec.surroundings
            )
        return self._surroundings

    def begin(self) -> bool:
        """Whether the attempt may start. It may not if it has been given back while this worker was stuck."""
        vitals = self._table.vitals
        with self._slots.lock:
            self.has_begun = not self.verdict and (vitals is None or vitals.begin(self.granted.grant_number))
        if not self.has_begun:
            self.finish("returned")
        return self.has_begun

    def finish(self, verdict: Verdict, payload: bytes = b"", delay: float = 0, hold: float = 0) -> None:
        """Report, once. The outbox holds the outcome for as long as Redis is away.

        The next attempt waits for `delay` seconds, and every call under the same rate limits for `hold` seconds.
        """
        with self._slots.lock:
            if self.verdict:
                return
            self.verdict = verdict
            if self._waiting_branches:
                # A branch is still waiting, but the attempt's thread is about to free a slot, so it must have one.
                self._slots.count_waiting(self.lane, -1)
                self._slots.send_refusals()
                if self.threads:
                    self.threads.enter(wait=False)
        delay_ms, hold_ms = round(delay * 1000), round(hold * 1000)
        self.journal.write(
            commands.finish_attempt(
                worker_id=self._worker_id, verdict=verdict, payload=payload, delay_ms=delay_ms, hold_ms=hold_ms
            )
        )
        self.close()
        self.journal.once_queued(lambda: self._table.forget(self.fence))
        self.on_slot_back()

    def fail(self, error: BaseException, hold: float = 0) -> None:
        if not self.verdict:
            self.finish("failed", self.journal.stow(codec.dumps_error(error)), hold=hold)

    def stop(self, error: BaseException, *, withdraw: bool = False) -> None:
        super().stop(error, withdraw=withdraw)
        self.on_slot_back()

    def is_draining(self) -> bool:
        return self._slots.is_draining

    def would_block_loop(self) -> bool:
        return cpython.is_running_here(self.loop)

    def give_up_slot(self) -> None:
        if self.clock:
            self.clock.pause()
        with self._slots.lock:
            self._waiting_branches += 1
            if self._waiting_branches > 1 or self.verdict:
                return
            self._slots.count_waiting(self.lane, 1)
            self._state_slot()
            if self.threads:
                self.threads.leave()

    def take_slot_back(self) -> Future[None] | None:
        slot_back = self._ask_for_slot()
        if (clock := self.clock) and slot_back:
            slot_back.add_done_callback(lambda _: clock.resume())
        elif clock:
            clock.resume()
        return slot_back

    def _ask_for_slot(self) -> Future[None] | None:
        with self._slots.lock:
            self._waiting_branches -= 1
            if self._waiting_branches or self.verdict:
                return None
            must_wait = (self.lane.limits or self.lane.crowd) and not self.error
            slot_back = self._slot_back = Future() if must_wait else None
            self._slots.count_waiting(self.lane, -1)
            self._state_slot()
        if not self.threads:
            return slot_back
        # The permit comes first, since whoever holds it may need this worker's thread to finish.
        if slot_back:
            slot_back.result()
        self.threads.enter()
        return None

    def restate_slot(self) -> None:
        """Say again that this attempt is waiting, or that it wants its slot back."""
        with self._slots.lock:
            if self._waiting_branches or (self._slot_back and not self._slot_back.done()):
                self._state_slot()

    def on_slot_back(self) -> None:
        if self._slot_back:
            with contextlib.suppress(InvalidStateError):
                self._slot_back.set_result(None)

    def _state_slot(self) -> None:
        is_waiting = self._waiting_branches and not self._must_count_as_running()
        command = commands.give_up_slot if is_waiting else commands.take_slot_back
        # The refusals are the whole process's, and would be stale after waiting behind this journal's upload.
        self.journal.partition.send(command(refusals=self._slots.refusals()).under(self.fence))

    def _must_count_as_running(self) -> bool:
        """One branch of an async task may kill its worker while another waits, and a waiting task is never blamed.

        To look for such a branch is slow, so only a call whose workers have died twice under it is looked at. One
        that holds permits always gives them up, since its children may need them.
        """
        if not (self.granted.has_lost_workers and self.loop) or self.lane.limits:
            return False
        return any(
            type(cpython.awaited_by(task)) in (asyncio.Future, type(None))
            for task in asyncio.all_tasks(self.loop)
            if (context := cpython.context_of(task)) and context.get(CURRENT) in self.scopes
        )
