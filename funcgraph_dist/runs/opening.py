"""Opening a leg: taking the thread, and writing what its plan brings, in one batch."""

import secrets
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from funcgraph_dist import async_bridge
from funcgraph_dist.attempts.process import process_in
from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.calls.stopping import stop_error
from funcgraph_dist.errors import ThreadBusyError
from funcgraph_dist.pregel import checkpoint as checkpoints
from funcgraph_dist.pregel.checkpoint import Checkpoint
from funcgraph_dist.runs.config import tenant_of
from funcgraph_dist.runs.given import Given
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.journal import fields, records
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Fenced
from funcgraph_dist.storage.redis.commands import Opened, Repeated, ThreadOptions
from funcgraph_dist.storage.saver import Thread

_TURNS = 100


@dataclass
class Plan:
    """What a leg is to do. `planning.py` makes one from the caller's input."""

    run_id: str = field(default_factory=records.new_run_id)
    source: str = ""  # A new run comes from "input", a "fork" or an "update". With "", the latest run carries on.
    writes: dict[str, Value] | None = None
    answers: dict[str, bytes] = field(default_factory=dict)  # They are encoded, and keyed by their questions' ids.
    unanswered: list[str] = field(default_factory=list)  # These questions stay open.
    base: int | None = None  # The run starts from this checkpoint, if not from the head.
    expected_leg: str | None = None  # The plan was made for the thread as this leg left it.
    finished: Checkpoint | None = None  # If this is set, there is nothing to do but give its result again.
    given: Given | None = None

    @property
    def is_resume(self) -> bool:
        return not self.source


# These are the legs that streams are running in this process, by the key of their thread.
streamed_legs: "weakref.WeakValueDictionary[str, Leg]" = weakref.WeakValueDictionary()


def let_stream_close(thread: Thread) -> None:
    """After `break`, asyncio closes an async generator a few turns later, and each one around it adds a few more."""
    if async_bridge.on_loop() and (leg := streamed_legs.get(thread.key)):
        for _ in range(_TURNS):
            if leg.error or leg.is_closed:
                return
            async_bridge.pause(0)


def busy(thread: Thread) -> ThreadBusyError:
    return ThreadBusyError(
        f"The thread {thread.id!r} is busy with another run. Follow that one with attach(), or cancel it. "
        f"If its process has died, try again in {thread.partition.settings.lease_seconds:g} s."
    )


class Leg(Author):
    """This process as the coordinator of a run."""

    def __init__(self, thread: Thread | None, plan: Plan) -> None:
        partition = thread.partition if thread else namespace.current().partition_of_run(plan.run_id)
        self.id = secrets.token_hex(6)
        self.plan = plan
        self.events = 0  # The run had logged this many events before this leg.
        self.count = 0  # The thread's history has this many checkpoints.
        self.base = Checkpoint()
        self.first: Repeated | None = None  # This is set if an earlier run has used the idempotency key.
        self.is_closed = False
        self._thread = thread
        super().__init__(
            Journal(partition, plan.run_id, thread.key if thread else "", f"{plan.run_id}-#{self.id}"),
            process_in(partition),
        )
        # A task that runs an entrypoint on a thread of its own must still give up its slot while that one waits.
        caller = CURRENT.get()
        self._outer = caller.author if caller else None
        if self._outer:
            self.depth, self.has_slot, self.is_leaf = self._outer.depth, self._outer.has_slot, self._outer.is_leaf
            self._outer.inner.add(self)
            self.error = self._outer.error

    def close(self) -> None:
        super().close()
        self.is_closed = True
        if self._outer:
            self._outer.inner.discard(self)

    def give_up_slot(self) -> None:
        if self._outer:
            self._outer.give_up_slot()

    def take_slot_back(self) -> Future[None] | None:
        return self._outer.take_slot_back() if self._outer else None

    def would_block_loop(self) -> bool:
        return bool(self._outer and self._outer.would_block_loop())

    def open(
        self,
        *,
        flow: str,
        is_async: bool,
        logs_events: bool,
        relays_chunks: bool = False,
        idempotency_key: str | None = None,
        hand_over: Sequence[Fenced[None]] = (),
    ) -> None:
        """Take the thread. The input, the answers and the `hand_over` go in the same batch, or not at all."""
        journal, plan, thread = self.journal, self.plan, self._thread
        opening = commands.open_run(
            run_id=journal.run_id,
            leg=self.id,
            thread=journal.thread,
            thread_options=thread.options if thread else ThreadOptions(),
            flow=flow,
            is_async=is_async,
            logs_events=logs_events,
            relays_chunks=relays_chunks,
            expected_leg=plan.expected_leg,
            base=plan.base,
            unanswered=plan.unanswered,
            idempotency_key=idempotency_key,
            tenant=tenant_of(plan.given.config, journal.cipher) if plan.given else None,
        )
        with journal.gathering() as writes:
            self._write_plan()
            for command in hand_over:
                journal.write(command)
        if self._outer and not hand_over:  # It is invoked, so its caller waits for it.
            writes.append(commands.need_run(run_id=journal.run_id).under(self._outer.journal.fence))
        if thread is None:
            # Nothing can be in the way, and a refusal for lack of memory comes as a message before the first call's.
            journal.partition.ask_later(opening, *writes)
            return
        reply = journal.partition.ask(opening, *writes)
        if isinstance(reply, Repeated):
            self.first = reply
        elif isinstance(reply, Opened):
            self.events, self.count = reply.events, reply.checkpoints
            if reply.base:
                self.base = Checkpoint.unpack(journal, reply.base)
        elif reply == "no_base":
            raise ValueError(f"The thread {thread.id!r} no longer has that checkpoint. See get_state_history().")
        else:
            raise busy(thread) if reply == "busy" else stop_error(reply, journal.run_id)

    def _write_plan(self) -> None:
        journal, plan = self.journal, self.plan
        if self._thread and plan.source:
            writes = None if plan.writes is None else checkpoints.store_all(plan.writes, journal)
            journal.put(fields.PROGRESS, records.pack([plan.source, writes]))
        if self._thread and plan.given:
            plan.given.write(journal, is_new_run=bool(plan.source))
        for id, answer in plan.answers.items():
            journal.put(fields.answer(id), journal.stow(answer))
