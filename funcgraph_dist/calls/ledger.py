"""Everything that one caller asks for: calls, sleeps, questions and nested entrypoints.

Each is looked up in the caller's `Path`. One with a recorded outcome gets that, and any other is put `InFlight`.
Either way its future completes through `Completions`.
"""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from funcgraph_dist import async_bridge
from funcgraph_dist.calls import dispatch, nesting, queueing, registry
from funcgraph_dist.calls.branches import Branches
from funcgraph_dist.calls.caller import Caller
from funcgraph_dist.calls.in_flight import InFlight
from funcgraph_dist.calls.path import Path
from funcgraph_dist.calls.policies import FATAL
from funcgraph_dist.calls.questions import Questions
from funcgraph_dist.calls.queueing import TaskOptions
from funcgraph_dist.errors import FuncgraphError
from funcgraph_dist.futures.call import Call, Nested, Queued, Sleep
from funcgraph_dist.futures.completions import Completions
from funcgraph_dist.futures.future import SyncAsyncFuture
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.futures.roles import Pending
from funcgraph_dist.replay.history import History
from funcgraph_dist.replay.matcher import Matcher
from funcgraph_dist.replay.mismatches import Choice
from funcgraph_dist.replay.missed_waits import MissedWaits
from funcgraph_dist.storage.blobs.payloads import Encoder, encode
from funcgraph_dist.storage.journal import fields, records
from funcgraph_dist.storage.journal.records import Kind, Question, Record, Spec
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.lanes import Lane
from funcgraph_dist.types import CONF

# Waking a caller replays it, so a sleep is worth giving up the worker for only if it outlasts that by far.
LONG_SLEEP_MS = 2000
_REPLAY_MS_PER_RECORD = 1


