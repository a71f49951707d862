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

Seat = tuple[str, int]


@dataclass(slots=True)
class Branch:
    caller: "Branches"
    owner: Callable[[], object]  # a weak reference to its asyncio task or thread
    origin: int  # the number of the nearest branch above it that had made a call, or -1
    number: int = -1  # until its first call, when it takes the number of the record that it matches
    position: int = 0

    @property
    def seat(self) -> Seat:
        """What its records are looked up by."""
        return ("origin", self.origin) if self.number < 0 else ("branch", self.number)


_BRANCH: ContextVar[Branch | None] = ContextVar("funcgraph_branch", default=None)


class Branches:
    count = 0

    def current(self) -> Branch:
        loop = asyncio._get_running_loop()
        owner = (loop and asyncio.current_task(loop)) or threading.current_thread()
        branch, origin = _BRANCH.get(), -1
        if branch and branch.caller is self:
            if branch.owner() is owner:
                return branch
            origin = branch.number
        self.count += 1
        _BRANCH.set(branch := Branch(self, weakref.ref(owner), origin))
        return branch


def fork() -> None:
    """Make this context a branch of its own, even on the thread of the branch that it was copied from."""
    if branch := _BRANCH.get():
        _BRANCH.set(replace(branch, owner=object))
