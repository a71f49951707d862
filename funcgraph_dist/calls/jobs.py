"""The attempts that Redis has granted to this process, and the seats that they hold."""

import asyncio
import contextlib
import functools
import json
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.calls.executors import ASYNC_SLOTS, SYNC_SLOTS, Loop, Threads, run_on
from funcgraph_dist.calls.frame import Frame, Frames
from funcgraph_dist.calls.holder import Holder
from funcgraph_dist.calls.reads import Reads
from funcgraph_dist.calls.registry import Runnable
from funcgraph_dist.calls.vitals import Vitals
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.storage.journal import Journal
from funcgraph_dist.storage.link import Link
from funcgraph_dist.storage.records import Spec

LOCAL_KINDS = {False: "local", True: "local-async"}
# Past this many waiting attempts, a process takes no more of any group that makes up an eighth of them.
_MOST_WAITING = {"sync": 256, "local": 256, "async": 10_000, "local-async": 10_000}
_NO_DEPTH = 10**9
STUCK_LEASES = 0.6  # A worker that has not read or begun a job for this long is given no more.

Group = tuple[int, int, str]  # depth, rank and task


@functools.lru_cache(1024)
def _read_lane(text: bytes) -> dict[str, Any]:
    lane: dict[str, Any] = json.loads(text.lstrip(b"!0123456789"))
    return lane | {"gated": text.startswith(b"!") or "gates" in lane}


class HandedBack(BaseException):
    """Unwinds a started run's body on a worker that is shutting down. Its calls are left running."""


class Job(Holder):
    has_seat = True
    threads: Threads | None = None
    loop: asyncio.AbstractEventLoop | None = None
    begun = finished = False
    verdict = ""  # how it finished
    _frame: Frame | None = None
    _waiters = 0
    _seated: Future[None] | None = None

    def __init__(self, jobs: "Jobs", message: tuple[bytes, ...], worker_id: str) -> None:
        self.message = message
        fence, facts, thread, lane, self._spec = message
        self.fence = fence.decode()
        self.call_id, _, attempt = self.fence.partition("#")
        run_id, _, self.name = self.call_id.partition("-")
        failures, retrying, self.leg, first, grant, watched = facts.decode().split()
        self.attempt, self.failures, self.retrying = int(attempt), int(failures), retrying == "1"
        self.first_time = int(first) / 1000
        self.grant, self.received = int(grant), time.monotonic()
        self.lane = _read_lane(lane)
        self.depth = self.lane["depth"]
        self._jobs = jobs
        self._worker_id = worker_id
        super().__init__(Journal(jobs.link, run_id, thread.decode(), self.fence))
        if watched == "1":
            self.reads = Reads(self.journal)

    def read_spec(self) -> Spec:
        self.spec = Spec.unpack(self._spec)
        return self.spec

    def frame(self) -> Frame:
        if self._frame is None:
            journal = self.journal
            self._frame = journal.link.part(Frames).get(journal.run_id, journal.thread, self.leg, self.spec.frame)
        return self._frame

    def begin(self) -> bool:
        """Whether the attempt may start. It may not if it has been given back while this worker was stuck."""
        jobs = self._jobs
        with jobs.lock:
            self.begun = not self.finished and (jobs.vitals is None or jobs.vitals.begin(self.grant))
        if not self.begun:
            self.finish("returned")
        return self.begun

    def finish(self, how: str, payload: bytes = b"", delay: float = 0) -> None:
        """Report, once. The outbox holds the outcome for as long as Redis is away."""
        with self._jobs.lock:
            if self.finished:
                return
            self.finished, self.verdict = True, how
            if self._waiters:  # a branch is still waiting; its thread's slot is about to be freed
                self._count_waiting(-1, "vacate")
                if self.threads:
                    self.threads.enter(wait=False)
        self.journal.write("finish", self._worker_id, how, payload, round(delay * 1000))
        self._jobs.last_report = self.fence
        self.close()

    def fail(self, error: BaseException) -> None:
        if not self.finished:
            self.finish("failed", self.journal.stow(codec.dumps_error(error)))

    def close(self) -> None:
        super().close()
        self._jobs.live.pop(self.fence, None)  # only after its report is queued; see `Jobs._reconcile`
        self.on_seated()

    def stop(self, error: BaseException, *, withdraw: bool = False) -> None:
        super().stop(error, withdraw=withdraw)
        self.on_seated()

    def would_block_loop(self) -> bool:
        return self.loop is not None and asyncio._get_running_loop() is self.loop

    def vacate(self) -> None:
        with self._jobs.lock:
            self._waiters += 1
            if self._waiters > 1 or self.finished:
                return
            self._count_waiting(1, "vacate")
            if self.threads:
                self.threads.leave()

    def reseat(self) -> Future[None] | None:
        with self._jobs.lock:
            self._waiters -= 1
            if self._waiters or self.finished:
                return None
            seated = self._seated = Future() if self.lane["gated"] and not self.error else None
            self._count_waiting(-1, "reseat")
        if not self.threads:
            return seated
        if seated:  # the permit first: whoever holds it may need the slot to finish
            seated.result()
        self.threads.enter()
        return None

    def restate_seat(self) -> None:
        with self._jobs.lock:
            if self._waiters or (self._seated and not self._seated.done()):
                self.journal.write("vacate" if self._waiters else "reseat", self._jobs.floors())

    def on_seated(self) -> None:
        if self._seated:
            with contextlib.suppress(InvalidStateError):
                self._seated.set_result(None)

    def _count_waiting(self, change: int, verb: str) -> None:
        counts, group = self._jobs.waiting[self.lane["kind"]], (self.depth, self.lane.get("rank", 0), self.lane["task"])
        counts[group] += change
        if not counts[group]:
            del counts[group]
        self.journal.write(verb, self._jobs.floors())


