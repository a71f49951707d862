"""Which branches of a caller have been handed a pause. They make no call until the resume, even if they swallow it.

The mark lives in a context variable, so whatever such a branch starts afterwards is held too, and its siblings are not.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from funcgraph_dist import async_bridge
from funcgraph_dist.calls import branches
from funcgraph_dist.futures.pausing import awaiters, context_of, woken_by

if TYPE_CHECKING:
    from funcgraph_dist.calls.scope import Scope

_LONGEST_WAIT = 0.5


class _Mark:
    pass


# Weak, because the asyncio task that invokes one paused run after another is marked by each of them.
_MARKS: ContextVar[Iterable[_Mark]] = ContextVar("funcgraph_marks", default=())


def _add(mark: _Mark) -> None:
    if mark not in (marks := _MARKS.get()):
        _MARKS.set(WeakSet([*marks, mark]))


def _add_in(context: Context | None, mark: _Mark) -> None:
    if context is not None:
        with contextlib.suppress(RuntimeError):  # it is the one that is running, which is marked directly
            context.run(_add, mark)


class Holds:
    def __init__(self, scope: "Scope", on_carrier_done: Callable[[], None]) -> None:
        self._scope = scope
        self._on_carrier_done = on_carrier_done
        self._handed = False
        self._main_is_held = False  # for an async caller, that goes for its whole loop
        self._main_is_marked = threading.Event()
        self._held = _Mark()
        self._held_if_heard = _Mark()
        self._tasks: WeakSet[asyncio.Task[Any]] = WeakSet()
        self._carriers: set[asyncio.Task[Any]] = set()  # the same tasks, until their own callbacks have run
        self._unawaited: list[asyncio.Task[Any]] = []

    def applies(self) -> bool:
        """Whether the branch that is running here is held."""
        if not self._handed:
            return False
        marks, owner = _MARKS.get(), branches.owner()
        if self._held in marks or owner in self._tasks:
            return True
        if self._main_is_held and (self._on_own_loop() or owner is self._scope.main):
            return True
        return (self._held_if_heard in marks or (self._scope.main is None and self._on_own_loop())) and self._heard()

    def reached_main(self) -> bool:
        """Whether the way that the function ended may be due to a pause."""
        main = self._scope.main
        return self._handed and (self._main_is_held or main is None or main in self._tasks or self._heard())

    def is_passing(self) -> bool:
        """A pause may reach its TaskGroup much later, as when a connection is closed on the way."""
        return any(task.done() for task in list(self._carriers))

    def hand(self, callback: Context | None = None) -> None:
        """The branch that is running here is given a pause, and so will those be that await it."""
        self._handed = True
        _add(self._held)
        _add_in(callback, self._held)
        if isinstance(task := branches.owner(), asyncio.Task):
            self._hold([task, *awaiters(task)])
        if self._on_own_loop():
            return
        self._main_is_held = True  # there is no telling who hears from a thread
        if (loop := self._scope.loop) and not self._main_is_marked.is_set():
            # Only the loop may enter the main task's context. That task need not yield to hear from a thread that has
            # ended, so this one waits for the mark; but not for long, since the loop may be blocked on it.
            async_bridge.call_on(loop, self._mark_main)
            self._main_is_marked.wait(_LONGEST_WAIT)
            self._main_is_marked.set()

    def _mark_main(self) -> None:
        _add_in(self._scope.main_context, self._held)
        self._main_is_marked.set()

    def hand_to_callbacks(self, future: Any) -> None:
        """The future has paused, and its callbacks are about to run."""
        for callback, context in future._callbacks:
            self._handed = True
            _add_in(context, self._held)
            if not self._on_own_loop():
                self._main_is_held = True
            elif tasks := list(woken_by(callback)):
                self._hold(tasks)
            elif isinstance(main := self._scope.main, asyncio.Task):  # nor who hears from a callback
                self._hold([main])

    def _hold(self, tasks: Iterable[asyncio.Task[Any]]) -> None:
        for task in tasks:
            if task in self._tasks:
                continue
            self._tasks.add(task)
            _add_in(self._scope.main_context if task is self._scope.main else context_of(task), self._held)
            if self._on_own_loop():
                if next(awaiters(task), None) is None:
                    self._unawaited.append(task)
                    _add_in(self._scope.main_context, self._held_if_heard)
                self._carriers.add(task)
                task.add_done_callback(self._drop_carrier)

    def _drop_carrier(self, task: asyncio.Task[Any]) -> None:
        self._carriers.discard(task)
        self._on_carrier_done()

    def _heard(self) -> bool:
        """Whether a task that nobody was awaiting has swallowed its pause, or has since been asked for its result."""
        return any(task.done() and not task._log_traceback for task in self._unawaited)

    def _on_own_loop(self) -> bool:
        return self._scope.loop is not None and asyncio._get_running_loop() is self._scope.loop
