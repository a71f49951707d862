"""Every private name of CPython that the engine relies on, each behind a name of ours.

`tests/futures/test_cpython.py` fails when a version of Python changes one of them.
"""

import _thread
import asyncio
import contextlib
import functools
import inspect
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from concurrent.futures._base import _AsCompletedWaiter
from contextvars import Context
from types import FrameType
from typing import Any, Protocol, TypeVar, cast

T = TypeVar("T")

# This gives None where `asyncio.get_running_loop` would raise, which is several times quicker.
running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
# This gives the frame that many calls above the one that asks.
frame_above = sys._getframe


def is_running_here(loop: asyncio.AbstractEventLoop | None) -> bool:
    return loop is not None and running_loop() is loop


def ready_queue(loop: asyncio.AbstractEventLoop) -> Sequence[asyncio.Handle] | None:
    """The live queue of callbacks that the loop is about to run, or None for a loop, like uvloop, that hides it."""
    return getattr(loop, "_ready", None)


def scheduled_contexts(loop: asyncio.AbstractEventLoop) -> list[Context] | None:
    """The context of each callback that is ready or on a timer, or None if the loop hides them."""
    ready, timers = getattr(loop, "_ready", None), getattr(loop, "_scheduled", None)
    if ready is None or timers is None:
        return None
    return [handle._context for handle in [*ready, *timers] if not handle.cancelled()]


def awaited_by(task: asyncio.Task[Any]) -> object:
    """The future that the task is waiting for, or None if it is running or about to run."""
    return task._fut_waiter  # type: ignore[attr-defined]


def has_unread_error(task: asyncio.Task[Any]) -> bool:
    """Whether the task has raised, and nobody has asked for its result since."""
    return task._log_traceback


def context_of(task: asyncio.Task[Any]) -> Context | None:
    """Python 3.11 shows a task's context only beside the callback that will wake it."""
    if sys.version_info >= (3, 12):
        return task.get_context()
    callbacks = getattr(awaited_by(task), "_callbacks", None) or ()
    return next((context for callback, context in callbacks if getattr(callback, "__self__", None) is task), None)


def awaiters(future: asyncio.Future[Any]) -> Iterator[asyncio.Task[Any]]:
    """The asyncio tasks that await a future: directly, through each other or a TaskGroup, or by asyncio's helpers."""
    for callback, _ in future._callbacks or ():
        yield from woken_by(callback)


def woken_by(callback: object) -> Iterator[asyncio.Task[Any]]:
    """The asyncio tasks that a future's callback wakes, and those that await them.

    The callback of a task or a TaskGroup is its method. Those of `gather`, `shield` and `wait` close over a future,
    and that of Python 3.11's `wait_for` is a partial of one.
    """
    owner = getattr(callback, "__self__", None)
    task = getattr(owner, "_parent_task", owner)
    if isinstance(task, asyncio.Task):
        yield task
        yield from awaiters(task)
    elif isinstance(callback, functools.partial) and getattr(callback.func, "__name__", "") == "_release_waiter":
        yield from awaiters(callback.args[0])
    elif inspect.isfunction(callback) and callback.__module__ == "asyncio.tasks":
        for name, cell in zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True):
            if name in ("outer", "waiter"):
                # The cell is empty until `gather` has made its future.
                with contextlib.suppress(ValueError, AttributeError):
                    yield from awaiters(cell.cell_contents)


def raise_in(thread: threading.Thread, error: type[BaseException], is_safe: Callable[[FrameType], bool]) -> bool:
    """Have another thread raise as soon as it runs Python code, if the frame that it is in is safe. Says if it was."""
    import ctypes

    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None or not is_safe(frame):
        return False
    # The thread may have moved on since. These iterators look again and set the error without running any bytecode,
    # so the GIL cannot pass to it in between.
    frames = map(operator.methodcaller("get", thread.ident), map(operator.call, [sys._current_frames]))
    errors = itertools.compress([ctypes.py_object(error)], map(operator.is_, frames, [frame]))
    return any(map(ctypes.pythonapi.PyThreadState_SetAsyncExc, [ctypes.c_ulong(thread.ident or 0)], errors))


def is_held_here(lock: threading.RLock) -> bool:
    """Whether this thread holds the lock."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]


class _BareLock(_thread.RLock):  # type: ignore[misc]
    def notify_all(self) -> None:
        pass


def use_bare_lock(future: Future[Any]) -> None:
    """Replace a stock future's condition with a lock that is entered and left in C, where no signal handler runs.

    Nothing can wait on that lock, so the future has to be waited for through a callback.
    """
    future._condition = cast(threading.Condition, _BareLock())


class Event(Protocol):
    """What `concurrent.futures.wait()` and `as_completed()` block on."""

    def is_set(self) -> bool: ...


class Waiters(list[Any]):
    """The `wait()` and `as_completed()` calls that include a future. `adopt` may replace the event of each."""

    def __init__(self, adopt: Callable[[Event], Event]) -> None:
        self._adopt = adopt

    def append(self, waiter: Any) -> None:
        super().append(waiter)
        waiter.event = self._adopt(waiter.event)


# These are the states as `concurrent.futures` spells them. A call counts as running from the moment that it is made.
PENDING, FINISHED, CANCELLED = "RUNNING", "FINISHED", "CANCELLED_AND_NOTIFIED"


class StandInFuture(Future[T]):
    """Shows `concurrent.futures` and asyncio the private attributes that they expect of their own futures.

    A subclass implements the public methods, and keeps `phase` up to date.
    """

    phase = PENDING
    is_asyncio = False
    cancel_message: object = None
    _asyncio_future_blocking: bool | None = None
    _made_waiters: Waiters | None = None

    def lock_for_wait(self) -> object:
        """The lock that `wait()` and `as_completed()` hold as they look at this future."""
        raise NotImplementedError

    def make_waiters(self) -> Waiters:
        raise NotImplementedError

    def become_asyncio_future(self) -> None:
        """From now on asyncio takes this as it is, and does not wrap it."""
        self.is_asyncio = True
        self._asyncio_future_blocking = False

    def prepare_to_yield(self) -> None:
        """An asyncio task refuses a future that `__await__` yields without this."""
        self._asyncio_future_blocking = True

    def tell_waiters(self, *, failed: bool) -> None:
        for waiter in self._made_waiters or ():
            # A `wait()` that is over hears of no more, however long its thread takes to return.
            if isinstance(waiter, _AsCompletedWaiter) or not waiter.event.is_set():
                tell = waiter.add_exception if failed else waiter.add_result
                tell(self)

    def cancelled_error(self) -> BaseException:
        if not self.is_asyncio:
            return CancelledError()
        if self.cancel_message is None:
            return asyncio.CancelledError()
        return asyncio.CancelledError(self.cancel_message)

    _make_cancelled_error = cancelled_error

    @property
    def _cancel_message(self) -> object:
        return self.cancel_message

    @property
    def _state(self) -> str:  # type: ignore[override]
        return self.phase

    @property
    def _condition(self) -> object:  # type: ignore[override]
        return self.lock_for_wait()

    @property
    def _waiters(self) -> Waiters:  # type: ignore[override]
        if self._made_waiters is None:
            self._made_waiters = self.make_waiters()
        return self._made_waiters
