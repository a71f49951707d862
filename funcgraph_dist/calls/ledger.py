"""One caller's calls in flight: sending them off, taking in their outcomes, and settling them when the caller ends."""

import functools
import threading
from typing import TYPE_CHECKING, Any

from funcgraph_dist import async_bridge
from funcgraph_dist.calls import nesting
from funcgraph_dist.calls.path import Path
from funcgraph_dist.calls.policies import FATAL
from funcgraph_dist.errors import FuncgraphError
from funcgraph_dist.futures.future import Call, Queued, Sleep, SyncAsyncFuture
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.storage.blobs.payloads import encode
from funcgraph_dist.storage.journal import records
from funcgraph_dist.storage.journal.records import Kind, Record, Spec
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.commands import Again
from funcgraph_dist.storage.redis.lanes import Lane
from funcgraph_dist.storage.redis.messages import CallSettled

if TYPE_CHECKING:
    from funcgraph_dist.calls.scope import Scope
    from funcgraph_dist.calls.task import Task

# Waking a started run replays it, so a sleep is worth giving up the worker for only if it outlasts that by far.
_LONG_SLEEP, _PER_RECORD = 2.0, 0.001


class Ledger:
    nest = nesting.nest

    def __init__(self, scope: "Scope", past: list[Record], length: int) -> None:
        self.scope = scope
        self.prefix = f"{scope.journal.run_id}-{scope.id}"
        self.path = Path(self, past, length)
        self.questions = self.path.questions
        self.completions = self.path.completions
        self.open: dict[int, SyncAsyncFuture[Any]] = {}  # calls without an outcome yet, sleeps apart
        self.sleeps: dict[int, SyncAsyncFuture[Any]] = {}
        self._journal = scope.journal
        self._dormant: list[Call] = []
        self._lanes: dict[Task[..., Any], Lane] = {}
        self._arriving = threading.Lock()  # the listener must not wait for the main lock, which is held over reads

    def register(self) -> None:
        self.scope.author.router.ledgers[self.prefix] = self

    def call(self, task: "Task[..., Any]", args: tuple[Any, ...], kwargs: dict[str, Any]) -> SyncAsyncFuture[Any]:
        self.scope.check()
        if (lane := self._lanes.get(task)) is None:
            lane = self._lanes[task] = task.prepare(self.scope)
        what = f"an argument of '{task.function.name}'"
        positional = [encode(value, what) for value in args]
        named = {name: encode(value, what) for name, value in kwargs.items()}
        call = Call(task.function.name, Queued(task, lane, task.cache_request(self.scope, args, kwargs)))
        return self._start(call, "call", task.function.identity, positional, named)

    def sleep(self, seconds: float) -> SyncAsyncFuture[None]:
        # Its length is no part of its identity: "until noon" is a different number each time.
        return self._start(Call("sleep", Sleep(round(seconds * 1000))), "sleep", "sleep", [], {})

    def ask(self, value: Any, schema: Any) -> Any:
        if not self.scope.surroundings.checkpointed:
            raise RuntimeError(
                f"interrupt() in '{self.scope.name}' could never be resumed, because the run has no checkpointer. "
                "Give it one with @entrypoint(checkpointer=...), or for a StateGraph with compile(checkpointer=...)."
            )
        name, spec, _ = self.enter("question", "interrupt", encode(value, f"the question of '{self.scope.name}'"))
        try:
            return self.questions.answer(name, spec.args[0], schema)
        except Paused as pause:
            self.pause(pause)
            self.completions.hand_pause()
            raise

    def enter(self, kind: Kind, identity: str, data: bytes) -> tuple[str, Spec, Record | None]:
        """Find or make the record of something that is not queued."""
        with self.completions.lock:
            spec, values, record = self.path.find(kind, identity, [data], {})
            if record:
                return record.name, record.spec, record
            name, packed = self.path.extend(spec, values)
            self._journal.write(commands.append_record(name=name, spec=packed))
            return name, spec, None

    def _start(
        self, call: Call, kind: Kind, identity: str, args: list[bytes], kwargs: dict[str, bytes]
    ) -> SyncAsyncFuture[Any]:
        future: SyncAsyncFuture[Any] = SyncAsyncFuture(self, call)
        with self.completions.lock:
            spec, values, record = self.path.find(kind, identity, args, kwargs)
            if record is None:
                self._submit(future, spec, values)
                return future
            future.bind(record.name, record.spec.branch)
            if record.name in (lent := self.path.replay.lent):
                lent[record.name] = functools.partial(self._take_back, future, spec, values)
            if not self.give_recorded(future, record):
                self._resume(future, record)
        return future

    def _table(self, call: Call) -> dict[int, SyncAsyncFuture[Any]]:
        return self.sleeps if call.is_sleep else self.open

    def _submit(self, future: SyncAsyncFuture[Any], spec: Spec, values: list[bytes]) -> None:
        name, packed = self.path.extend(spec, values)
        future.bind(name, spec.branch)
        call = future.call
        self._table(call)[call.n] = future
        self._send(call, packed)

    def _send(self, call: Call, spec: bytes | Again) -> None:
        self.scope.surroundings.publish(self._journal)
        name, target = f"{self.scope.id}.{call.n}", call.target
        if isinstance(target, Queued):
            watch = self.scope.author.reads is not None
            command = commands.submit_call(
                name=name, spec=spec, lane=target.lane, cache=target.cache, watch_reads=watch
            )
            self._journal.write(command)
        elif isinstance(target, Sleep):
            self._journal.write(commands.submit_sleep(name=name, spec=spec, milliseconds=target.milliseconds))

    def _take_back(self, future: SyncAsyncFuture[Any], spec: Spec, values: list[bytes]) -> bool:
        """The future was lent another branch's record. Make it a new call, unless it has been seen to complete."""
        if future.is_settled():
            return False
        with self._arriving:
            old = future.call
            old.withdrawn = True
            self._table(old).pop(old.n, None)
            future.call, future.payload = Call(old.name, old.target), b""
        self._submit(future, spec, values)
        return True

    def give_recorded(self, future: SyncAsyncFuture[Any], record: Record) -> bool:
        """Give the future its recorded outcome, unless the call has to run or to be waited for."""
        call, status = future.call, record.state.get("status")
        call.order = record.state.get("order", 0)
        if not (
            status == "done"
            or (status == "failed" and call.order in self.path.notes.kept)
            or (status == "paused" and not self.questions.any_answered(record.outcome))
        ):
            return False
        self.scope.author.note_reads(record.state.get("reads", "").split())
        call.status, future.payload = record.state.get("fault", status), record.outcome
        self.completions.add(future)
        self.completions.wake()
        return True

    def _resume(self, future: SyncAsyncFuture[Any], record: Record) -> None:
        call, status = future.call, record.state.get("status")
        self._table(call)[call.n] = future
        if status == "cancelled" and self.completions.barriers:
            self._dormant.append(call)  # the caller may be about to give it up again
        else:
            self._resubmit(call, retrying=self.scope.retrying and status == "failed")

    def _resubmit(self, call: Call, *, retrying: bool = False) -> None:
        self._send(call, Again(call.order, retrying))

    def restart_dormant(self) -> None:
        dormant, self._dormant = self._dormant, []
        for call in dormant:
            if not call.withdrawn and not self.scope.error:
                self._resubmit(call)

    def arrive(self, n: int, settled: CallSettled) -> None:
        """Take in an outcome, on the listener's thread."""
        with self._arriving:
            future = self.open.get(n) or self.sleeps.get(n)
            if future is None or settled.order <= future.call.order:
                return
            call = future.call
            call.order = settled.order
            if (
                settled.status == "cancelled"
            ):  # by an earlier attempt of the caller; after a cancel of the run this is refused
                if not self.scope.error:
                    self._resubmit(call)
                return
            self.scope.author.note_reads(settled.reads)
            call.status, future.payload = settled.status, settled.payload
            self.completions.add(future)
            self._table(call).pop(n, None)  # only now, so that the call is never in neither place
        self.completions.wake()

    def fetch_payload(self, future: SyncAsyncFuture[Any]) -> None:
        call = future.call
        try:
            payload = self._journal.fetch(future.payload)
        except FuncgraphError as error:
            return self.scope.abort(error, withdraw=False, noticed=True)
        if future.call is call:  # its record may have been taken back meanwhile
            future.payload = payload

    def read_outcome(self, future: SyncAsyncFuture[Any]) -> None:
        """Called as the future is released."""
        call = future.call
        self.scope.progress()
        if call.status == "paused":
            future.error = pause = Paused(records.unpack_questions(future.payload))
            self.pause(pause)
        elif call.status != "done":
            if future.error is None:
                future.error = self._read_error(future)
            if isinstance(future.error, FATAL):
                self.scope.abort(future.error, withdraw=False, noticed=True)
            else:
                self.path.notes.add_failure(future.error, call.order)

    def _read_error(self, future: SyncAsyncFuture[Any]) -> BaseException:
        call = future.call
        if call.status != "failed":
            return records.fault_error(
                call.status, call.target.task.function.identity if isinstance(call.target, Queued) else call.name
            )
        try:
            error: BaseException = self._journal.load(future.payload, f"the error of '{call.name}'")
        except FuncgraphError as unreadable:
            return unreadable
        return error

    def pause(self, pause: Paused) -> None:
        self.questions.pending.update((question.id, question) for question in pause.questions)
        self.completions.begin_unwinding()

    def may_be_due_to_pause(self, error: BaseException) -> bool:
        """Code that swallowed a pause went on without its answer, so what it then raised proves nothing."""
        if not self.questions.pending or not self.completions.holds.reached_main():
            return False
        return isinstance(error, Exception) and not self.path.notes.came_from_calls(error)

    def give_up(self, future: SyncAsyncFuture[Any]) -> None:
        """The caller cancelled the future. If it is only unwinding, like a TaskGroup at a pause, the call goes on."""
        if self.scope.error:
            return
        if not self.completions.is_unwinding():
            self._table(future.call).pop(future.call.n, None)
            self._journal.write(commands.withdraw_call(name=f"{self.scope.id}.{future.call.n}", stop_if_running=True))
            future.call.withdrawn = True
        self.completions.miss(future.call.branch)
        self.completions.wake()

    def only_long_sleeps(self) -> bool:
        author = self.scope.author
        if not author.may_sleep or not (self.sleeps or self.open) or not self.completions.is_empty():
            return False
        if not all(f"{self.prefix}.{n}" in author.router.asleep for n in list(self.open)):
            return False
        shortest = 1000 * (_LONG_SLEEP + _PER_RECORD * self.path.length)
        return not self.completions.barriers and all(
            isinstance(each.call.target, Sleep) and each.call.target.milliseconds >= shortest
            for each in list(self.sleeps.values())
        )

    def consider_sleeping(self) -> None:
        """The caller is about to block. If it may leave its worker and has only long sleeps ahead, unwind it."""
        sleeps, calls, scope = list(self.sleeps), list(self.open), self.scope
        if not self.only_long_sleeps() or (self.path.branches.count > 1 and not scope.loop):
            return
        # Unwinding a nested entrypoint unwinds its callers too, which is safe only if each just waits for it.
        outer = [each for each in list(scope.author.scopes) if each is not scope]
        if not any(each.loop or each.ledger.path.branches.count > 1 for each in outer):
            scope.author.sleeps += [f"{scope.id}.{n}" for n in sleeps]
            scope.author.sleeps += [name for n in calls for name in scope.author.router.asleep[f"{self.prefix}.{n}"]]
            scope.abort(Paused(), withdraw=False, noticed=True)

    def finish(self) -> None:
        """The caller returned or is pausing: wait for what it left running, and record its path."""
        completions = self.completions
        if not self.scope.error and (not self._is_idle() or self.questions.pending):
            completions.drain(self._is_idle)
        with completions.lock:
            self.path.end()

    def _is_idle(self) -> bool:
        with self.completions.lock:
            return not self.open and self.completions.is_empty() and not self.completions.in_callbacks

    def fail(self, error: BaseException) -> None:
        with self.completions.lock:
            self.path.end(error)

    def withdraw(self, *, running_too: bool) -> None:
        for n in [*self.open, *self.sleeps] if running_too else list(self.open):
            self._journal.write(commands.withdraw_call(name=f"{self.scope.id}.{n}", stop_if_running=running_too))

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
        ledgers = self.scope.author.router.ledgers
        if ledgers.get(self.prefix) is self:
            del ledgers[self.prefix]
        self.completions.wake()
        if loop := self.completions.loop:
            async_bridge.call_on(loop, lambda: self.fail_unsettled(error))
