"""Deciding what input asks of a thread, and opening the leg that does it. Nothing is written until all is checked."""

import re
import secrets
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from funcgraph_dist import async_bridge
from funcgraph_dist.attempts.process import process_in
from funcgraph_dist.calls import policies, registry
from funcgraph_dist.calls.author import Author, stop_error
from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.errors import EmptyInputError, ReplayError, ThreadBusyError
from funcgraph_dist.pregel import checkpoint as checkpoints
from funcgraph_dist.pregel.checkpoint import Checkpoint
from funcgraph_dist.runs.given import Given
from funcgraph_dist.storage.blobs.payloads import encode
from funcgraph_dist.storage.journal import fields, records
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import ACTIVE, RunRecord, pending_questions
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Fenced
from funcgraph_dist.storage.redis.commands import Opened, Repeated, ThreadOptions
from funcgraph_dist.storage.redis.partition import Partition
from funcgraph_dist.storage.saver import Thread
from funcgraph_dist.types import CONF, Command, Config

_TURNS = 100


@dataclass
class Plan:
    run_id: str = field(default_factory=records.new_run_id)
    source: str = ""  # of a new run: "input", "fork" or "update"; "" to carry on the latest
    writes: dict[str, Value] | None = None
    answers: dict[str, bytes] = field(default_factory=dict)  # encoded, by question
    unanswered: list[str] = field(default_factory=list)  # These questions stay open.
    base: int | None = None  # The run starts from this checkpoint, if not from the head.
    expected_leg: str | None = None  # The plan was made for the thread as this leg left it.
    finished: Checkpoint | None = None  # set if there is nothing to do but give the result again
    given: Given | None = None


def check_input(input: Any) -> None:
    """LangGraph's `Command` would be taken for plain input, and so replace the run that it was meant to resume."""
    if type(input).__name__ == "Command" and type(input).__module__.startswith("langgraph"):
        policies.expect(input, Command, "The input")


def plan_input(thread: Thread | None, writes: dict[str, Value], given: Given, source: str = "input") -> Plan:
    plan = Plan(source=source, writes=writes, given=given)
    if thread:
        for value in writes.values():
            value.encode()
        _let_stream_close(thread)
        wanted = given.config[CONF].get("checkpoint_id") or None
        base = checkpoints.load(thread, wanted) if wanted or source == "update" else None
        if base and wanted:
            plan.base = checkpoints.number_of(wanted)
        if base and source == "update":
            plan.given = given.updating(thread.journal(base.run))
    return plan


def plan_resume(thread: Thread | None, flow: str, command: Command | None, given: Given) -> Plan:
    config = given.config
    if thread is None and command:
        raise RuntimeError("Command(resume=...) needs a checkpointer. Declare it with @entrypoint(checkpointer=...).")
    if thread is None or (command and command.resume is None):
        raise EmptyInputError(
            "There is no input and no answer. Pass input, or Command(resume=answer); to answer None, pass "
            "Command(resume={interrupt.id: None})."
        )
    _let_stream_close(thread)
    thread.partition.flush()  # this process may have just closed the run
    run, head = thread.latest_run(), checkpoints.load(thread)
    wanted = config[CONF].get("checkpoint_id")
    start = checkpoints.load(thread, wanted) if wanted else head
    if run is None:
        raise EmptyInputError(f"The thread {thread.id!r} has never run, so there is nothing to resume. Pass input.")
    # None at an old checkpoint forks it. If that pauses, the same config serves for the answer.
    forked = head.parent if head and command and head.source == "fork" else ""
    is_latest = not wanted or (head and head.run == run["id"] and str(wanted) in (head.id, forked))
    if is_latest and run["status"] != "done":
        _check_flow(thread, run, flow, config)
        pending = pending_questions(run)
        answers = _answers(thread, run, command, pending) if command else {}
        unanswered = [id for id in pending if id not in answers]
        given = given.resuming(thread.journal(run["id"]), thread.id)
        return Plan(run["id"], answers=answers, unanswered=unanswered, expected_leg=run["leg"], given=given)
    if command and run.get("pending"):
        raise ValueError(
            f"The thread {thread.id!r} is not waiting for an answer at the checkpoint {wanted}, but at a later one. "
            "Nothing was changed. To answer that question, leave checkpoint_id out of the config."
        )
    if command:
        _answers(thread, run, command, [])
    assert start is not None
    if not start.next:
        return Plan(run["id"], finished=start)
    given = given.resuming(thread.journal(start.run), thread.id)
    return Plan(source="fork", expected_leg=run["leg"], base=checkpoints.number_of(start.id), given=given)


