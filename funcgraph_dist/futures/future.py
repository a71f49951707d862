"""The future that a call returns."""

import asyncio
import contextvars
import functools
import logging
from collections.abc import Callable, Generator
from typing import Any, Protocol, Self, TypeVar

from funcgraph_dist import cpython
from funcgraph_dist.cpython import CANCELLED, FINISHED, PENDING
from funcgraph_dist.futures import stock_waits
from funcgraph_dist.futures.call import Call
from funcgraph_dist.futures.completions import Completions
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.futures.roles import Callbacks, Pending

T = TypeVar("T")
logger = logging.getLogger("funcgraph_dist")

_UNREAD = object()


class Issuer(Protocol):
    """Whoever made a future's call. `Ledger` is one, and explains each method."""

    def load_result(self, future: Pending) -> Any: ...

    def give_up(self, future: Pending) -> None: ...

    def begin_callback(self, call: Call) -> None: ...

    def async_result(self, call: Call) -> Any: ...


class SyncAsyncFuture(cpython.StandInFuture[T]):
    """Await it, or ask for `result()`.

    It completes only when its caller's `Completions` releases it, which is what makes the order repeatable. Made on the
    loop of an async caller, it is also an asyncio future, so `gather`, `wait` and `wait_for` take it as it is.
    """

    error: BaseException | None = None
    payload = b""
    callbacks: Callbacks = ()
    _hash = -1
    _value: Any = _UNREAD

    def __init__(self, issuer: Issuer, completions: Completions, call: Call) -> None:
        self.call = call
        self._issuer = issuer
        self._completions = completions
        if completions.on_own_loop():
            self.become_asyncio_future()

    # What users and asyncio call

    @property
    def async_result(self) -> Any:
        """Celery's view of this call. Its id works in any process."""
        return self._issuer.async_result(self.call)

    def done(self) -> bool:
        done = self.phase != PENDING or self._completions.poll(self.is_settled, self.call.branch)
        self._hand_pause()
        return done

    def running(self) -> bool:
        return not self.done()

    def cancelled(self) -> bool:
        return self.phase == CANCELLED

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self.phase == PENDING and not self._completions.wait(self.is_settled, timeout, self.call.branch):
            raise TimeoutError(f"'{self.call.name}' did not finish within {timeout} s. It is still running.")
        if self.phase == CANCELLED:
            raise self.cancelled_error()
        # A pause is no failure to fall back from, so it is raised. But asyncio passes it on only if it is returned.
        if isinstance(self.error, Paused):
            self._hand_pause()
            if cpython.running_loop() is None:
                raise self.error
        return self.error

    def result(self, timeout: float | None = None) -> T:
        if (error := self.exception(timeout)) is not None:
            raise error
        if self._value is _UNREAD:
            self._value = self._issuer.load_result(self)
        value: T = self._value
        return value

    def cancel(self, msg: Any = None) -> bool:
        """From async code, give up the call: it never starts, or is asked to stop. Elsewhere it counts as running."""
        if self.phase != PENDING or not self.is_asyncio:
            return False
        self.phase = CANCELLED
        self.cancel_message = msg
        self._issuer.give_up(self)
        for callback, context in self._take_callbacks():
            self.get_loop().call_soon(callback, self, context=context)
        return True

    def add_done_callback(self, fn: Callable[[Self], object], *, context: contextvars.Context | None = None) -> None:
        completions = self._completions
        if context is None:
            context = contextvars.copy_context()
            if not self.is_asyncio:
                context.run(self._issuer.begin_callback, self.call)
        with completions.lock:
            if self.phase == PENDING:
                self.callbacks += ((fn, context),)
                if len(self.callbacks) == 1:
                    completions.count_watched(1)
                return
        if isinstance(self.error, Paused):
            completions.hand_pause(context)
        if self.is_asyncio:
            completions.call_in_order(self.call.order, lambda: context.run(fn, self))
        else:
            self._run_callback(fn, context)

    def remove_done_callback(self, fn: Callable[[Self], object]) -> int:
        """asyncio calls this when it stops waiting, as at a timeout, so it counts as a miss."""
        kept = tuple(each for each in self.callbacks if each[0] != fn)
        removed = len(self.callbacks) - len(kept)
        if removed:
            self.callbacks = kept
            self._completions.miss(self.call.branch)
            if not kept:
                self._completions.count_watched(-1)
        return removed

    def get_loop(self) -> asyncio.AbstractEventLoop:
        loop = self._completions.loop
        assert loop is not None
        return loop

    def __await__(self) -> Generator[Any, None, T]:
        if not self.is_asyncio:
            try:
                return (yield from asyncio.wrap_future(self).__await__())
            except asyncio.CancelledError:  # A timeout does this.
                if self.phase == PENDING:
                    self._completions.miss(self.call.branch)
                raise
            finally:
                self._hand_pause()
        if self.phase == PENDING:
            self.prepare_to_yield()
            yield self
        return self.result()

    def __hash__(self) -> int:
        # It is the call's number, so that the sets which `wait()` returns are in the same order on replay.
        return self._hash

    def __repr__(self) -> str:
        return f"<SyncAsyncFuture of {self.call.name!r}, {self.phase.lower()}>"

    # What the engine calls

    def bind(self, record_name: str, branch: int) -> None:
        """Tie the call to its record."""
        self.call.n = int(record_name.rpartition(".")[2])
        self.call.branch = branch
        if self._hash < 0:
            self._hash = self.call.n

    def keep(self, value: object, error: BaseException | None) -> None:
        """Have the future give these very objects, and not copies, once its outcome is recorded."""
        self._value = value
        self.error = error

    def is_settled(self) -> bool:
        return self.phase != PENDING

    def settle(self) -> None:
        """Complete the future, under the lock. `run_callbacks` follows, outside it."""
        if self.phase != CANCELLED:
            self.phase = FINISHED
            self.tell_waiters(failed=self.error is not None)

    def run_callbacks(self) -> None:
        # They run at once, so a branch that awaits this future gets to its next wait before another one completes.
        for callback, context in self._take_callbacks():
            self._run_callback(callback, context)

    def lock_for_wait(self) -> object:
        self._hand_pause()  # `wait()` and `as_completed()` take this lock for each future that they give back.
        if self._completions.in_background:
            return stock_waits.PollingLock(self._completions, self._hand_pause)
        return self._completions.lock

    def make_waiters(self) -> cpython.Waiters:
        return cpython.Waiters(functools.partial(stock_waits.adopt_event, self._completions))

    def _hand_pause(self) -> None:
        """Whoever learns that a paused call is done must not act on that before the answer."""
        if self.phase == FINISHED and isinstance(self.error, Paused):
            self._completions.hand_pause()

    def _run_callback(self, callback: Callable[[Self], object], context: contextvars.Context) -> None:
        try:
            context.run(callback, self)
        except Paused:
            pass  # Its questions are on record, and the callback runs again after the resume.
        except Exception:
            logger.exception("A callback on a call of '%s' raised.", self.call.name)

    def _take_callbacks(self) -> Callbacks:
        callbacks, self.callbacks = self.callbacks, ()
        if callbacks:
            self._completions.count_watched(-1)
        return callbacks