class Jobs:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.lock = threading.RLock()
        self.live: dict[str, Job] = {}
        self.waiting: dict[str, Counter[Group]] = defaultdict(Counter)  # by kind of slot
        self.deliver: Callable[[Job], None] | None = None  # set by a worker
        self.vitals: Vitals | None = None  # likewise, unless it is embedded
        self.draining = False
        self._loop_is_stuck = False
        self.last_report = self._last_written = ""  # fences
        self._local_threads: Threads | None = None
        link.handlers |= {b"job": self._on_job, b"seated": self._on_seated}
        link.on_tick.append(self._reconcile)
        link.on_forgotten.append(self._on_forgotten)

    def floors(self) -> str:
        """What not to take: the groups that are `full`, and for each kind of slot the calls above a depth.

        An attempt waits only for calls that are deeper, or whose run has a higher rank (see `need` in follow.lua).
        So some group is always open to them, and the work goes on, on a bounded number of threads.
        A worker that is shutting down takes nothing but what its waiting attempts may need.
        """
        with self.lock:
            full = {
                f"{depth} {rank} {task}": True
                for kind, counts in self.waiting.items()
                if counts.total() >= _MOST_WAITING[kind]
                for (depth, rank, task), count in counts.items()
                if count >= _MOST_WAITING[kind] // 8
            }
            floors: dict[str, Any] = {"full": full} if full else {}
            if self.draining:
                floors["stopping"] = True
                depths = [depth + 1 for counts in self.waiting.values() for depth, _, _ in counts]
                floors |= dict.fromkeys(("sync", "async"), min(depths, default=_NO_DEPTH))
            if self._loop_is_stuck:
                floors |= {"async": _NO_DEPTH, "stuck": True}
        return json.dumps(floors) if floors else ""

    def send_floors(self) -> None:
        with self.lock:  # or older floors could be sent after newer ones
            self.link.send(("set_floors", self.floors()))

    def flush(self) -> None:
        """Wait until Redis has every outcome, however long it is away. With none to write, do not wait for it."""
        if self.last_report != self._last_written:
            self.link.request()

    def serve_locally(self) -> str:
        """The queue of the calls that run in this process, by object. They are admitted like any others."""
        with self.lock:
            if self._local_threads is None:
                self._local_threads = Threads(SYNC_SLOTS)
                self._offer_local_slots()
        return f"@{self.link.id}"

    def _offer_local_slots(self) -> None:
        slots = {"local": SYNC_SLOTS, "local-async": ASYNC_SLOTS}
        self.link.send(("serve", json.dumps({"name": "local", "slots": slots, "queues": [f"@{self.link.id}"]})))

    def _on_job(self, *message: bytes) -> None:
        if message[0].decode() in self.live:  # Redis lost the first grant
            return
        try:
            job = Job(self, message, self.link.id)
        except (ValueError, LookupError, TypeError):  # unless it fails, its call is granted again and again
            corrupt = SerializationError("A call's job in Redis is corrupt. Run the thread with new input.")
            self.link.send(("finish", message[0], self.link.id, "failed", codec.dumps_error(corrupt), 0))
            raise
        self.live[job.fence] = job
        try:
            job.read_spec()
        except SerializationError as error:
            return job.fail(error)
        if job.lane["kind"] in LOCAL_KINDS.values():
            self._run_locally(job)
        elif self.deliver:
            self.deliver(job)

    def _run_locally(self, job: Job) -> None:
        prefix, _, n = job.call_id.rpartition(".")
        ledger = job.board.ledgers.get(prefix.encode())
        future = ledger.open.get(int(n)) if ledger else None
        if ledger is None or future is None or (task := future.call.task) is None:
            return job.finish("cancelled")  # its caller is gone, and makes the call again if it comes back
        if not job.begin():
            return
        job._frame = ledger.scope.frame
        if task.function.is_async:
            # On the caller's own loop if it has one, since the clients that a closure holds are bound to it.
            job.loop = ledger.scope.loop or self.link.part(Loop).loop
            run_on(job.loop, lambda: _attempt_quietly(task, job))
        else:
            job.threads = self._local_threads
            assert job.threads
            job.threads.submit(lambda: _attempt_quietly(task, job))

    def _on_seated(self, fence: bytes, *_: bytes) -> None:
        if job := self.live.get(fence.decode()):
            job.on_seated()

    def _reconcile(self) -> None:
        # The cursor is read first. A job at or before it is then in `live`, or its report is already in the outbox.
        cursor = self.link.cursor
        for job in list(self.live.values()):
            if job.loop and job.loop.is_closed():
                job.finish("cancelled")
            elif self.vitals and job.loop and not job.begun:
                self._return_if_overdue(job, job.loop)
        report = self.last_report
        written = self.link.outbox.request(("reconcile", cursor, " ".join(list(self.live))))
        written.add_done_callback(lambda _: setattr(self, "_last_written", report))

    def _return_if_overdue(self, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        """An async task that blocks the loop holds up all others, though the worker still reads its jobs."""
        with self.lock:
            if job.begun or time.monotonic() - job.received < STUCK_LEASES * self.link.settings.lease_seconds:
                return
            if not self._loop_is_stuck:
                self._set_loop_stuck(True)
                loop.call_soon_threadsafe(self._set_loop_stuck, False)
            job.finish("returned")

    def _set_loop_stuck(self, is_stuck: bool) -> None:
        self._loop_is_stuck = is_stuck
        self.send_floors()

    def _on_forgotten(self) -> None:
        if self.vitals:
            self.vitals.forget_claims()
        for job in list(self.live.values()):  # `Board` stops those that have been taken back
            job.restate_seat()
        if self._local_threads:
            self._offer_local_slots()


def _attempt_quietly(task: Runnable, job: Job) -> None:
    with contextlib.suppress(BaseException):  # it has been reported to the caller
        task.attempt(job)
