"""Which branches of a caller have been handed a pause. They make no call until the resume, even if they swallow it.

The mark lives in a context variable, so whatever such a branch starts afterwards is held too, and its siblings are not.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable
from contextvars import Context, ContextVar
from typing import Any
from weakref import WeakSet

from funcgraph_dist import async_bridge, cpython
from funcgraph_dist.futures.roles import Callbacks, Caller

_LONGEST_WAIT = 0.5


class _Mark:
    pass


# The marks are held weakly, because an asyncio task that invokes one paused run after another is marked by each.
_MARKS: ContextVar[Iterable[_Mark]] = ContextVar("funcgraph_marks", default=())


def _add(mark: _Mark) -> None:
    if mark not in (marks := _MARKS.get()):
        _MARKS.set(WeakSet([*marks, mark]))


def _add_in(context: Context | None, mark: _Mark) -> None:
    if context is not None:
        # The context that is running cannot be entered, and is marked directly.
        with contextlib.suppress(RuntimeError):
            context.run(_add, mark)


class Holds:
    """The main branch is the thread or asyncio task that the caller's function itself runs in."""

    def __init__(self, caller: Caller, on_held_task_done: Callable[[], None]) -> None:
        self._caller = caller
        self._on_held_task_done = on_held_task_done
        self._any_handed = False
        self._main_is_held = False  # For an async caller, this goes for its whole loop.
        self._main_is_marked = threading.Event()
        self._held = _Mark()
        self._held_if_heard = _Mark()
        self._tasks: WeakSet[asyncio.Task[Any]] = WeakSet()
        # These are held tasks whose own callbacks have yet to run, and so to pass the pause on.
        self._passing: set[asyncio.Task[Any]] = set()
        self._unawaited: list[asyncio.Task[Any]] = []

    def applies(self) -> bool:
        """Whether the branch that is running here is held."""
        if not self._any_handed:
            return False
        marks, here, main = _MARKS.get(), async_bridge.task_or_thread(), self._caller.main
        if self._held in marks or here in self._tasks:
            return True
        if self._main_is_held and (self._on_own_loop() or here is main):
            return True
        may_be_main = self._held_if_heard in marks or (main is None and self._on_own_loop())
        return may_be_main and self._heard()

    def reached_main(self) -> bool:
        """Whether the way that the function ended may be due to a pause."""
        main = self._caller.main
        return self._any_handed and (self._main_is_held or main is None or main in self._tasks or self._heard())

    def is_passing(self) -> bool:
        """A pause may reach its TaskGroup much later, as when a connection is closed on the way."""
        return any(task.done() for task in list(self._passing))

    def hand(self, callback: Context | None = None) -> None:
        """The branch that is running here is given a pause, and so will those be that await it."""
        self._any_handed = True
        _add(self._held)
        _add_in(callback, self._held)
        if isinstance(task := async_bridge.task_or_thread(), asyncio.Task):
            self._hold([task, *cpython.awaiters(task)])
        if self._on_own_loop():
            return
        self._main_is_held = True  # There is no telling who hears from a thread.
        if (loop := self._caller.loop) and not self._main_is_marked.is_set():
            # Only the loop may enter the main task's context. That task need not yield to hear from a thread that has
            # ended, so this one waits for the mark; but not for long, since the loop may be blocked on it.
            async_bridge.call_on(loop, self._mark_main)
            self._main_is_marked.wait(_LONGEST_WAIT)
            self._main_is_marked.set()

    def _mark_main(self) -> None:
        _add_in(self._caller.main_context, self._held)
        self._main_is_marked.set()

    def hand_to_callbacks(self, callbacks: Callbacks) -> None:
        """A future has paused, and these callbacks of it are about to run."""
        for callback, context in callbacks:
            self._any_handed = True
            _add_in(context, self._held)
            if not self._on_own_loop():
                self._main_is_held = True
            elif tasks := list(cpython.woken_by(callback)):
                self._hold(tasks)
            elif isinstance(main := self._caller.main, asyncio.Task):
                self._hold([main])  # There is no telling who hears from a plain callback.

    def _hold(self, tasks: Iterable[asyncio.Task[Any]]) -> None:
        main_context = self._caller.main_context
        for task in tasks:
            if task in self._tasks:
                continue
            self._tasks.add(task)
            _add_in(main_context if task is self._caller.main else cpython.context_of(task), self._held)
            if self._on_own_loop():
                if next(cpython.awaiters(task), None) is None:
                    self._unawaited.append(task)
                    _add_in(main_context, self._held_if_heard)
                self._passing.add(task)
                task.add_done_callback(self._on_passed)

    def _on_passed(self, task: asyncio.Task[Any]) -> None:
        self._passing.discard(task)
        self._on_held_task_done()

    def _heard(self) -> bool:
        """Whether a task that nobody was awaiting has swallowed its pause, or has since been asked for its result."""
        return any(task.done() and not cpython.has_unread_error(task) for task in self._unawaited)

    def _on_own_loop(self) -> bool:
        return cpython.is_running_here(self._caller.loop)
