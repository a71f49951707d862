"""Takes Redis's messages to the authors and callers that they are for."""

import logging
import random
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from funcgraph_dist import codec
from funcgraph_dist.calls.author import Author, fail_leg, stop_error
from funcgraph_dist.errors import SerializationError, StorageError
from funcgraph_dist.settings import DEFAULT_QUEUE
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Command
from funcgraph_dist.storage.redis.messages import Audited, CallSettled, ChunkRelayed, Stop
from funcgraph_dist.storage.redis.partition import Partition

if TYPE_CHECKING:
    from funcgraph_dist.calls.ledger import Ledger

logger = logging.getLogger("funcgraph_dist")

_AUDIT_SECONDS, _AUDIT_SAMPLE = 2.0, 16


class Router:
    """Routes messages. Since Redis can lose any of them, it also audits whatever has been waiting for a while."""

    def __init__(self, partition: Partition) -> None:
        self.authors: dict[str, Author] = {}
        self.asleep: dict[str, list[str]] = {}  # calls that this worker handed back as it stopped, to their sleeps
        self.ledgers: dict[str, Ledger] = {}
        self.relays: dict[str, Callable[[ChunkRelayed], None]] = {}  # by the run of each LangGraph node
        self._partition = partition
        self._next_audit = 0.0
        self._suspects: dict[Ledger, list[int]] = {}
        self._warned: set[tuple[str, str]] = set()
        self._missed: set[str] = set()  # calls that Redis has once said it does not have
        self._sample = random.Random().sample
        partition.subscribe(CallSettled, self._on_outcome)
        partition.subscribe(Stop, self._on_stop)
        partition.subscribe(Audited, self._on_audited)
        partition.subscribe(ChunkRelayed, self._on_chunk)
        partition.on_tick.append(self._audit)
        partition.on_forgotten.append(self._audit_everything)
        partition.on_refused.append(self._on_refused)
        partition.on_close.append(self._on_close)

    def _on_outcome(self, settled: CallSettled) -> None:
        prefix, _, n = settled.call_id.rpartition(".")
        if ledger := self.ledgers.get(prefix):
            ledger.arrive(int(n), settled)

    def _on_stop(self, stop: Stop) -> None:
        if author := self.authors.get(stop.fence):
            author.stop(stop_error(stop.reason, author.journal.run_id), withdraw=stop.reason == "withdrawn")

    def _on_chunk(self, chunk: ChunkRelayed) -> None:
        if relay := self.relays.get(chunk.run_id):
            relay(chunk)

    def _on_close(self) -> None:
        for author in list(self.authors.values()):
            author.stop(StorageError(self._partition.outbox.why_closed))

    def _on_refused(self, fence: str, error: SerializationError) -> Command[object]:
        """Fail the leg or the call. Redis then refuses its later writes, which may name the value that was lost."""
        if author := self.authors.get(fence):
            author.stop(error)
        payload = codec.dumps_error(error)
        if "-#" in fence:
            return fail_leg(payload).under(fence)
        worker_id = self._partition.process_id
        return commands.finish_attempt(worker_id=worker_id, verdict="failed", payload=payload).under(fence)

    def _audit(self) -> None:
        if time.monotonic() < self._next_audit:
            return
        self._next_audit = time.monotonic() + min(_AUDIT_SECONDS, self._partition.settings.lease_seconds)
        earlier, self._suspects = self._suspects, {}
        for ledger in list(self.ledgers.values()):
            self._audit_calls(ledger, [n for n in earlier.get(ledger, ()) if n in ledger.open or n in ledger.sleeps])
            calls = [*ledger.open, *ledger.sleeps]
            self._suspects[ledger] = (
                calls if len(calls) <= _AUDIT_SAMPLE else [calls[0], *self._sample(calls, _AUDIT_SAMPLE)]
            )
        self._missed = {call_id for call_id in list(self._missed) if call_id.rpartition(".")[0] in self.ledgers}
        runs = {prefix.partition("-")[0] for prefix in list(self.ledgers)}
        self._warned = {pair for pair in list(self._warned) if pair[0] in runs}

    def _audit_calls(self, ledger: "Ledger", calls: list[int]) -> None:
        if calls:
            ledger.scope.journal.write(commands.check_fence())
        for n in calls:
            if future := ledger.open.get(n) or ledger.sleeps.get(n):
                self._partition.send(commands.audit_call(call_id=f"{ledger.prefix}.{n}", seen_order=future.call.order))

    def _audit_everything(self) -> None:
        for author in list(self.authors.values()):
            author.journal.write(commands.check_fence())
            for scope in list(author.scopes):
                if not scope.is_task:  # Redis deletes the context of a run that it takes for abandoned.
                    scope.surroundings.put_secrets(author.journal)
        for ledger in list(self.ledgers.values()):
            self._audit_calls(ledger, [*ledger.open, *ledger.sleeps])
        self._partition.ask_later(commands.list_own_legs()).add_done_callback(self._close_unheld)

    def _close_unheld(self, legs: Future[list[str]]) -> None:
        """If Redis has lost the end of a leg, its thread would stay busy for as long as this process lives."""
        for fence in () if legs.exception() else legs.result():
            if fence not in self.authors:  # if the leg has only just ended, its own close is ahead of this one
                error = StorageError("Redis lost the end of this run in a crash or a failover. Resume it with None.")
                self._partition.send(fail_leg(codec.dumps_error(error)).under(fence))

    def _on_audited(self, audited: Audited) -> None:
        call_id, finding = audited.call_id, audited.finding
        run_id = call_id.partition("-")[0]
        ledger = self.ledgers.get(call_id.rpartition(".")[0])
        if warn := _WARNINGS.get(finding):
            # One warning for each queue or worker, for as long as any run here is waiting on it.
            if all(audited.name != warned for _, warned in list(self._warned)):
                warn(audited.name)
            self._warned.add((run_id, audited.name))
        elif ledger and finding == "missing" and call_id not in self._missed:
            self._missed.add(call_id)  # the audit may have overtaken the call; a later one will tell
        elif ledger and finding == "missing":
            ledger.scope.author.stop(stop_error("gone", run_id))
        elif ledger and self._suspects.pop(ledger, None):
            logger.warning("Queued calls of run %s had gone from Redis. Sending them again.", run_id)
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


def warn_isolating(worker: str) -> None:
    logger.warning(
        "The worker %r is running a call with few others beside it, to learn whether that call kills workers. "
        "Other calls are waiting meanwhile. Start another worker to run them now.",
        worker,
    )


_WARNINGS = {"unserved": warn_unserved, "stuck": warn_stuck, "isolating": warn_isolating}
