"""Telling a caller's concurrent branches apart: its asyncio tasks, threads and callbacks.

A branch lives in a context variable. So each item given to a thread pool is a branch of its own, whichever thread takes
it, and a branch that starts finds its origin in the context that it was copied from.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.futures.pausing import awaiters, context_of
from funcgraph_dist.storage.journal.records import Spec

Seat = tuple[str, int]


@dataclass(slots=True)
class Branch:
    caller: "Branches"
    owner: Callable[[], object]  # a weak reference to its asyncio task or thread
    origin: int  # the number of the nearest branch above it that had made a call, or -1
    place: str  # how far that one had got when this one started, and which callback or batch item this one is
    is_callback: bool
    known: bool = False  # whether replay is sure which of the recorded branches this is
    number: int = -1  # until its first call, when it takes the number of the record that it matches
    position: int = 0

    @property
    def seat(self) -> Seat:
        """What its records are looked up by."""
        return ("origin", self.origin) if self.number < 0 else ("branch", self.number)


_BRANCH: ContextVar[Branch | None] = ContextVar("funcgraph_branch", default=None)
_PLACE: ContextVar[tuple["Branches | None", tuple[int, ...]]] = ContextVar("funcgraph_place", default=(None, ()))


class Branches:
    count = 0

    def current(self) -> Branch:
        running, branch, origin, is_callback = owner(), _BRANCH.get(), -1, False
        if branch and branch.caller is self:
            if branch.owner() is running:
                return branch
            origin, is_callback = branch.number, branch.owner is object
        self.count += 1
        place = ".".join(map(str, self._place()))
        _BRANCH.set(branch := Branch(self, weakref.ref(running), origin, place, is_callback))
        return branch

    def advance(self, branch: Branch) -> None:
        branch.position += 1
        _PLACE.set((self, (branch.position, 0)))

    def begin_batch(self) -> None:
        *outer, batches = self._place() or (0,)
        _PLACE.set((self, (*outer, batches + 1)))

    def begin_item(self, index: int) -> None:
        _PLACE.set((self, (*self._place(), index, 0)))

    def _place(self) -> tuple[int, ...]:
        caller, place = _PLACE.get()
        return place if caller is self else ()


def place_of(first: Spec) -> str:
    """The place of a branch, from the record of its first call."""
    place: str = (first.extra or {}).get("place", "")
    return place


def owner() -> object:
    """The asyncio task that is running here, or else the thread."""
    loop = asyncio._get_running_loop()
    return (loop and asyncio.current_task(loop)) or threading.current_thread()


def has_racers(task: asyncio.Task[Any]) -> bool:
    """Whether another asyncio task of the caller is in a timer or I/O of its own, and so might have got here first.

    While some have yet to take their first step, this task is one of several that were started together, in order.
    """
    waits = [
        other._fut_waiter  # type: ignore[attr-defined]
        for other in asyncio.all_tasks() - {task, *awaiters(task)}
        if (context := context_of(other)) is None or context.get(CURRENT) is CURRENT.get()
    ]
    # A task, a gather and a call's future are subclasses, and they only pass on what ends some other wait.
    return None not in waits and any(type(each) is asyncio.Future for each in waits)


def fork(caller: Branches, call: int) -> None:
    """Make this context a branch of its own, for a callback on that call, whichever thread runs it.

    A callback that is added late runs out of turn, so it is known by its call.
    """
    caller.begin_item(-1 - call)
    if branch := _BRANCH.get():
        _BRANCH.set(replace(branch, owner=object))