class Ledger:
    def __init__(self, caller: Caller, past: list[Record], length: int) -> None:
        """`past` is the caller's records, and `length` the number that its next one takes."""
        self._caller = caller
        self._author = author = caller.author
        self._journal = journal = author.journal
        self._history = History(past)
        self._missed_waits = MissedWaits(self._history.missed_waits)
        self._questions = Questions(journal, past)
        self._branches = Branches()
        self._matcher = Matcher(
            past,
            self._history,
            caller=caller.name,
            is_async=caller.loop is not None,
            is_retry=caller.retrying,
            names=registry,
            load=journal.fetch,
            cipher=journal.cipher,
            on_mismatch=self._choice_on_mismatch,
            message_ids=lambda: caller.message_ids,
            answer_to=self._questions.given_to,
            has_made_calls=self._has_made_calls,
        )
        self._completions = Completions(caller, author, self, self._missed_waits)
        self._path = Path(
            caller,
            journal,
            length,
            history=self._history,
            matcher=self._matcher,
            missed_waits=self._missed_waits,
            questions=self._questions,
            branches=self._branches,
            completions=self._completions,
        )
        self._in_flight = InFlight(caller, self._completions)
        self._lock = self._completions.lock
        self._encoder = Encoder()
        self._lanes: dict[tuple[TaskOptions, str], Lane] = {}

    def listen(self) -> None:
        """Have the outcomes of the caller's calls brought here."""
        self._in_flight.listen()

    def _choice_on_mismatch(self) -> Choice | None:
        choice: Choice | None = self._caller.surroundings.config[CONF].get("on_replay_mismatch")
        return choice if choice in ("reuse", "rerun") else None

    def _has_made_calls(self, name: str) -> bool:
        (length,) = self._journal.get([fields.length(records.scope_of(name))])
        return bool(length)

    # What the caller asks for

    def call(self, task: TaskOptions, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SyncAsyncFuture[Any]:
        caller, function = self._caller, task.function
        caller.check()
        queue = queueing.queue_of(task, args, kwargs)
        if (lane := self._lanes.get((task, queue))) is None:
            lane = self._lanes[task, queue] = queueing.prepare_lane(task, queue, caller)
        what = f"an argument of '{function.name}'"
        positional = [self._encoder.encode(value, what) for value in args]
        named = {name: self._encoder.encode(value, what) for name, value in kwargs.items()}
        target = Queued(task, function.identity, lane, queueing.cache_request(task, caller, args, kwargs))
        if task.limits:
            target.lane, target.costs = queueing.apply_limits(task, lane, args, kwargs, self._journal.cipher)
        if task.overrides and not lane.is_local:
            target.overrides = task.overrides.encode(caller.author)
        if dispatch.is_publishing_heard() and not lane.is_local:
            target.arguments = args, kwargs
        return self._start(Call(function.name, target), "call", function.identity, positional, named)

    def sleep(self, seconds: float) -> SyncAsyncFuture[None]:
        # Its length is no part of its identity: "until noon" is a different number each time.
        return self._start(Call("sleep", Sleep(round(seconds * 1000))), "sleep", "sleep", [], {})

    def ask(self, value: object, schema: object) -> Any:
        """The answer to a question. Raises `Paused` if it has none yet."""
        caller = self._caller
        if not caller.surroundings.checkpointed:
            raise RuntimeError(
                f"interrupt() in '{caller.name}' could never be resumed, because the run has no checkpointer. "
                "Give it one with @entrypoint(checkpointer=...), or for a StateGraph with compile(checkpointer=...)."
            )
        try:
            return self._answer(encode(value, f"the question of '{caller.name}'"), schema)
        except Paused as pause:
            raise caller.adapt_pause(pause) from None

    def _answer(self, question: bytes, schema: object) -> Any:
        name, spec, _ = self.enter("question", "interrupt", question)
        try:
            return self._questions.answer(name, spec.args[0], schema)
        except Paused as pause:
            self.pause(pause)
            self.hand_pause()
            raise

    def nest(self, identity: str, data: bytes, run: Callable[[str, bool], Any]) -> Any:
        """Run an entrypoint here, as a call. `run` is given the name of its record, and whether it has run before."""
        completions = self._completions
        nesting.refuse_to_block(self._caller)
        name, spec, record = self.enter("nested", identity, data)
        future: SyncAsyncFuture[Any] = SyncAsyncFuture(self, completions, Call(records.short_name(identity), Nested()))
        future.bind(name, spec.branch)
        if not (record and self._give_recorded(future, record)):
            with completions.helping():
                try:
                    value = run(name, record is not None)
                except asyncio.CancelledError:
                    future.cancel()
                    raise
                except (Exception, Paused) as error:
                    is_for_sleep = isinstance(error, Paused) and error.is_for_sleep
                    if self._caller.error or is_for_sleep:
                        raise
                    future.keep(None, error)
                    settle = nesting.settle_with_error(self._journal, name, error)
                else:
                    future.keep(value, None)
                    if (with_value := nesting.settle_with_value(self._journal, name, value)) is None:
                        return value
                    settle = with_value
                self._in_flight.expect(future)
                self._journal.write(settle)
        if async_bridge.on_loop():
            return async_bridge.await_(future)
        if completions.loop:
            completions.release_out_of_turn(future)
        return future.result()

    def enter(self, kind: Kind, identity: str, data: bytes) -> tuple[str, Spec, Record | None]:
        """Find or make the record of something that is not queued. The last item is None if it was made."""
        with self._lock:
            spec, values, record = self._path.find(kind, identity, [data], {})
            if record:
                return record.name, record.spec, record
            name, packed = self._path.extend(spec, values)
            self._journal.write(commands.append_record(name=name, spec=packed))
            return name, spec, None

    def _start(
        self, call: Call, kind: Kind, identity: str, args: list[bytes], kwargs: dict[str, bytes]
    ) -> SyncAsyncFuture[Any]:
        future: SyncAsyncFuture[Any] = SyncAsyncFuture(self, self._completions, call)
        with self._lock:
            spec, values, record = self._path.find(kind, identity, args, kwargs)
            if record is None:
                self._submit(future, spec, values)
                return future
            future.bind(record.name, record.spec.branch)
            if record.name in self._matcher.lent:
                self._matcher.lent[record.name] = functools.partial(self._take_back, future, spec, values)
            if not self._give_recorded(future, record):
                self._resume(future, record)
        return future

    def _submit(self, future: SyncAsyncFuture[Any], spec: Spec, values: list[bytes]) -> None:
        name, packed = self._path.extend(spec, values)
        future.bind(name, spec.branch)
        self._in_flight.expect(future)
        target = future.call.target
        if isinstance(target, Queued) and target.arguments:
            call_id = f"{self._journal.run_id}-{name}"
            with dispatch.fleet().publishing(self._journal, call_id, target, packed) as with_headers:
                self._in_flight.send(future.call, with_headers)
            target.arguments = None
        else:
            self._in_flight.send(future.call, packed)

    def _take_back(self, future: SyncAsyncFuture[Any], spec: Spec, values: list[bytes]) -> bool:
        """The future was lent another branch's record. Make it a new call, unless it has been seen to complete."""
        if future.is_settled():
            return False
        self._in_flight.detach(future)
        self._submit(future, spec, values)
        return True

    def _give_recorded(self, future: Pending, record: Record) -> bool:
        """Give the future its recorded outcome, unless the call has to run or to be waited for."""
        call, state = future.call, record.state
        status = state.get("status", "")
        call.order = state.get("order", 0)
        if not (
            status == "done"
            or (status == "failed" and not self._history.gets_another_chance(record))
            or (status == "paused" and not self._questions.any_answered(record.outcome))
        ):
            return False
        self._author.note_reads(state.get("reads", "").split())
        call.status = state.get("fault", status)
        future.payload = record.outcome
        self._completions.add(future)
        self._completions.wake()
        return True

    def _resume(self, future: Pending, record: Record) -> None:
        status = record.state.get("status")
        self._in_flight.expect(future)
        if status == "cancelled" and self._missed_waits.ahead:
            self._in_flight.keep_dormant(future.call)  # The caller may be about to give it up again.
        else:
            self._in_flight.send_again(future.call, retrying=self._caller.retrying and status == "failed")

    # Replay and branches

    def has_unmatched_records(self) -> bool:
        return bool(self._matcher.unmatched)

    def is_replaying(self) -> bool:
        """Whether the caller has records, and has made no new call yet."""
        return self._matcher.replaying

    def had_one_branch(self) -> bool:
        return self._matcher.had_one_branch

    def has_branches(self) -> bool:
        return self._branches.count > 1

    def gets_another_chance(self, record: Record) -> bool:
        """Whether this call of the caller's failed, and is to run again."""
        return self._history.gets_another_chance(record)

    def may_leave_past(self) -> None:
        """From here on the caller may differ from its records, and is not to be refused for that."""
        with self._lock:
            self._path.may_leave_past()

    def begin_batch(self) -> None:
        """The branch that is running here is about to start threads, each of which calls `begin_batch_item`."""
        self._branches.begin_batch()

    def begin_batch_item(self, index: int) -> None:
        self._branches.begin_item(index)

    def begin_callback(self, call: Call) -> None:
        """This context is for a callback on the call."""
        self._branches.begin_callback(call.n)

    # Outcomes

    def is_open(self, call: Call) -> bool:
        return call.n in self._in_flight.calls

    def open_calls(self) -> list[str]:
        """The names of the calls that have no outcome yet, sleeps apart."""
        return [self._in_flight.name_of(n) for n in self._in_flight.numbers(sleeps_too=False)]

    def async_result(self, call: Call) -> Any:
        return dispatch.fleet().async_result(f"{self._in_flight.prefix}.{call.n}")

    def restart_dormant(self) -> None:
        """The caller has repeated its missed waits, so the cancelled calls that it has not given up are wanted."""
        self._in_flight.restart_dormant()

    def fetch_payload(self, future: Pending) -> None:
        """Read a large outcome ahead of its release, so that `result()` does not block the caller's loop."""
        call = future.call
        try:
            call.fetched = self._journal.fetch(future.payload)
        except FuncgraphError as error:
            self._caller.halt(error)

    def _load(self, future: Pending, what: str) -> Any:
        call = future.call
        data, call.fetched = call.fetched, b""
        return self._journal.load(data or future.payload, what)

    def read_outcome(self, future: Pending) -> None:
        """The future is being released. Give it its error, if it has one."""
        call = future.call
        self._caller.progress()
        if call.status == "paused":
            pause = Paused(records.unpack_questions(future.payload))
            self.pause(pause)
            future.error = self._caller.adapt_pause(pause)
        elif call.status != "done":
            if future.error is None:
                future.error = self._load_error(future)
            if isinstance(future.error, FATAL):
                self._caller.halt(future.error)
            else:
                self._history.add_failure(future.error, call.order)

    def load_result(self, future: Pending) -> Any:
        if isinstance(future.call.target, Sleep):
            return None
        return self._load(future, f"the result of '{future.call.name}'")

    def _load_error(self, future: Pending) -> BaseException:
        call = future.call
        if call.status != "failed":
            task = call.target.identity if isinstance(call.target, Queued) else call.name
            return records.fault_error(call.status, task)
        try:
            error: BaseException = self._load(future, f"the error of '{call.name}'")
        except FuncgraphError as unreadable:
            return unreadable
        return error

    def give_up(self, future: Pending) -> None:
        """The caller cancelled the future. If it is only unwinding, like a TaskGroup at a pause, the call goes on."""
        if self._caller.error:
            return
        if not self._completions.is_unwinding():
            self._in_flight.withdraw(future.call)
        self._completions.miss(future.call.branch)
        self._completions.wake()

    def wake(self) -> None:
        """Have the caller's waits look again at what they are waiting for."""
        self._completions.wake()

    # Pausing, for an answer or a long sleep

    def pause(self, pause: Paused) -> None:
        """The caller has to pause on these questions, once its other calls have ended."""
        self._questions.pending.update((question.id, question) for question in pause.questions)
        self._completions.begin_unwinding()

    def hand_pause(self) -> None:
        """The branch that is running here is being given a pause, and makes no call until the resume."""
        self._completions.hand_pause()

    def is_unwinding(self) -> bool:
        """Whether a pause is passing through the caller."""
        return self._completions.is_unwinding()

    def pending_questions(self) -> list[Question]:
        return list(self._questions.pending.values())

    def may_be_due_to_pause(self, error: BaseException) -> bool:
        """Code that swallowed a pause went on without its answer, so what it then raised proves nothing."""
        if not self._questions.pending or not self._completions.pause_reached_main():
            return False
        return isinstance(error, Exception) and not self._history.came_from_calls(error)

    def only_long_sleeps(self) -> bool:
        """Whether the caller may leave its worker, and has nothing to wait for but sleeps that are worth that."""
        if not (self._author.may_sleep and self._caller.can_unwind):
            return False
        if self._missed_waits.ahead or not self._completions.is_empty():
            return False
        shortest_ms = LONG_SLEEP_MS + _REPLAY_MS_PER_RECORD * self._path.length
        return self._in_flight.only_sleeps(shortest_ms)

    def consider_sleeping(self) -> None:
        """The caller is about to block. If it has only long sleeps ahead, unwind it."""
        caller, author = self._caller, self._author
        if not author.may_sleep:
            return
        # These are listed first, since an outcome that arrives after the check takes its call away.
        sleeps, calls = list(self._in_flight.sleeps), list(self._in_flight.calls)
        if not self.only_long_sleeps() or (self.has_branches() and not caller.loop):
            return
        # Unwinding a nested entrypoint unwinds its callers too, which is safe only if each just waits for it.
        others = author.scopes - {caller}
        if not any(scope.may_have_branches() for scope in others):
            author.sleeps += self._in_flight.sleep_names(sleeps, calls)
            caller.halt(Paused())

    # The caller's end

    def finish(self) -> None:
        """The caller returned or is pausing: wait for what it left running, and record its path."""
        if not self._caller.error and (not self._is_idle() or self._questions.pending):
            self._completions.drain(self._is_idle)
        with self._lock:
            self._path.end()
        if self._in_flight.calls:  # The wait was cut short.
            self._caller.check()

    def _is_idle(self) -> bool:
        with self._lock:
            return not self._in_flight.calls and self._completions.is_empty() and not self.has_active_helpers()

    def has_active_helpers(self) -> bool:
        """Whether a callback or a nested entrypoint of the caller is running."""
        return self._completions.active_helpers > 0

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self._path.end(error)

    def withdraw_queued(self) -> None:
        self._in_flight.withdraw_all(running_too=False)

    def stop(self, *, withdraw: bool) -> None:
        """The caller has been aborted. The lock lets a call that is being made on another thread go out first."""
        with self._lock:
            if withdraw:
                self._in_flight.withdraw_all(running_too=True)
        self._completions.wake()

    def fail_unsettled(self, error: BaseException) -> None:
        """The caller is over. Wake whatever branches of it still wait."""
        in_flight = self._in_flight
        for future in [*in_flight.calls.values(), *in_flight.sleeps.values(), *self._completions.unreleased()]:
            with self._lock:
                if future.is_settled() or future.cancel():
                    continue
                future.error = error
                future.settle()
            future.run_callbacks()

    def close(self, error: BaseException) -> None:
        self._in_flight.stop_listening()
        self._completions.wake()
        if loop := self._caller.loop:
            async_bridge.call_on(loop, lambda: self.fail_unsettled(error))
