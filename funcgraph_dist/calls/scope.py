"""One execution of a user's function: an attempt of a task, or of an entrypoint's body. Both take this same path."""

import asyncio
import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from funcgraph_dist import async_bridge
from funcgraph_dist.calls import hooks, policies, timeouts
from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.function import Function
from funcgraph_dist.calls.ledger import Ledger
from funcgraph_dist.calls.queueing import TaskOptions
from funcgraph_dist.calls.reads import CONTEXT, PREVIOUS, THREAD
from funcgraph_dist.calls.surroundings import Surroundings
from funcgraph_dist.errors import FuncgraphError, NodeTimeoutError, RunCancelledError, StorageError
from funcgraph_dist.futures.future import SyncAsyncFuture
from funcgraph_dist.futures.pausing import Paused, without_pauses
from funcgraph_dist.futures.roles import CALLER
from funcgraph_dist.replay.message_ids import MessageIds
from funcgraph_dist.storage.blobs.payloads import INLINE_BYTES
from funcgraph_dist.storage.journal.records import Record
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.types import (
    CONF,
    CONFIG_KEY_CALL,
    CONFIG_KEY_RUNTIME,
    Config,
    Deferred,
    ExecutionInfo,
    RetryPolicy,
    Runtime,
    TimeoutPolicy,
)

_RUNTIME_FIELDS = {"writer": "stream_writer", "store": "store", "previous": "previous"}
_NO_HOOKS = contextlib.nullcontext()
_MOST_BACKLOG = 20_000

# This is the scope whose function is running in a context.
CURRENT = cast("contextvars.ContextVar[Scope | None]", CALLER)
async_bridge.after_fork(lambda: CURRENT.set(None))  # A forked child is no part of its parent's run.

_find_node_scope: "Callable[[], Scope | None] | None" = None


def find_nodes_with(find: "Callable[[], Scope | None]") -> None:
    """`find` gives the scope of the LangGraph node that is running here, unless a function of ours is inside it."""
    global _find_node_scope
    _find_node_scope = find


def find_scope() -> "Scope | None":
    return (_find_node_scope and _find_node_scope()) or CURRENT.get()


