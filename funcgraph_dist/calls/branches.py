"""Telling a caller's concurrent branches apart: its asyncio tasks, threads and callbacks.

A branch lives in a context variable. So each item given to a thread pool is a branch of its own, whichever thread takes
it, and a branch that starts finds its origin in the context that it was copied from.
"""

import asyncio
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from funcgraph_dist import async_bridge, cpython
from funcgraph_dist.futures.roles import CALLER
from funcgraph_dist.replay.branch import Branch


@dataclass(slots=True, kw_only=True)
class LiveBranch(Branch):
    among: "Branches"
    runs_in: Callable[[], object]  # This is a weak reference to its asyncio task or thread.
    is_callback: bool


_BRANCH: ContextVar[LiveBranch | None] = ContextVar("funcgraph_branch", default=None)
# A place starts as the position of the branch and a count of its batches since. Each batch item or callback adds its
# own index, and a count of its own batches.
_PLACE: ContextVar[tuple["Branches | None", tuple[int, ...]]] = ContextVar("funcgraph_place", default=(None, ()))


def _nowhere() -> None:
    """A callback's context inherits a branch that runs here, so that the callback's first call begins another."""


class Branches:
    """The branches of one caller."""

    count = 0

    def current(self) -> LiveBranch:
        """The branch that is running here, which is made at its first call."""
        here, inherited = async_bridge.task_or_thread(), _BRANCH.get()
        origin, is_callback = -1, False
        if inherited and inherited.among is self:
            if inherited.runs_in() is here:
                return inherited
            origin, is_callback = inherited.number, inherited.runs_in is _nowhere
        self.count += 1
        place = ".".join(map(str, self._place()))
        branch = LiveBranch(among=self, runs_in=weakref.ref(here), origin=origin, place=place, is_callback=is_callback)
        _BRANCH.set(branch)
        return branch

    def advance(self, branch: Branch) -> None:
        """The branch has made a call."""
        branch.position += 1
        _PLACE.set((self, (branch.position, 0)))

    def begin_batch(self) -> None:
        *outer, batches = self._place() or (0,)
        _PLACE.set((self, (*outer, batches + 1)))

    def begin_item(self, index: int) -> None:
        _PLACE.set((self, (*self._place(), index, 0)))

    def begin_callback(self, call: int) -> None:
        """Make this context a branch of its own, for a callback on the call with that number, whichever thread runs it.

        A callback that is added late runs out of turn, so it is known by its call.
        """
        self.begin_item(-1 - call)
        if branch := _BRANCH.get():
            _BRANCH.set(replace(branch, runs_in=_nowhere))

    def _place(self) -> tuple[int, ...]:
        among, place = _PLACE.get()
        return place if among is self else ()


def has_racers(task: asyncio.Task[Any]) -> bool:
    """Whether another asyncio task of the caller is in a timer or I/O of its own, and so might have got here first.

    While some have yet to take their first step, this task is one of several that were started together, in order.
    """
    waits = [
        cpython.awaited_by(other)
        for other in asyncio.all_tasks() - {task, *cpython.awaiters(task)}
        if (context := cpython.context_of(other)) is None or context.get(CALLER) is CALLER.get()
    ]
    # A task, a gather and a call's future are subclasses, and they only pass on what ends some other wait.
    return None not in waits and any(type(each) is asyncio.Future for each in waits)
