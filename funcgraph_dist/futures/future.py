"""The future that a call returns."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future
from concurrent.futures._base import _AsCompletedWaiter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

from funcgraph_dist.calls import branches, dispatch
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.storage.redis.commands import CacheRequest
from funcgraph_dist.storage.redis.lanes import Lane

if TYPE_CHECKING:
    from funcgraph_dist.calls.ledger import Ledger
    from funcgraph_dist.calls.task import Task
    from funcgraph_dist.futures.completions import Completions

T = TypeVar("T")
logger = logging.getLogger("funcgraph_dist")

# concurrent.futures.wait() and as_completed() read these from `_state`.
_PENDING, _FINISHED, _CANCELLED = "RUNNING", "FINISHED", "CANCELLED_AND_NOTIFIED"
_UNREAD: Any = object()


@dataclass(slots=True)
class Queued:
    """A call of a task, which waits in a lane for a slot."""

    task: "Task[..., Any]"
    lane: Lane
    cache: CacheRequest | None


@dataclass(slots=True)
class Sleep:
    milliseconds: int


class Nested:
    """An entrypoint that runs inside its caller."""


@dataclass(slots=True)
class Call:
    name: str
    target: Queued | Sleep | Nested
    n: int = 0  # its place among its caller's records
    branch: int = -1  # the one that its record names
    status: str = ""
    order: int = 0  # its outcome's place among those of the run
    withdrawn: bool = False

    @property
    def is_sleep(self) -> bool:
        return isinstance(self.target, Sleep)


class SyncAsyncFuture(Future[T]):
    """Await it, or ask for `result()`.

    It completes only when its caller's `Completions` releases it, which is what makes the order repeatable. Made on the
    loop of an async caller, it is also an asyncio future, so `gather`, `wait` and `wait_for` take it as it is.
    """

    _state = _PENDING
    _asyncio_future_blocking: bool | None = None
    _cancel_message: Any = None
    _hash = -1
    _value: Any = _UNREAD
    _hooks: "_Waiters | None" = None
    _callbacks: tuple[tuple[Callable[[Self], object], contextvars.Context], ...] = ()
    error: BaseException | None = None
    payload = b""

    def __init__(self, ledger: "Ledger", call: Call) -> None:
        self.ledger = ledger
        self.call = call
        if ledger.completions.on_own_loop():
            self._asyncio_future_blocking = False

    def bind(self, record_name: str, branch: int) -> None:
        self.call.n, self.call.branch = int(record_name.rpartition(".")[2]), branch
        if self._hash < 0:
            self._hash = self.call.n

    @property
    def async_result(self) -> Any:
        """Celery's view of this call. Its id works in any process."""
        return dispatch.fleet().async_result(f"{self.ledger.prefix}.{self.call.n}")

    def is_settled(self) -> bool:
        return self._state != _PENDING

    def done(self) -> bool:
        done = self._state != _PENDING or self.ledger.completions.poll(self.is_settled, self.call.branch)
        self._hand_pause()
        return done

    def _hand_pause(self) -> None:
        """Whoever learns that a paused call is done must not act on that before the answer."""
        if self._state == _FINISHED and isinstance(self.error, Paused):
            self.ledger.completions.hand_pause()

    def running(self) -> bool:
        return not self.done()

    def cancelled(self) -> bool:
        return self._state == _CANCELLED

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state == _PENDING and not self.ledger.completions.wait(self.is_settled, timeout, self.call.branch):
            raise TimeoutError(f"'{self.call.name}' did not finish within {timeout} s. It is still running.")
        if self._state == _CANCELLED:
            raise self._make_cancelled_error()
        # A pause is no failure to fall back from. But asyncio passes it on only if it is returned.
        if isinstance(self.error, Paused):
            self._hand_pause()
            if asyncio._get_running_loop() is None:
                raise self.error
        return self.error

    def result(self, timeout: float | None = None) -> T:
        if (error := self.exception(timeout)) is not None:
            raise error
        if self._value is _UNREAD:
            load, what = self.ledger.scope.journal.load, f"the result of '{self.call.name}'"
            self._value = None if self.call.is_sleep else load(self.payload, what)
        value: T = self._value
        return value

    def cancel(self, msg: Any = None) -> bool:
        """From async code, give up the call: it never starts, or is asked to stop. Elsewhere it counts as running."""
        if self._state != _PENDING or self._asyncio_future_blocking is None:
            return False
        self._state, self._cancel_message = _CANCELLED, msg
        self.ledger.give_up(self)
        for callback, context in self._take_callbacks():
            self.get_loop().call_soon(callback, self, context=context)
        return True

    def keep(self, value: Any, error: BaseException | None) -> None:
        """Have the future give these very objects, and not copies, once its outcome is recorded."""
        self._value, self.error = value, error

    def settle(self) -> None:
        """Complete the future, under the lock. `run_callbacks` follows, outside it."""
        if self._state == _CANCELLED:
            return
        self._state = _FINISHED
        for waiter in self._hooks or ():
            # A `wait()` that is over hears of no more, however long its thread takes to return.
            if isinstance(waiter, _AsCompletedWaiter) or not waiter.event.is_set():
                (waiter.add_result if self.error is None else waiter.add_exception)(self)

    def run_callbacks(self) -> None:
        # They run at once, so a branch that awaits this future gets to its next wait before another one completes.
        for callback, context in self._take_callbacks():
            self._run_callback(callback, context)

    def _run_callback(self, callback: Callable[[Self], object], context: contextvars.Context) -> None:
        try:
            context.run(callback, self)
        except Paused:
            pass  # its questions are on record, and the callback runs again after the resume
        except Exception:
            logger.exception("A callback on a call of '%s' raised.", self.call.name)

    def _take_callbacks(self) -> tuple[tuple[Callable[[Self], object], contextvars.Context], ...]:
        callbacks, self._callbacks = self._callbacks, ()
        if callbacks:
            self.ledger.completions.watch(-1)
        return callbacks

    def add_done_callback(self, fn: Callable[[Self], object], *, context: contextvars.Context | None = None) -> None:
        if context is None:
            context = contextvars.copy_context()
            if self._asyncio_future_blocking is None:
                context.run(branches.fork, self.ledger.path.branches, self.call.n)
        with self.ledger.completions.lock:
            if self._state == _PENDING:
                self._callbacks += ((fn, context),)
                if len(self._callbacks) == 1:
                    self.ledger.completions.watch(1)
                return
        if isinstance(self.error, Paused):
            self.ledger.completions.holds.hand(context)
        if self._asyncio_future_blocking is None:
            self._run_callback(fn, context)
        else:
            self.ledger.completions.call_in_order(self.call.order, lambda: context.run(fn, self))

    def remove_done_callback(self, fn: Callable[[Self], object]) -> int:
        kept = tuple(each for each in self._callbacks if each[0] != fn)
        removed = len(self._callbacks) - len(kept)
        if removed:
            self._callbacks = kept
            self.ledger.completions.miss(self.call.branch)
            if not kept:
                self.ledger.completions.watch(-1)
        return removed

    def get_loop(self) -> asyncio.AbstractEventLoop:
        loop = self.ledger.completions.loop
        assert loop is not None
        return loop

    def _make_cancelled_error(self) -> BaseException:
        if self._asyncio_future_blocking is None:
            return CancelledError()
        return asyncio.CancelledError(*(() if self._cancel_message is None else (self._cancel_message,)))

    def __await__(self) -> Generator[Any, None, T]:
        if self._asyncio_future_blocking is None:
            try:
                return (yield from asyncio.wrap_future(self).__await__())
            except asyncio.CancelledError:  # as by a timeout
                if self._state == _PENDING:
                    self.ledger.completions.miss(self.call.branch)
                raise
            finally:
                self._hand_pause()
        if self._state == _PENDING:
            self._asyncio_future_blocking = True
            yield self
        return self.result()

    @property
    def _condition(self) -> Any:  # type: ignore[override]
        self._hand_pause()  # `wait()` and `as_completed()` take this for each future that they give back
        completions = self.ledger.completions
        return _PollingLock(completions, self._hand_pause) if completions.in_background else completions.lock

    @property
    def _waiters(self) -> "_Waiters":  # type: ignore[override]
        if self._hooks is None:
            self._hooks = _Waiters()
            self._hooks.ledger = self.ledger
        return self._hooks

    def __hash__(self) -> int:
        return self._hash  # so that the sets which wait() returns are in the same order on replay

    def __repr__(self) -> str:
        return f"<SyncAsyncFuture of {self.call.name!r}, {self._state.lower()}>"


