"""One execution of a user's function: an attempt of a task, or of an entrypoint's body. Both take this same path."""

import asyncio
import contextlib
import contextvars
import functools
import time
from collections.abc import Callable
from typing import Any

from funcgraph_dist import async_bridge
from funcgraph_dist.calls import branches, hooks
from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.context import CURRENT, find_scope
from funcgraph_dist.calls.function import Function
from funcgraph_dist.calls.ledger import Ledger
from funcgraph_dist.calls.reads import CONTEXT, PREVIOUS, THREAD
from funcgraph_dist.calls.surroundings import Surroundings
from funcgraph_dist.errors import NodeTimeoutError, RunCancelledError, StorageError
from funcgraph_dist.futures.pausing import Paused, without_pauses
from funcgraph_dist.replay.message_ids import MessageIds
from funcgraph_dist.storage.blobs.payloads import INLINE_BYTES
from funcgraph_dist.storage.journal.records import Record
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.types import CONF, CONFIG_KEY_CALL, CONFIG_KEY_RUNTIME, Config, Deferred, ExecutionInfo, Runtime

_RUNTIME_FIELDS = {"writer": "stream_writer", "store": "store", "previous": "previous"}
_NO_HOOKS = contextlib.nullcontext()
_MOST_BACKLOG = 20_000


