"""All the jobs of this process: taking them in, running the local ones, and keeping Redis's account of them right."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.attempts.attempt import run_attempt
from funcgraph_dist.attempts.executors import ASYNC_SLOTS, SYNC_SLOTS, Threads, run_on, start_loop
from funcgraph_dist.attempts.job import Job
from funcgraph_dist.attempts.slots import Slots
from funcgraph_dist.attempts.time_limits import Watch
from funcgraph_dist.attempts.vitals import STUCK_LEASES, Vitals
from funcgraph_dist.calls.author import Host
from funcgraph_dist.calls.surroundings import SurroundingsCache
from funcgraph_dist.calls.task import Task
from funcgraph_dist.errors import RunCancelledError, SerializationError
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.messages import JobCorrupt, JobGranted, SlotBack
from funcgraph_dist.storage.redis.partition import Partition


class Jobs:
    def __init__(self, partition: Partition, host: Host) -> None:
        self.partition = partition
        self.host = host
        self.slots = Slots(partition)
        self.surroundings = SurroundingsCache(partition, host.consulting)
        self.live: dict[str, Job] = {}
        # A worker sets these two, though an embedded one has no vitals.
        self.deliver: Callable[[Job], None] | None = None
        self.vitals: Vitals | None = None
        self.watch = Watch(lambda: self.vitals)
        self._last_reported = self._last_written = ""  # These are fences.
        self._local_threads: Threads | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._gathering_loop: asyncio.AbstractEventLoop | None = None
        partition.subscribe(JobGranted, self._on_job)
        partition.subscribe(JobCorrupt, lambda corrupt: self._fail_corrupt(corrupt.fence))
        partition.subscribe(SlotBack, self._on_slot_back)
        partition.on_tick.append(self._reconcile)
        partition.on_forgotten.append(self._on_forgotten)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The one loop that this process's async attempts share."""
        with self.slots.lock:
            self._loop = self._loop or start_loop("funcgraph-loop")
            return self._loop

    def start(self, job: Job, task: object, attempt: Callable[[], object]) -> None:
        """Run the attempt on the job's loop or threads. Those of a batched task leave these to their batch."""
        if isinstance(task, Task) and task.batch:
            with self.slots.lock:
                self._gathering_loop = self._gathering_loop or start_loop("funcgraph-batches")
            run_on(self._gathering_loop, attempt)
        elif job.loop:
            run_on(job.loop, attempt)
        else:
            assert job.threads
            job.threads.submit(attempt)

    def forget(self, fence: str) -> None:
        self._last_reported = fence
        self.live.pop(fence, None)

    def flush(self) -> None:
        """Wait until Redis has every outcome, however long it is away. With none to write, do not wait for it."""
        for job in list(self.live.values()):
            if job.verdict and job.journal.held_back():
                job.journal.flush()
        if self._last_reported != self._last_written:
            self.partition.flush()

    def local_queue(self) -> str:
        """The queue of the calls that run in this process, by object. They are admitted like any others."""
        with self.slots.lock:
            if self._local_threads is None:
                self._local_threads = Threads(SYNC_SLOTS)
                self._offer_local_slots()
        return f"@{self.partition.process_id}"

    def _offer_local_slots(self) -> None:
        self.partition.send(commands.offer_local_slots(sync_slots=SYNC_SLOTS, async_slots=ASYNC_SLOTS))

    def _on_job(self, granted: JobGranted) -> None:
        if granted.fence in self.live:  # Redis lost the first grant, and has made it again.
            return
        try:
            job = Job(self, granted, self.partition.process_id)
        except (SerializationError, ValueError):
            return self._fail_corrupt(granted.fence)
        self.live[job.fence] = job
        if job.lane.is_local:
            self._run_locally(job)
        elif self.deliver:
            self.deliver(job)

    def _fail_corrupt(self, fence: str) -> None:
        error = SerializationError("A call's job in Redis is corrupt. Run the thread with new input.")
        worker_id, payload = self.partition.process_id, codec.dumps_error(error)
        self.partition.send(
            commands.finish_attempt(worker_id=worker_id, verdict="failed", payload=payload).under(fence)
        )

    def _run_locally(self, job: Job) -> None:
        call = self.host.router.local_call(job.call_id)
        if call is None or not isinstance(task := call.task, Task):
            return job.finish("cancelled")  # Its caller is gone, and makes the call again if it comes back.
        if not job.begin():
            return
        job.local_surroundings, job.time_limit = call.surroundings, task.time_limit
        if task.function.is_async:
            # It runs on its caller's own loop if there is one, since the clients that a closure holds are bound to it.
            job.loop = call.loop or self.loop
        else:
            job.threads = self._local_threads
        self.start(job, task, functools.partial(_attempt_quietly, task, job))

    def _on_slot_back(self, back: SlotBack) -> None:
        if job := self.live.get(back.fence):
            job.on_slot_back()

    def _reconcile(self) -> None:
        if not (self.deliver or self._local_threads):
            return
        for job in list(self.live.values()):
            if job.loop and job.loop.is_closed():
                job.finish("cancelled")
                job.stop(RunCancelledError("The loop of its caller has closed."))  # It may be waiting in a batch.
            elif self.vitals and job.loop and not job.has_begun:
                self._return_if_overdue(job, job.loop)
            elif job.loop and job.granted.has_lost_workers:
                job.loop.call_soon_threadsafe(job.restate_slot)
        reported = self._last_reported
        self.partition.ask_later(commands.count_jobs()).add_done_callback(functools.partial(self._compare, reported))

    def _compare(self, reported: str, count: Future[int]) -> None:
        """A worker may have thousands of waiting jobs, so it lists them only if Redis has counted differently."""
        self._last_written = reported
        # The cursor is read first. A job at or before it is then in `live`, or its report is already in the outbox.
        cursor = self.partition.cursor
        if not count.exception() and count.result() != len(self.live):
            self.partition.send(commands.reconcile_jobs(cursor=cursor, fences=list(self.live)))

    def _return_if_overdue(self, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        """An async task that blocks the loop holds up all others, though the worker still reads its jobs."""
        with self.slots.lock:
            if job.has_begun or time.monotonic() - job.received < STUCK_LEASES * self.partition.settings.lease_seconds:
                return
            if not self.slots.loop_is_stuck:
                self.slots.set_loop_stuck(True)
                loop.call_soon_threadsafe(self.slots.set_loop_stuck, False)
            job.finish("returned")

    def _on_forgotten(self) -> None:
        # The router stops those that Redis has taken back.
        for job in list(self.live.values()):
            job.restate_slot()
        if self._local_threads:
            self._offer_local_slots()


def _attempt_quietly(task: Task[..., Any], job: Job) -> None:
    with contextlib.suppress(BaseException):  # It has been reported to the caller.
        run_attempt(task, job)