class _PollingLock:
    """`wait()` and `as_completed()` begin by acquiring this for each future, and then see which are done.

    With outcomes released in the background that is a matter of timing, so it is recorded, as one miss.
    """

    def __init__(self, completions: "Completions", on_acquired: Callable[[], None]) -> None:
        self._on_acquired = on_acquired
        self._completions = completions
        self._lock: Any = completions.lock

    def acquire(self) -> None:
        first = not self._lock._is_owned()
        self._lock.acquire()
        if first:
            self._completions.advance(bool)
            self._completions.miss(-1)
        self._on_acquired()

    def __enter__(self) -> None:
        self._lock.acquire()

    def release(self, *_: object) -> None:
        self._lock.release()

    __exit__ = release


class _Waiters(list[Any]):
    """Sees `concurrent.futures.wait()` and `as_completed()` begin, and has them wait through the caller."""

    ledger: "Ledger"

    def append(self, waiter: Any) -> None:
        super().append(waiter)
        if not isinstance(waiter.event, _Event):
            waiter.event = _Event(self.ledger)
        elif waiter.event.ledger is not self.ledger:
            self.ledger.completions.release_in_background()


class _Event:
    def __init__(self, ledger: "Ledger") -> None:
        self.ledger = ledger
        self._set = False

    def set(self) -> None:
        self._set = True
        self.ledger.completions.wake_threads()

    def is_set(self) -> bool:
        return self._set

    def clear(self) -> None:
        self._set = False

    def wait(self, timeout: float | None = None) -> bool:
        in_time = self.ledger.completions.wait(self.is_set, timeout)
        self._set = True
        return in_time