class Scope:
    """Most tasks need neither their surroundings, nor a config, nor a ledger, so each is made at its first use."""

    loop: asyncio.AbstractEventLoop | None = None
    error: BaseException | None = None  # once set, the function can make no call and wait for none
    retrying = False  # whether the attempt before this one raised
    may_write: Callable[[], bool] = staticmethod(lambda: True)  # asked for each custom chunk
    is_task = False
    replays = False  # whether it may have run before
    extra: dict[str, Any] | None = None  # see `hooks.describe_call`
    attempt = 1
    first_time: float | None = None
    main: object = None  # the thread or asyncio task that the function itself runs in
    main_context: contextvars.Context | None = None  # that asyncio task's
    _ledger: Ledger | None = None
    _past: tuple[list[Record], int] = ([], 0)
    _noticed = False
    _progressed = 0.0
    _written = 0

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
        return (
            *self.surroundings.ns,
            f"{self.surroundings.node}:{self.surroundings.id}",
            *([f"{self.name}:{self.task_id}"] * self.is_task),
        )

    @property
    def ledger(self) -> Ledger:
        if self._ledger is None:
            ledger = Ledger(self, *self._past)
            self._ledger = self.__dict__.setdefault("_ledger", ledger)  # two threads may make their first call at once
            self._ledger.register()
            self._past = ([], 0)
        return self._ledger

    @functools.cached_property
    def message_ids(self) -> MessageIds:
        return MessageIds()

    @functools.cached_property
    def runtime(self) -> Runtime[Any]:
        surroundings = self.surroundings
        context, previous = surroundings.context, surroundings.previous and Deferred(surroundings.previous.get)
        thread_id: Any = surroundings.thread_id
        if reads := self.author.reads:
            context = reads.on_use(CONTEXT, lambda: surroundings.context)
            thread_id = reads.on_use(THREAD, lambda: surroundings.thread_id)
            if (
                previous or not surroundings.ns
            ):  # A nested entrypoint has a `previous` of its own on the thread, or none.
                previous = reads.on_use(
                    THREAD if surroundings.ns else PREVIOUS, previous.read if previous else lambda: None
                )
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
    def runner(self) -> Callable[..., Any]:
        """`config[CONF][CONFIG_KEY_CALL]`, without building a config that nobody has asked for."""
        return self.config[CONF][CONFIG_KEY_CALL] if "config" in self.__dict__ else self.call

    def call(self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if task.function.injected:
            own = {name: vars(self).get(name) for name in ("config", "runtime")}  # if they have been made
            own |= {"store": self.surroundings.store, "writer": self.write}
            args, kwargs = task.function.without_injected(args, kwargs, own)
        return self.ledger.call(task, args, kwargs)

    def write(self, chunk: Any, mode: str = "custom") -> None:
        self.progress()
        if isinstance(self.error, StorageError):  # Redis is full, and takes no more chunks.
            self.check()
        surroundings = self.surroundings
        if surroundings.log and (mode != "custom" or self.may_write()):
            self._written += 1
            value = Value(chunk, f"a chunk written by '{self.name}'", INLINE_BYTES)
            place = self.author.name if self.is_task else self.id, self._written
            surroundings.log.emit(self.journal, mode, surroundings.ns, value, place=place)
            if self.journal.partition.outbox.backlog() > _MOST_BACKLOG:
                self.journal.partition.flush()

    def heartbeat(self) -> None:
        self._progressed = time.monotonic()

    def progress(self) -> None:
        if (timeout := self.function.timeout) and timeout.refresh_on == "auto":
            self.heartbeat()

    def cancelled(self) -> bool:
        """A function that hears yes may return early, so whatever it returns after that is not recorded."""
        self._noticed |= self.error is not None
        return self.error is not None

    def check(self, *, notice: bool = True) -> None:
        if self.error is not None:
            self._noticed |= notice
            raise self.error

    def abort(self, error: BaseException, *, withdraw: bool, noticed: bool = False) -> None:
        """Stop the function from any thread: an async one is cancelled, and a sync one at its next call or wait."""
        if self.error is not None:
            return
        self.error, self._noticed = error, noticed
        if ledger := self._ledger:
            with ledger.completions.lock:
                if withdraw:
                    ledger.withdraw(running_too=True)
            ledger.completions.wake()
        if self.loop:
            async_bridge.call_on(self.loop, self._cancel_main)

    def _cancel_main(self) -> None:
        if isinstance(self.main, asyncio.Task) and self.main.cancel():
            self._noticed = True

    def open_calls(self) -> list[str]:
        """The names of the calls that it has made and that have no outcome yet, sleeps apart."""
        return [f"{self.id}.{n}" for n in list(self._ledger.open)] if self._ledger else []

    def wake(self) -> None:
        """Have its waits look again at what they are waiting for."""
        if self._ledger:
            self._ledger.completions.wake()

    def give_up_queued(self) -> None:
        """The function has failed for good. Its calls that are running go on to record what they have cost."""
        if self._ledger:
            self._ledger.withdraw(running_too=False)

    def run(self, args: list[Any], kwargs: dict[str, Any], *, replay: bool) -> Any:
        """Run the function to its end. Raises `Paused` if it, or a call below it, has an unanswered question."""
        if self.function.is_async != async_bridge.on_loop():
            return self._run_elsewhere(lambda: self.run(args, kwargs, replay=replay))
        self.loop = asyncio.get_running_loop() if self.function.is_async else None
        self.replays = replay
        self.author.scopes.add(self)
        try:
            if self.author.error:
                raise self.author.error
            if not self.is_task and (caller := find_scope()) and caller.author is self.author:
                caller.check(notice=False)  # it may have ended while this nested entrypoint waited to be retried
            if replay:
                self._past = self.journal.scope(self.id)
                if self._past[1]:
                    self.ledger  # noqa: B018 (reads Redis, which must not happen later, inside async user code)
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
            if self._ledger.completions.in_callbacks:  # it failed with a nested entrypoint still running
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
        except BaseException as error:  # Ctrl-C, or the caller was cancelled
            self.abort(error, withdraw=True, noticed=True)
            raise
        return future.result()

    def _invoke(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, BaseException | None]:
        for name, index in self.function.injected.items():
            if name not in kwargs and len(args) <= index:
                kwargs[name] = (
                    getattr(self.runtime, _RUNTIME_FIELDS[name]) if name in _RUNTIME_FIELDS else getattr(self, name)
                )
        context = contextvars.copy_context()
        context.run(CURRENT.set, self)
        try:
            if self.loop is None:
                self.main = branches.owner()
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
        watchdog = self.function.timeout and asyncio.create_task(self._enforce_timeout())
        try:
            self.check()
            with self._hooks() if hooks.around_function else _NO_HOOKS:
                return await self.function.func(*args, **kwargs), None
        except BaseException as error:  # SystemExit would otherwise stop the loop, which other tasks share
            return None, error
        finally:
            if watchdog:
                watchdog.cancel()

    async def _enforce_timeout(self) -> None:
        policy: Any = self.function.timeout
        began = self._progressed = time.monotonic()
        while True:
            limits = (("run", began, policy.run_timeout), ("idle", self._progressed, policy.idle_timeout))
            left, kind = min((since + limit - time.monotonic(), kind) for kind, since, limit in limits if limit)
            if left <= 0:
                break
            await asyncio.sleep(left)
        options: Any = {"kind": kind, "run_timeout": policy.run_timeout, "idle_timeout": policy.idle_timeout}
        self.abort(NodeTimeoutError(self.name, time.monotonic() - began, **options), withdraw=True)

    def _conclude(self, value: Any, raised: BaseException | None) -> Any:
        for explain in hooks.explain:
            raised = None if raised is None else explain(raised)
        ledger = self._ledger
        if isinstance(raised, Paused) and raised.questions:
            (ledger := self.ledger).pause(raised)
        error = without_pauses(self.error if self._noticed else raised)
        if error is not None and ledger and self.error is None and ledger.may_be_due_to_pause(error):
            error = None
        if error is None and ledger:
            try:
                ledger.finish()
                if ledger.open:
                    self.check()
            except BaseException as stopped:
                error = stopped
            error = without_pauses(self.error if self._noticed else error)
        if error is not None:
            if not isinstance(error, Exception):
                self.abort(error, withdraw=True)
            if ledger and (error is not self.error or isinstance(error, NodeTimeoutError)):
                ledger.fail(error)
            raise error
        if ledger and ledger.questions.pending:
            raise Paused(ledger.questions.pending.values())
        if raised is not None or isinstance(self.error, Paused):
            raise Paused
        return value
