"""Deciding what input asks of a thread, and opening the leg that does it. Nothing is written until all is checked."""

import json
import re
import secrets
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from funcgraph_dist import waiting
from funcgraph_dist.calls import policies, registry
from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.calls.holder import Holder, stop_error
from funcgraph_dist.errors import EmptyInputError, ReplayError, ThreadBusyError
from funcgraph_dist.pregel import checkpoint as checkpoints
from funcgraph_dist.pregel.checkpoint import Checkpoint
from funcgraph_dist.pregel.given import Given
from funcgraph_dist.storage import records
from funcgraph_dist.storage.journal import Journal, encode
from funcgraph_dist.storage.link import Link
from funcgraph_dist.storage.saver import Thread
from funcgraph_dist.storage.value import Value
from funcgraph_dist.types import CONF, Command, Config

_TURNS = 100


@dataclass
class Plan:
    run_id: str = field(default_factory=records.new_run_id)
    source: str = ""  # of a new run: "input", "fork" or "update"; "" to carry on the latest
    writes: dict[str, Value] | None = None
    answers: dict[str, bytes] = field(default_factory=dict)  # encoded, by question
    options: dict[str, Any] = field(default_factory=dict)  # for `open_run`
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
            plan.options["base"] = checkpoints.number_of(wanted)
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
    thread.link.request()  # this process may have just closed the run
    run, head = thread.latest_run(), checkpoints.load(thread)
    wanted = config[CONF].get("checkpoint_id")
    start = checkpoints.load(thread, wanted) if wanted else head
    if run is None:
        raise EmptyInputError(f"The thread {thread.id!r} has never run, so there is nothing to resume. Pass input.")
    options: dict[str, Any] = {"expect": run["leg"]}
    # None at an old checkpoint forks it. If that pauses, the same config serves for the answer.
    forked = head.parent if head and command and head.source == "fork" else ""
    is_latest = not wanted or (head and head.run == run["id"] and str(wanted) in (head.id, forked))
    if is_latest and run["status"] != "done":
        _check_flow(thread, run, flow, config)
        pending = run.get("pending", "").split()
        answers = _answers(thread, run, command, pending) if command else {}
        options["pending"] = " ".join(id for id in pending if id not in answers) or None
        given = given.resuming(thread.journal(run["id"]), thread.id)
        return Plan(run["id"], answers=answers, options=options, given=given)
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
    return Plan(source="fork", options=options | {"base": checkpoints.number_of(start.id)}, given=given)


class Streamed:
    """The legs that streams are running in this process, by the key of their thread."""

    def __init__(self, link: Link) -> None:
        self.legs: weakref.WeakValueDictionary[str, Leg] = weakref.WeakValueDictionary()


def _let_stream_close(thread: Thread) -> None:
    """After `break`, asyncio closes an async generator a few turns later, and each one around it adds a few more."""
    if waiting.on_loop() and (leg := thread.link.part(Streamed).legs.get(thread.key)):
        for _ in range(_TURNS):
            if leg.error or leg.is_closed:
                return
            waiting.pause(0)


def _check_flow(thread: Thread, run: dict[str, Any], flow: str, config: Config) -> None:
    old, new = (records.short_name(registry.current_name(each)) for each in (run["flow"], flow))
    if old != new and not config[CONF].get("on_replay_mismatch"):
        raise ReplayError(
            f"The thread {thread.id!r} was run by '{old}', and is being resumed by '{new}'. Nothing was changed. If it "
            f"is the same entrypoint renamed, declare it with aliases=[{run['flow']!r}]."
        )


def _answers(thread: Thread, run: dict[str, Any], command: Command, pending: list[str]) -> dict[str, bytes]:
    given = command.resume
    by_id = isinstance(given, dict) and any(isinstance(key, str) and re.fullmatch("[0-9a-f]{32}", key) for key in given)
    unknown = [key for key in given if key not in pending] if by_id else []
    if (unknown or not pending) and run["status"] in ("running", "sleeping"):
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
        f"If its process has died, try again in {thread.link.settings.lease_seconds:g} s."
    )


class Leg(Holder):
    """This process as the coordinator of a run."""

    def __init__(self, link: Link, thread: Thread | None, plan: Plan) -> None:
        self.id = secrets.token_hex(6)
        self.plan = plan
        self.events = 0  # logged before this leg
        self.count = 0
        self.base = Checkpoint()
        self.first: tuple[str, int] | None = None  # the run, and its events, that used the idempotency key before
        self.is_closed = False
        self._thread = thread
        super().__init__(Journal(link, plan.run_id, thread.key if thread else "", f"{plan.run_id}-#{self.id}"))
        # A task that runs an entrypoint on a thread of its own must still give up its slot while that one waits.
        self._outer = (scope := CURRENT.get()) and scope.holder
        if self._outer:
            self.depth, self.has_seat, self.is_leaf = self._outer.depth, self._outer.has_seat, self._outer.is_leaf
            self._outer.inner.add(self)
            self.error = self._outer.error

    def close(self) -> None:
        super().close()
        self.is_closed = True
        if self._outer:
            self._outer.inner.discard(self)

    def vacate(self) -> None:
        if self._outer:
            self._outer.vacate()

    def reseat(self) -> Future[None] | None:
        return self._outer.reseat() if self._outer else None

    def would_block_loop(self) -> bool:
        return bool(self._outer and self._outer.would_block_loop())

    def open(self, options: dict[str, Any], then: Callable[[], None] | None = None) -> None:
        """Take the thread. The input, the answers and whatever `then` writes go in the same batch, or not at all."""
        journal, plan, thread = self.journal, self.plan, self._thread
        stated = {name: value for name, value in (plan.options | options).items() if value is not None}
        if thread:
            stated |= thread.options
        ops = journal.held_back = [("open_run", journal.run_id, self.id, journal.thread, json.dumps(stated))]
        if thread and plan.source:
            writes = None if plan.writes is None else checkpoints.store_all(plan.writes, journal)
            journal.write("put", "progress", records.pack([plan.source, writes]))
        if thread and plan.given and ((record := plan.given.record()) or not plan.source):
            journal.write("put", "given", record)
        for id, answer in plan.answers.items():
            journal.write("put", f"{id}:answer", journal.stow(answer))
        if self._outer and not then:  # it is invoked, so its caller waits for it
            ops.append(("need", self._outer.journal.fence, journal.run_id))
        if then:
            then()
        journal.held_back = None
        pending = journal.link.outbox.request(*ops)
        if thread is None:  # nothing can be in the way, and a refusal for lack of memory stops the first call
            pending.add_done_callback(self._on_opened)
            return
        word, *facts = waiting.result(pending)
        if word == b"repeated":
            self.first = facts[0].decode(), int(facts[1])
        elif word != b"opened":
            raise busy(thread) if word == b"busy" else stop_error(word.decode(), journal.run_id)
        else:
            self.events, self.count = int(facts[0]), int(facts[1])
            self.base = Checkpoint.unpack(journal, facts[2]) if facts[2] else self.base

    def _on_opened(self, reply: Future[list[bytes]]) -> None:
        if not reply.exception() and reply.result() == [b"full"]:
            self.stop(stop_error("full", self.journal.run_id))