# These are the legs that streams are running in this process, by the key of their thread.
streamed_legs: "weakref.WeakValueDictionary[str, Leg]" = weakref.WeakValueDictionary()


def _let_stream_close(thread: Thread) -> None:
    """After `break`, asyncio closes an async generator a few turns later, and each one around it adds a few more."""
    if async_bridge.on_loop() and (leg := streamed_legs.get(thread.key)):
        for _ in range(_TURNS):
            if leg.error or leg.is_closed:
                return
            async_bridge.pause(0)


def _check_flow(thread: Thread, run: RunRecord, flow: str, config: Config) -> None:
    old, new = (records.short_name(registry.current_name(each)) for each in (run["flow"], flow))
    if old != new and not config[CONF].get("on_replay_mismatch"):
        raise ReplayError(
            f"The thread {thread.id!r} was run by '{old}', and is being resumed by '{new}'. Nothing was changed. If it "
            f"is the same entrypoint renamed, declare it with aliases=[{run['flow']!r}]."
        )


def _answers(thread: Thread, run: RunRecord, command: Command, pending: list[str]) -> dict[str, bytes]:
    given = command.resume
    by_id = isinstance(given, dict) and any(isinstance(key, str) and re.fullmatch("[0-9a-f]{32}", key) for key in given)
    unknown = [key for key in given if key not in pending] if by_id else []
    if (unknown or not pending) and run["status"] in ACTIVE:
        raise busy(thread)
    if unknown:
        raise ValueError(
            f"The thread {thread.id!r} is not waiting for an answer to {unknown[0]!r}: that id is unknown or already "
            "answered. Nothing was changed. get_state(config).interrupts lists its questions."
        )
    if not pending:
        raise ValueError(
            f"The thread {thread.id!r} is not waiting for an answer: its run is {run['status']}. "
            "Nothing was changed. Invoke it with None to carry on, or with new input."
        )
    if not by_id and len(pending) > 1:
        raise RuntimeError(
            f"The thread {thread.id!r} is waiting for {len(pending)} answers, so this one is ambiguous. "
            "Pass Command(resume={interrupt.id: answer, ...})."
        )
    answers = given if by_id else {pending[0]: given}
    return {id: encode(answer, "the answer to an interrupt") for id, answer in answers.items()}


def busy(thread: Thread) -> ThreadBusyError:
    return ThreadBusyError(
        f"The thread {thread.id!r} is busy with another run. Follow that one with attach(), or cancel it. "
        f"If its process has died, try again in {thread.partition.settings.lease_seconds:g} s."
    )


class Leg(Author):
    """This process as the coordinator of a run."""

    def __init__(self, partition: Partition, thread: Thread | None, plan: Plan) -> None:
        self.id = secrets.token_hex(6)
        self.plan = plan
        self.events = 0  # logged before this leg
        self.count = 0
        self.base = Checkpoint()
        self.first: Repeated | None = None  # the run, and its events, that used the idempotency key before
        self.is_closed = False
        self._thread = thread
        super().__init__(
            Journal(partition, plan.run_id, thread.key if thread else "", f"{plan.run_id}-#{self.id}"),
            process_in(partition),
        )
        # A task that runs an entrypoint on a thread of its own must still give up its slot while that one waits.
        self._outer = (scope := CURRENT.get()) and scope.author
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
            self.base = Checkpoint.unpack(journal, reply.base) if reply.base else self.base
        else:
            raise busy(thread) if reply == "busy" else stop_error(reply, journal.run_id)

    def _write_plan(self) -> None:
        journal, plan = self.journal, self.plan
        if self._thread and plan.source:
            writes = None if plan.writes is None else checkpoints.store_all(plan.writes, journal)
            journal.put(fields.PROGRESS, records.pack([plan.source, writes]))
        if self._thread and plan.given and (record := plan.given.record()):
            journal.put(fields.GIVEN, record)
        elif plan.given and not plan.source:
            journal.delete(fields.GIVEN)
        for id, answer in plan.answers.items():
            journal.put(fields.answer(id), journal.stow(answer))
