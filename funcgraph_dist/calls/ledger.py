"""One caller's calls: making them, matching them with its records, and taking in their outcomes."""

import asyncio
import hashlib
import threading
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

from funcgraph_dist import codec, waiting
from funcgraph_dist.calls import hooks, pausing
from funcgraph_dist.calls.completions import Completions
from funcgraph_dist.calls.futures import SyncAsyncFuture
from funcgraph_dist.calls.pausing import Paused
from funcgraph_dist.calls.policies import FATAL
from funcgraph_dist.calls.questions import Questions
from funcgraph_dist.calls.replay import Branch, Replay
from funcgraph_dist.errors import FuncgraphError, ReplayError, SerializationError
from funcgraph_dist.storage import records
from funcgraph_dist.storage.journal import encode, payload_of
from funcgraph_dist.storage.records import Kind, Record, Spec

if TYPE_CHECKING:
    from funcgraph_dist.calls.scope import Scope
    from funcgraph_dist.calls.task import Task

# Waking a started run replays it, so a sleep is worth giving up the worker for only if it outlasts that by far.
_LONG_SLEEP, _PER_RECORD = 2.0, 0.001


@dataclass(slots=True)
class Call:
    name: str
    task: "Task[..., Any] | None"  # None for a sleep or a nested entrypoint
    lane: str
    detail: str | int  # its cache entry, or the ms to sleep
    n: int = 0
    status: str = ""
    order: int = 0
    withdrawn: bool = False

    @property
    def is_sleep(self) -> bool:
        return isinstance(self.detail, int)


