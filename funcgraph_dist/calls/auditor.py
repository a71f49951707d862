"""Redis can lose a message or a write, so a process asks it about the calls that have been waiting for a while."""

import logging
import random
import time
from collections.abc import Mapping
from concurrent.futures import Future

from funcgraph_dist import codec
from funcgraph_dist.calls.recipients import OpenCalls, Writer
from funcgraph_dist.calls.stopping import fail_leg, stop_error
from funcgraph_dist.errors import StorageError
from funcgraph_dist.settings import DEFAULT_QUEUE
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.messages import Audited
from funcgraph_dist.storage.redis.partition import Partition

logger = logging.getLogger("funcgraph_dist")

_AUDIT_SECONDS = 2.0
# A process asks about this many calls at a time, however many it waits for. If one was lost, it asks about them all.
_SAMPLE_SIZE = 12


class Auditor:
    def __init__(self, partition: Partition, authors: Mapping[str, Writer], callers: Mapping[str, OpenCalls]) -> None:
        self._partition = partition
        self._authors = authors
        self._callers = callers
        self._next_audit = 0.0
        # These calls were open at the last audit, and are asked about if they still are at the next.
        self._suspects: dict[OpenCalls, list[int]] = {}
        self._warned: set[tuple[str, str]] = set()  # Each is a run, and the queue or worker that it is waiting on.
        self._missing_once: set[str] = set()
        self._has_found_loss = False
        self._sample = random.Random().sample
        partition.subscribe(Audited, self._on_audited)
        partition.on_tick.append(self._audit)
        partition.on_forgotten.append(self._audit_everything)

    def _audit(self) -> None:
        if time.monotonic() < self._next_audit:
            return
        self._next_audit = time.monotonic() + min(_AUDIT_SECONDS, self._partition.settings.lease_seconds)
        for caller, numbers in list(self._suspects.items()):
            self._audit_calls(caller, numbers)
        self._has_found_loss = False
        self._forget_ended()
        self._suspects = self._choose_suspects()

    def _choose_suspects(self) -> dict[OpenCalls, list[int]]:
        callers = list(self._callers.values())
        chosen = self._sample(callers, min(len(callers), _SAMPLE_SIZE))
        waiting = {caller: numbers for caller in chosen if (numbers := caller.numbers())}
        return {
            caller: self._sample(numbers, min(len(numbers), _SAMPLE_SIZE // len(waiting)))
            for caller, numbers in waiting.items()
        }

    def _forget_ended(self) -> None:
        self._missing_once = {each for each in list(self._missing_once) if each.rpartition(".")[0] in self._callers}
        runs = {prefix.partition("-")[0] for prefix in list(self._callers)}
        self._warned = {(run_id, name) for run_id, name in list(self._warned) if run_id in runs}

    def _audit_calls(self, caller: OpenCalls, numbers: list[int]) -> None:
        if caller.author.journal.held_back():  # Its calls may not have been sent yet.
            return
        still_open = {n: order for n in numbers if (order := caller.seen_order(n)) is not None}
        if still_open:
            caller.author.journal.write(commands.check_fence())
        for n, order in still_open.items():
            self._partition.send(commands.audit_call(call_id=f"{caller.prefix}.{n}", seen_order=order))

    def _audit_everything(self) -> None:
        """Redis no longer knows this process, so it may have lost anything."""
        for author in list(self._authors.values()):
            author.journal.write(commands.check_fence())
            author.restore_secrets()
        self._audit_all_calls()
        self._list_own_legs(0)

    def _audit_all_calls(self) -> None:
        for caller in list(self._callers.values()):
            self._audit_calls(caller, caller.numbers())

    def _list_own_legs(self, page: int) -> None:
        self._partition.ask_later(commands.list_own_legs(page=page)).add_done_callback(self._close_ended_legs)

    def _close_ended_legs(self, listed: Future[commands.Legs]) -> None:
        """If Redis has lost the end of a leg, its thread would stay busy for as long as this process lives."""
        if listed.exception():
            return
        if (legs := listed.result()).next_page:
            self._list_own_legs(legs.next_page)
        for fence in legs.fences:
            if fence not in self._authors:  # If the leg has only just ended, its own close is ahead of this one.
                error = StorageError("Redis lost the end of this run in a crash or a failover. Resume it with None.")
                self._partition.send(fail_leg(codec.dumps_error(error)).under(fence))

    def _on_audited(self, audited: Audited) -> None:
        call_id = audited.call_id
        run_id = call_id.partition("-")[0]
        caller = self._callers.get(call_id.rpartition(".")[0])
        if warn := _WARNINGS.get(audited.finding):
            # There is one warning for each queue or worker, for as long as any run here is waiting on it.
            if all(audited.name != warned for _, warned in list(self._warned)):
                warn(audited.name)
            self._warned.add((run_id, audited.name))
        elif caller is None:
            return
        elif audited.finding == "missing":
            # The audit may have overtaken the call, so it is believed only the second time.
            if call_id in self._missing_once:
                caller.author.stop(stop_error("gone", run_id))
            self._missing_once.add(call_id)
            self._suspects[caller] = [int(call_id.rpartition(".")[2])]
        else:
            if not self._has_found_loss:
                logger.warning("Queued calls of run %s had gone from Redis. Sending them again.", run_id)
            self._on_loss()

    def _on_loss(self) -> None:
        if not self._has_found_loss:
            self._has_found_loss = True
            self._audit_all_calls()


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
