"""Who may write to a run from this process, and the routing of Redis's messages to them."""

import contextlib
import logging
import random
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from funcgraph_dist import codec, waiting
from funcgraph_dist.calls.reads import Reads
from funcgraph_dist.errors import FuncgraphError, RunCancelledError, StorageError, ThreadBusyError
from funcgraph_dist.settings import DEFAULT_QUEUE
from funcgraph_dist.storage.journal import Journal
from funcgraph_dist.storage.link import Link
from funcgraph_dist.storage.outbox import Op
from funcgraph_dist.storage.records import Outcome, pack

if TYPE_CHECKING:
    from funcgraph_dist.calls.ledger import Ledger
    from funcgraph_dist.calls.scope import Scope

logger = logging.getLogger("funcgraph_dist")

_AUDIT_SECONDS, _AUDIT_SAMPLE = 2.0, 16


def stop_error(reason: str, run_id: str) -> FuncgraphError:
    """The error for a word by which the scripts refuse a writer."""
    if reason == "full":
        return StorageError(
            "Redis is out of memory (maxmemory), so it took no new work. Nothing that finished is lost. "
            "Raise the limit or delete threads, then invoke the thread again: with None, if its run had begun."
        )
    if reason == "gone":
        return StorageError(
            f"Redis has lost run {run_id}, or part of it: it came back empty or behind, or keys were deleted. "
            "Turn on appendonly so that a restart keeps the data, and run the thread again."
        )
    if reason == "superseded":
        return ThreadBusyError(
            f"Another process took over run {run_id} while this one's lease had lapsed. Use attach() to follow it."
        )
    return RunCancelledError(f"Run {run_id}, or this call of it, was cancelled, replaced by new input, or deleted.")


def close_as_failed(fence: str, error: bytes) -> Op:
    """The write that ends a leg with this error payload, and frees its thread."""
    return "close_run", fence, "failed", pack(Outcome(error=error)), "", ""


class Holder:
    """The holder of a fence: a coordinator, or one attempt of a call. Its scopes stop when it is stopped."""

    name = ""  # of the call that it is an attempt of
    depth = 0
    has_seat = False
    is_leaf = False  # whether its pool cannot give up a slot, so that it may not have children
    may_sleep = False
    reads: Reads | None = None  # set if a result that is to be cached depends on what it reads
    sleeps = ""  # the names of those that it is unwinding for, joined by spaces
    extra: dict[str, Any] | None = None  # recorded with a started run; see hooks.describe_call

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.board = journal.link.part(Board)
        self.scopes: set[Scope] = set()
        self.inner: set[Holder] = set()  # of the runs that it has invoked on threads of their own
        self.error: BaseException | None = None
        self.board.holders[journal.fence] = self

    def note_reads(self, names: list[str]) -> None:
        if names and self.reads:
            self.reads.add(names)

    def stop(self, error: BaseException, *, withdraw: bool = False) -> None:
        self.error = self.error or error
        for scope in list(self.scopes):
            scope.abort(error, withdraw=withdraw)
        for holder in list(self.inner):
            holder.stop(error, withdraw=True)

    def close(self) -> None:
        self.board.holders.pop(self.journal.fence, None)

    def would_block_loop(self) -> bool:
        return False

    def vacate(self) -> None:
        """Give up the slot and the permits, to wait for a child."""

    def reseat(self) -> Future[None] | None:
        """Take them back. If that has to wait, the future says when it is done."""
        return None

    @contextlib.contextmanager
    def vacated(self) -> Iterator[None]:
        self.vacate()
        try:
            yield
        finally:
            if seated := self.reseat():
                waiting.wait(seated)