class Ledger:
    def __init__(self, scope: "Scope", past: list[Record], length: int) -> None:
        self.scope = scope
        self.prefix = f"{scope.journal.run_id}-{scope.id}"
        self.replay = Replay(scope, past)
        self.questions = Questions(scope.journal, past)
        self.completions = Completions(self, scope.loop, self.replay.barriers)
        self.open: dict[int, SyncAsyncFuture[Any]] = {}  # calls without an outcome yet, sleeps apart
        self.sleeps: dict[int, SyncAsyncFuture[Any]] = {}
        self._journal = scope.journal
        self._length = length
        self._dormant: list[SyncAsyncFuture[Any]] = []
        self._failures: dict[int, BaseException] = {}  # by order
        self._lanes: dict[Task[..., Any], str] = {}

    def register(self) -> None:
        self.scope.holder.board.ledgers[self.prefix.encode()] = self

    def call(self, task: "Task[..., Any]", args: tuple[Any, ...], kwargs: dict[str, Any]) -> SyncAsyncFuture[Any]:
        self.scope.check()
        if (lane := self._lanes.get(task)) is None:
            lane = self._lanes[task] = task.prepare(self.scope)
        what = f"an argument of '{task.function.name}'"
        positional = [encode(value, what) for value in args]
        named = {name: encode(value, what) for name, value in kwargs.items()}
        call = Call(task.function.name, task, lane, task.cache_entry(self.scope.frame, args, kwargs))
        return self._start(call, "call", task.function.identity, positional, named)

    def sleep(self, seconds: float) -> SyncAsyncFuture[None]:
        # Its length is no part of its identity: "until noon" is a different number each time.
        return self._start(Call("sleep", None, "", round(seconds * 1000)), "sleep", "sleep", [], {})

    def ask(self, value: Any, schema: Any) -> Any:
        if not self.scope.frame.checkpointed:
            raise RuntimeError(
                f"interrupt() in '{self.scope.name}' could never be resumed, because the entrypoint has no "
                "checkpointer. Declare it with @entrypoint(checkpointer=...)."
            )
        name, spec, _ = self._enter("question", "interrupt", encode(value, f"the question of '{self.scope.name}'"))
        try:
            answer, payload = self.questions.answer(name, spec.args[0], schema)
        except Paused as pause:
            self.pause(pause)
            raise
        self.replay.given.append(payload)
        return answer

    def nest(self, identity: str, data: bytes, run: Callable[[str, bool], Any]) -> Any:
        """Run a nested entrypoint in this thread, as a call: `run(its record's name, whether it has run before)`."""
        name, _, record = self._enter("nested", identity, data)
        if (
            self.completions.on_own_loop() and not waiting.on_loop()
        ):  # nothing can be released while the loop is blocked
            return run(name, record is not None)
        call = Call(records.short_name(identity), None, "", "", n=_number(name))
        future: SyncAsyncFuture[Any] = SyncAsyncFuture(self, call)
        if not (record and self._replay(future, record)):
            try:
                future.keep(value := run(name, record is not None), None)
            except asyncio.CancelledError:
                future.cancel()
                raise
            except (Exception, Paused) as error:
                if self.scope.error or (isinstance(error, Paused) and not error.questions):
                    raise
                future.keep(None, error)
                outcome = (
                    ("paused", records.pack(error.questions))
                    if isinstance(error, Paused)
                    else ("failed", self._journal.stow(codec.dumps_error(error)))
                )
            else:
                try:
                    outcome = "done", self._journal.stow(codec.dumps(value))
                except SerializationError:  # allowed without a checkpointer
                    return value
            self.open[call.n] = future
            self._journal.write("conclude", name, *outcome)
        return waiting.await_(future) if waiting.on_loop() else future.result()

    def _enter(self, kind: Kind, identity: str, data: bytes) -> tuple[str, Spec, Record | None]:
        """Find or make the record of something that is not queued."""
        with self.completions.lock:
            name, spec, record = self._place(kind, identity, [data], {})
            if not record:
                self._journal.write("append", name, records.pack(spec))
            return name, spec, record

    def _place(
        self, kind: Kind, identity: str, args: list[bytes], kwargs: dict[str, bytes]
    ) -> tuple[str, Spec, Record | None]:
        scope = self.scope
        scope.check()
        pausing.refuse_while_unwinding()
        scope.progress()
        payloads = [payload_of(data) for data in args]
        named = {name: payload_of(data) for name, data in kwargs.items()}
        digest = hashlib.sha256(records.pack([payloads, sorted(named.items())])).digest()[:16]
        branch = self._branch()
        code = scope.function.code_digest
        spec = Spec(kind, identity, digest, branch.number or 0, branch.position, code, scope.frame.id, payloads, named)
        values = [*args, *(kwargs[name] for name in sorted(kwargs))]
        try:
            record = self.replay.match(spec, values, branch)
        except ReplayError as error:
            scope.abort(error, withdraw=False, noticed=True)
            raise
        branch.position += 1
        if record:
            return record.name, record.spec, record
        self.go_on()
        for payload, data in zip([*payloads, *(named[name] for name in sorted(named))], values, strict=True):
            self._journal.store(payload, data)
        if branch.number != spec.branch:
            spec = spec._replace(branch=branch.number or 0)
        if hooks.describe_call:
            spec = spec._replace(extra=hooks.call_extra())
        return self._next_name(), spec, None

    def _branch(self) -> Branch:
        loop = asyncio._get_running_loop()
        owner = (loop and asyncio.current_task(loop)) or threading.current_thread()
        if (branch := self.replay.branches.get(owner)) is None:
            branch = self.replay.branches[owner] = Branch()
        return branch

    def _next_name(self) -> str:
        self._length += 1
        return f"{self.scope.id}.{self._length - 1}"

    def _start(
        self, call: Call, kind: Kind, identity: str, args: list[bytes], kwargs: dict[str, bytes]
    ) -> SyncAsyncFuture[Any]:
        future: SyncAsyncFuture[Any] = SyncAsyncFuture(self, call)
        with self.completions.lock:
            name, spec, record = self._place(kind, identity, args, kwargs)
            call.n = _number(name)
            if record:
                self._resume(future, record)
            else:
                self._table(call)[call.n] = future
                self.scope.frame.publish(self._journal)
                self._journal.write("submit", name, records.pack(spec), call.lane, call.detail)
        return future

    def _table(self, call: Call) -> dict[int, SyncAsyncFuture[Any]]:
        return self.sleeps if call.is_sleep else self.open

    def _replay(self, future: SyncAsyncFuture[Any], record: Record) -> bool:
        """Give the future its recorded outcome, unless the call has to run or to be waited for."""
        call, status = future.call, record.state.get("status")
        call.order = record.state.get("order", 0)
        if not (
            status == "done"
            or (status == "failed" and call.order in self.replay.kept)
            or (status == "paused" and not self.questions.any_answered(record.outcome))
        ):
            return False
        call.status, future.payload = record.state.get("fault", status), record.outcome
        self.completions.add(call.order, future)
        self.completions.wake()
        return True

    def _resume(self, future: SyncAsyncFuture[Any], record: Record) -> None:
        if self._replay(future, record):
            return
        call, status = future.call, record.state.get("status")
        self._table(call)[call.n] = future
        if status == "cancelled" and self.completions.barriers:
            self._dormant.append(future)  # the caller may be about to give it up again
        else:
            self._resubmit(call, retrying=self.scope.retrying and status == "failed")

    def _resubmit(self, call: Call, *, retrying: bool = False) -> None:
        self.scope.frame.publish(self._journal)
        self._journal.write(
            "submit", f"{self.scope.id}.{call.n}", "", call.lane, call.detail, call.order, int(retrying)
        )

    def restart_dormant(self) -> None:
        while self._dormant:
            if not (future := self._dormant.pop(0)).is_settled() and not self.scope.error:
                self._resubmit(future.call)

    def arrive(self, n: int, status: str, order: int, payload: bytes) -> None:
        """Take in an outcome, on the listener's thread."""
        future = self.open.get(n) or self.sleeps.get(n)
        if future is None or order <= future.call.order:
            return
        call = future.call
        call.order = order
        if (
            status == "cancelled"
        ):  # by an earlier attempt of this caller; if it is by a cancel of the run, this is refused
            if not self.scope.error:
                self._resubmit(call)
            return
        call.status, future.payload = status, payload
        self.completions.add(order, future)
        self._table(call).pop(n, None)  # only now, so that the call is never in neither place
        self.completions.wake()

    def fetch_payload(self, future: SyncAsyncFuture[Any]) -> None:
        try:
            future.payload = self._journal.fetch(future.payload)
        except FuncgraphError as error:
            self.scope.abort(error, withdraw=False, noticed=True)

    def read_outcome(self, future: SyncAsyncFuture[Any]) -> None:
        """Called as the future is released."""
        call = future.call
        self.scope.progress()
        if call.status == "done":
            if self.replay.has_unmatched and not call.is_sleep:
                self.replay.given.append(future.payload)
        elif call.status == "paused":
            future.error = pause = Paused(records.unpack_questions(future.payload))
            self.pause(pause)
        else:
            future.error = error = future.error or self._read_error(future)
            self._failures[call.order] = error
            if isinstance(error, FATAL):
                self.scope.abort(error, withdraw=False, noticed=True)
            elif call.order not in self.replay.kept:
                self.replay.note.setdefault("kept", []).append(call.order)

    def _read_error(self, future: SyncAsyncFuture[Any]) -> BaseException:
        call = future.call
        if call.status != "failed":
            return records.fault_error(call.status, call.task.function.identity if call.task else call.name)
        try:
            error: BaseException = self._journal.load(future.payload, f"the error of '{call.name}'")
        except FuncgraphError as unreadable:
            return unreadable
        return error

    def read_result(self, future: SyncAsyncFuture[Any]) -> Any:
        if future.call.is_sleep:
            return None
        return self._journal.load(future.payload, f"the result of '{future.call.name}'")

    def pause(self, pause: Paused) -> None:
        self.questions.pending.update((question.id, question) for question in pause.questions)
        self.completions.recording = False

    def give_up(self, future: SyncAsyncFuture[Any]) -> None:
        """The caller cancelled the future. If it is only unwinding, like a TaskGroup at a pause, the call goes on."""
        if self.completions.recording and not self.scope.error:
            self._table(future.call).pop(future.call.n, None)
            self._journal.write("withdraw", f"{self.scope.id}.{future.call.n}", 1)
            future.call.withdrawn = True
            self.completions.miss()

    def go_on(self) -> None:
        """The caller is acting on what it has seen, so that becomes part of its path."""
        note, barriers = self.replay.note, self.completions.new_barriers
        if barriers:
            note["barriers"] = [astuple(barrier) for barrier in barriers]
            barriers.clear()
        if note:
            self._journal.write("append", self._next_name(), records.pack(Spec("note", "", extra=note)))
            note.clear()
        self.questions.mark_used()

    def only_long_sleeps(self) -> bool:
        if not self.scope.holder.may_sleep or self.open or not self.sleeps or not self.completions.is_empty():
            return False
        shortest = 1000 * (_LONG_SLEEP + _PER_RECORD * self._length)
        return not self.completions.barriers and all(
            int(each.call.detail) >= shortest for each in list(self.sleeps.values())
        )

    def consider_sleeping(self) -> None:
        """The caller is about to block. If it is a started run with only long sleeps ahead, unwind it instead."""
        if len(self.replay.branches) <= 1 or self.completions.loop:
            count = len(self.sleeps)
            if self.only_long_sleeps():
                self.scope.holder.sleeps += count
                self.scope.abort(Paused(), withdraw=False, noticed=True)

    def finish(self) -> None:
        """The caller returned or is pausing: wait for what it left running, and record its path."""
        completions = self.completions
        completions.stop_recording()
        if not self.scope.error and (self.open or not completions.is_empty() or self.questions.pending):
            completions.drain(lambda: not self.open and completions.is_empty())
        with completions.lock:
            if self.scope.retrying:
                self.replay.retire_unmatched()
            self.go_on()

    def fail(self, error: BaseException) -> None:
        """The caller went down. What brought it down gets another chance when it runs again."""
        causes = list(pausing.chain(error))
        with self.completions.lock:
            note = self.replay.note
            note.pop("kept", None)
            if dropped := [order for order, each in self._failures.items() if any(each is cause for cause in causes)]:
                note["dropped"] = dropped
            elif not self.completions.new_barriers and any(isinstance(each, TimeoutError) for each in causes):
                note["timed_out"] = True
            self.completions.new_barriers.clear()
            self.go_on()

    def withdraw(self, *, running_too: bool) -> None:
        for n in [*self.open, *self.sleeps] if running_too else list(self.open):
            self._journal.write("withdraw", f"{self.scope.id}.{n}", int(running_too))

    def fail_unsettled(self, error: BaseException) -> None:
        """The caller is over. Wake whatever branches of it still wait."""
        for future in [*self.open.values(), *self.sleeps.values(), *self.completions.unreleased()]:
            with self.completions.lock:
                if future.is_settled() or future.cancel():
                    continue
                future.error = error
                future.settle()
            future.run_callbacks()

    def close(self, error: BaseException) -> None:
        ledgers = self.scope.holder.board.ledgers
        if ledgers.get(self.prefix.encode()) is self:
            del ledgers[self.prefix.encode()]
        self.completions.wake()
        if loop := self.completions.loop:
            waiting.call_on(loop, lambda: self.fail_unsettled(error))


def _number(name: str) -> int:
    return int(name.rpartition(".")[2])