class Scope:
    """Most tasks need neither their surroundings, nor a config, nor a ledger, so each is made at its first use."""

    loop: asyncio.AbstractEventLoop | None = None  # An async function runs on this.
    error: BaseException | None = None  # Once this is set, the function can make no call and wait for none.
    is_task = False
    attempt = 1
    first_time: float | None = None  # This is when the first attempt began.
    retrying = False  # The attempt before this one raised.
    replays = False  # The function may have run before.
    can_unwind = True  # The function can be left for a long sleep, and run again afterwards.
    may_write: Callable[[], bool] = staticmethod(lambda: True)  # This is asked before each custom chunk.
    extra: dict[str, Any] | None = None  # `hooks.describe_call` recorded this with the call.
    main: object = None  # The function itself runs in this thread or asyncio task.
    main_context: contextvars.Context | None = None  # This is the context of that asyncio task.
    _ledger: Ledger | None = None
    _noticed = False  # The function has been told of `error`, so it ends with that whatever it does next.
    _last_progress = 0.0
    _chunks_written = 0

    def __init__(
        self,
        author: Author,
        id: str,
        task_id: str,
        function: Function,
        get_surroundings: Callable[[], Surroundings],
    ) -> None:
        self.author = author
        self.journal = author.journal
        self.id = id
        self.task_id = task_id
        self.function = function
        self.name = function.name
        self._get_surroundings = get_surroundings

    @property
    def surroundings(self) -> Surroundings:
        return self._get_surroundings()

    @property
    def path(self) -> tuple[str, ...]:
        """The namespace of what this function starts."""
        surroundings = self.surroundings
        node = (*surroundings.ns, f"{surroundings.node}:{surroundings.id}")
        return (*node, f"{self.name}:{self.task_id}") if self.is_task else node

    @property
    def ledger(self) -> Ledger:
        return self._ledger or self.open_ledger([], 0)

    def open_ledger(self, past: list[Record], length: int) -> Ledger:
        # Two threads may make their first call at once, and both must get the same ledger.
        ledger: Ledger = vars(self).setdefault("_ledger", Ledger(self, past, length))
        ledger.listen()
        return ledger

    @functools.cached_property
    def message_ids(self) -> MessageIds:
        return MessageIds()

    @functools.cached_property
    def runtime(self) -> Runtime[Any]:
        surroundings = self.surroundings
        context = surroundings.context
        previous = surroundings.previous and Deferred(surroundings.previous.get)
        thread_id: Any = surroundings.thread_id
        if reads := self.author.reads:
            context = reads.on_use(CONTEXT, lambda: surroundings.context)
            thread_id = reads.on_use(THREAD, lambda: surroundings.thread_id)
            if not surroundings.ns:
                previous = reads.on_use(PREVIOUS, previous.read if previous else lambda: None)
            elif previous:  # A nested entrypoint has a `previous` of its own on the thread, or none.
                previous = reads.on_use(THREAD, previous.read)
        info = ExecutionInfo(
            surroundings.checkpoint_id,
            "|".join(self.path),
            self.task_id,
            thread_id,
            self.journal.run_id,
            self.attempt,
            self.first_time,
        )
        return Runtime(
            context=context,
            store=surroundings.store,
            stream_writer=self.write,
            heartbeat=self.heartbeat,
            cancelled=self.cancelled,
            previous=previous,
            execution_info=info,
        )

    @functools.cached_property
    def config(self) -> Config:
        surroundings, namespace = self.surroundings, "|".join(self.path)
        config = surroundings.config.copy()
        thread = {"thread_id": surroundings.thread_id} if surroundings.thread_id else {}
        where = {"langgraph_step": surroundings.step, "langgraph_node": self.name}
        config["metadata"] = {**thread, **config.get("metadata", {}), **where}
        config[CONF] = config[CONF].copy()
        config[CONF].update({"checkpoint_ns": namespace, CONFIG_KEY_CALL: self.call, CONFIG_KEY_RUNTIME: self.runtime})
        return self.author.reads.watch(config) if self.author.reads else config

    @property
    def runner(self) -> Callable[..., SyncAsyncFuture[Any]]:
        """`config[CONF][CONFIG_KEY_CALL]`, without building a config that nobody has asked for."""
        return self.config[CONF][CONFIG_KEY_CALL] if "config" in self.__dict__ else self.call

    def call(self, task: TaskOptions, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SyncAsyncFuture[Any]:
        if task.function.injected:
            own = {name: vars(self).get(name) for name in ("config", "runtime")}  # They may not have been made.
            own |= {"store": self.surroundings.store, "writer": self.write}
            args, kwargs = task.function.without_injected(args, kwargs, own)
        return self.ledger.call(task, args, kwargs)

    def write(self, chunk: Any, mode: str = "custom") -> None:
        self.progress()
        if isinstance(self.error, StorageError):  # Redis is full, and takes no more chunks.
            self.check()
        surroundings = self.surroundings
        if surroundings.log and (mode != "custom" or self.may_write()):
            self._chunks_written += 1
            value = Value(chunk, f"a chunk written by '{self.name}'", INLINE_BYTES)
            place = self.author.name if self.is_task else self.id, self._chunks_written
            surroundings.log.emit(self.journal, mode, surroundings.ns, value, place=place)
            if self.journal.partition.outbox.backlog() + self.journal.held_back() > _MOST_BACKLOG:
                self.journal.flush()

    def heartbeat(self) -> None:
        self._last_progress = time.monotonic()

    def progress(self) -> None:
        """The function has made a call, seen an outcome or written a chunk, which may count as a heartbeat."""
        if (timeout := self.function.timeout) and timeout.refresh_on == "auto":
            self.heartbeat()

    def cancelled(self) -> bool:
        """A function that hears yes may return early, so whatever it returns after that is not recorded."""
        self._noticed |= self.error is not None
        return self.error is not None

    def check(self, *, notice: bool = True) -> None:
        """Raise if the function has been stopped. `notice` says that the error is going to reach it."""
        if self.error is not None:
            self._noticed |= notice
            raise self.error

    def abort(self, error: BaseException, *, withdraw: bool, noticed: bool = False) -> None:
        """Stop the function from any thread: an async one is cancelled, and a sync one at its next call or wait."""
        if self.error is not None:
            return
        self.error, self._noticed = error, noticed
        if self._ledger:
            self._ledger.stop(withdraw=withdraw)
        if self.loop:
            async_bridge.call_on(self.loop, self._cancel_main)

    def halt(self, error: BaseException) -> None:
        """Stop the function so that it ends with this error even if it catches it. Its calls go on."""
        self.abort(error, withdraw=False, noticed=True)

    def adapt_pause(self, pause: Paused) -> Paused:
        """The form in which a pause is raised in the function."""
        return pause

    def _cancel_main(self) -> None:
        if isinstance(self.main, asyncio.Task) and self.main.cancel():
            self._noticed = True

    def open_calls(self) -> list[str]:
        """The names of the calls that it has made and that have no outcome yet, sleeps apart."""
        return self._ledger.open_calls() if self._ledger else []

    def may_have_branches(self) -> bool:
        return self.loop is not None or (self._ledger is not None and self._ledger.has_branches())

    def wake(self) -> None:
        """Have its waits look again at what they are waiting for."""
        if self._ledger:
            self._ledger.wake()

    def give_up_queued(self) -> None:
        """The function has failed for good. Its calls that are running go on to record what they have cost."""
        if self._ledger:
            self._ledger.withdraw_queued()

    def retry_or_give_up(self, error: BaseException, own_policy: Sequence[RetryPolicy] = ()) -> float | None:
        """The function has raised. Returns the seconds until its next attempt, or None if it has failed for good.

        A task without a policy of its own has that of its entrypoint.
        """
        delay = None
        if not self.author.error:
            # If the run is over, its surroundings are gone, and its policies with them.
            with contextlib.suppress(FuncgraphError):
                delay = policies.retry_delay(own_policy or self.surroundings.retry_policy, error, self.attempt)
        if delay is None:
            self.give_up_queued()
        return delay

    def run(self, args: list[Any], kwargs: dict[str, Any], *, replay: bool) -> Any:
        """Run the function to its end. Raises `Paused` for an unanswered question at or below it, or a long sleep."""
        if self.function.is_async != async_bridge.on_loop():
            return self._run_elsewhere(lambda: self.run(args, kwargs, replay=replay))
        self.loop = asyncio.get_running_loop() if self.function.is_async else None
        self.replays = replay
        self.author.scopes.add(self)
        try:
            if self.author.error:
                raise self.author.error
            if not self.is_task and (caller := find_scope()) and caller.author is self.author:
                caller.check(notice=False)  # It may have ended while this nested entrypoint waited to be retried.
            if replay:
                # Opening a ledger with a past reads Redis, which must not happen later, inside async user code.
                past, length = self.journal.scope(self.id)
                if length:
                    self.open_ledger(past, length)
            return self._conclude(*self._invoke(args, kwargs))
        finally:
            self.close()

    def close(self) -> None:
        self.author.scopes.discard(self)
        for name in ("runtime", "config"):  # They refer back to this, and may hold a large context.
            vars(self).pop(name, None)
        self.error = self.error or RuntimeError(f"'{self.name}' has ended, so this branch of it cannot go on.")
        if self._ledger:
            self._ledger.close(self.error)
            if self._ledger.has_active_helpers():  # It failed with a nested entrypoint still running.
                self.abort_nested(self.path, RunCancelledError(f"'{self.name}', which invoked this, has ended."))

    def abort_nested(self, ns: tuple[str, ...], error: BaseException, *, withdraw: bool = False) -> None:
        """Stop the entrypoints that this function is running under that namespace."""
        for scope in list(self.author.scopes):
            if scope is not self and not scope.is_task and scope.surroundings.ns[: len(ns)] == ns:
                scope.abort(error, withdraw=withdraw, noticed=True)

    def _run_elsewhere(self, run: Callable[[], Any]) -> Any:
        """A sync function must stay off the caller's loop, and an async one needs a loop."""
        body = (lambda: asyncio.run(async_bridge.bridged(run))) if self.function.is_async else run
        future = async_bridge.in_thread(body, f"funcgraph-{self.name}")
        try:
            async_bridge.wait(future)
        except BaseException as error:  # This is Ctrl-C, or the caller was cancelled.
            self.abort(error, withdraw=True, noticed=True)
            raise
        return future.result()

    def _injected(self, name: str) -> object:
        if name in _RUNTIME_FIELDS:
            return getattr(self.runtime, _RUNTIME_FIELDS[name])
        return self.config if name == "config" else self.runtime

    def _invoke(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, BaseException | None]:
        """What the function returned, and what it raised."""
        for name, index in self.function.injected.items():
            if name not in kwargs and len(args) <= index:
                kwargs[name] = self._injected(name)
        context = contextvars.copy_context()
        context.run(CURRENT.set, self)
        try:
            if self.loop is None:
                self.main = async_bridge.task_or_thread()
                return context.run(self._call_function, args, kwargs), None
            self.main_context = context
            self.main = main = self.loop.create_task(self._await_function(args, kwargs), context=context)
            outcome: tuple[Any, BaseException | None] = async_bridge.await_(main)
            return outcome
        except BaseException as error:
            return None, error

    def _hooks(self) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            for hook in hooks.around_function:
                stack.enter_context(hook(self))
            return stack.pop_all()

    def _call_function(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        with self._hooks() if hooks.around_function else _NO_HOOKS:
            return self.function.func(*args, **kwargs)

    async def _await_function(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, BaseException | None]:
        timeout = self.function.timeout
        watchdog = timeout and asyncio.create_task(self._enforce(timeout))
        try:
            self.check()
            with self._hooks() if hooks.around_function else _NO_HOOKS:
                return await self.function.func(*args, **kwargs), None
        except BaseException as error:  # SystemExit would otherwise stop the loop, which other tasks share.
            return None, error
        finally:
            if watchdog:
                watchdog.cancel()

    async def _enforce(self, timeout: TimeoutPolicy) -> None:
        error = await timeouts.until_timeout(self.name, timeout, lambda: self._last_progress)
        self.abort(error, withdraw=True)

    def _conclude(self, value: Any, raised: BaseException | None) -> Any:
        """The function has returned or raised. Wait for the calls that it left, and return or raise how it ends."""
        for explain in hooks.explain:
            raised = None if raised is None else explain(raised)
        if isinstance(raised, Paused) and not raised.is_for_sleep:
            self.ledger.pause(raised)
        ledger = self._ledger
        error = self._failure(raised)
        if error is not None and ledger and self.error is None and ledger.may_be_due_to_pause(error):
            error = None
        if error is None and ledger:
            try:
                ledger.finish()
            except BaseException as stopped:
                error = stopped
            error = self._failure(error)
        if error is not None:
            self._fail_with(error)
            raise error
        if ledger and (questions := ledger.pending_questions()):
            raise Paused(questions)
        if raised is not None or isinstance(self.error, Paused):  # It is unwinding for a long sleep.
            raise Paused
        return value

    def _failure(self, raised: BaseException | None) -> BaseException | None:
        """The error that the function ends with, if any. A pause is none."""
        return without_pauses(self.error if self._noticed else raised)

    def _fail_with(self, error: BaseException) -> None:
        if not isinstance(error, Exception):  # It was cancelled or interrupted, so its calls are too.
            self.abort(error, withdraw=True)
        # To be stopped from outside says nothing about the function's path, but its own timeout does.
        if self._ledger and (error is not self.error or isinstance(error, NodeTimeoutError)):
            self._ledger.fail(error)