class Board:
    """Routes messages. Since Redis can lose any of them, it also audits whatever has been waiting for a while."""

    def __init__(self, link: Link) -> None:
        self.holders: dict[str, Holder] = {}
        self.asleep: dict[str, str] = {}  # calls that this worker handed back as it stopped, to their sleeps
        self.ledgers: dict[bytes, Ledger] = {}
        self._link = link
        self._next_audit = 0.0
        self._suspects: dict[Ledger, list[int]] = {}
        self._warned: set[tuple[bytes, bytes]] = set()
        self._missed: set[bytes] = set()  # calls that Redis has once said it does not have
        self._sample = random.Random().sample
        link.handlers |= {b"outcome": self._on_outcome, b"stop": self._on_stop, b"audited": self._on_audited}
        link.on_tick.append(self._audit)
        link.on_forgotten.append(self._audit_everything)
        link.on_refused.append(self._on_refused)
        link.on_close.append(self._on_close)

    def _on_outcome(self, call_id: bytes, facts: bytes, payload: bytes) -> None:
        prefix, _, n = call_id.rpartition(b".")
        if ledger := self.ledgers.get(prefix):
            status, order, *reads = facts.decode().split()
            ledger.arrive(int(n), status, int(order), payload, reads)

    def _on_stop(self, fence: bytes, reason: bytes, _: bytes) -> None:
        if holder := self.holders.get(fence.decode()):
            holder.stop(stop_error(reason.decode(), holder.journal.run_id), withdraw=reason == b"withdrawn")

    def _on_close(self) -> None:
        for holder in list(self.holders.values()):
            holder.stop(StorageError(self._link.outbox.why_closed))

    def _on_refused(self, fence: str, error: Exception) -> None:
        if holder := self.holders.get(fence):
            holder.stop(error)

    def _audit(self) -> None:
        if time.monotonic() < self._next_audit:
            return
        self._next_audit = time.monotonic() + min(_AUDIT_SECONDS, self._link.settings.lease_seconds)
        earlier, self._suspects = self._suspects, {}
        for ledger in list(self.ledgers.values()):
            self._audit_calls(ledger, [n for n in earlier.get(ledger, ()) if n in ledger.open or n in ledger.sleeps])
            calls = [*ledger.open, *ledger.sleeps]
            self._suspects[ledger] = (
                calls if len(calls) <= _AUDIT_SAMPLE else [calls[0], *self._sample(calls, _AUDIT_SAMPLE)]
            )
        self._missed = {call_id for call_id in list(self._missed) if call_id.rpartition(b".")[0] in self.ledgers}
        runs = {prefix.partition(b"-")[0] for prefix in list(self.ledgers)}
        self._warned = {pair for pair in list(self._warned) if pair[0] in runs}

    def _audit_calls(self, ledger: "Ledger", calls: list[int]) -> None:
        if calls:
            ledger.scope.journal.write("check")
        for n in calls:
            if future := ledger.open.get(n) or ledger.sleeps.get(n):
                self._link.send(("audit", f"{ledger.prefix}.{n}", future.call.order))

    def _audit_everything(self) -> None:
        for holder in list(self.holders.values()):
            holder.journal.write("check")
            for scope in list(holder.scopes):
                if not scope.is_task:  # Redis deletes the context of a run that it takes for abandoned.
                    scope.frame.put_secrets(holder.journal)
        for ledger in list(self.ledgers.values()):
            self._audit_calls(ledger, [*ledger.open, *ledger.sleeps])
        self._link.outbox.request(("owned",)).add_done_callback(self._close_unheld)

    def _close_unheld(self, owned: Future[list[bytes]]) -> None:
        """If Redis has lost the end of a leg, its thread would stay busy for as long as this process lives."""
        for fence in () if owned.exception() else owned.result()[0].decode().split():
            if fence not in self.holders:  # if the leg has only just ended, its own close is ahead of this one
                error = StorageError("Redis lost the end of this run in a crash or a failover. Resume it with None.")
                self._link.send(close_as_failed(fence, codec.dumps_error(error)))

    def _on_audited(self, call_id: bytes, finding: bytes, name: bytes) -> None:
        run_id = call_id.partition(b"-")[0]
        ledger = self.ledgers.get(call_id.rpartition(b".")[0])
        if warn := _WARNINGS.get(finding):
            # One warning for each queue or worker, for as long as any run here is waiting on it.
            if all(name != warned for _, warned in list(self._warned)):
                warn(name.decode())
            self._warned.add((run_id, name))
        elif ledger and finding == b"missing" and call_id not in self._missed:
            self._missed.add(call_id)  # the audit may have overtaken the call; a later one will tell
        elif ledger and finding == b"missing":
            ledger.scope.holder.stop(stop_error("gone", run_id.decode()))
        elif ledger and self._suspects.pop(ledger, None):
            logger.warning("Queued calls of run %s had gone from Redis. Sending them again.", run_id.decode())
            self._audit_calls(ledger, list(ledger.open))


def warn_unserved(queue: str) -> None:
    logger.warning(
        "No worker serves the queue %r, so calls are waiting. "
        "Start one with: celery -A workers worker%s --include MODULE",
        queue,
        "" if queue == DEFAULT_QUEUE else f" -Q {queue}",
    )


def warn_stuck(worker: str) -> None:
    logger.warning(
        "The worker %r is stuck, so calls are waiting: a task holds the GIL or blocks the event loop. "
        "If it does not recover, restart it; `py-spy dump` shows which task it is.",
        worker,
    )


_WARNINGS = {b"unserved": warn_unserved, b"stuck": warn_stuck}
