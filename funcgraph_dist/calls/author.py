"""An author: whoever holds a fence, and so may write to a run. That is a leg's coordinator, or an attempt of a call."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, Protocol

from funcgraph_dist import async_bridge
from funcgraph_dist.calls.inherit import Consulting
from funcgraph_dist.calls.reads import Reads
from funcgraph_dist.calls.router import Router
from funcgraph_dist.calls.surroundings import Surroundings
from funcgraph_dist.storage.journal.journal import Journal


class Host(Protocol):
    """What this process does for its authors. `attempts/process.py` provides it."""

    @property
    def router(self) -> Router: ...

    @property
    def consulting(self) -> Consulting: ...

    def local_queue(self) -> str:
        """The queue of the calls that run in this process."""

    def embed(self, queue: str) -> None:
        """Have a Celery worker inside this process serve the queue."""


class RunningScope(Protocol):
    """A function that is running under an author. `Scope` is one, and explains each member."""

    is_task: bool

    @property
    def surroundings(self) -> Surroundings: ...

    def abort(self, error: BaseException, *, withdraw: bool, noticed: bool = False) -> None: ...

    def may_have_branches(self) -> bool: ...

    def open_calls(self) -> list[str]: ...

    def wake(self) -> None: ...


class Author:
    """Its scopes stop when it is stopped."""

    name = ""  # This names the call that it is an attempt of.
    depth = 0
    has_slot = False
    is_leaf = False  # Its pool cannot give up a slot, so it may not call tasks.
    may_sleep = False  # It may be unwound for a long sleep, and replayed afterwards.
    reads: Reads | None = None  # This is set if a result that is to be cached depends on what it reads.
    extra: dict[str, Any] | None = None  # `hooks.describe_call` recorded this with a started run.

    def __init__(self, journal: Journal, host: Host) -> None:
        self.journal = journal
        self.host = host
        self.router = host.router
        self.sleeps: list[str] = []  # These are the sleeps that it is unwinding for.
        self.scopes: set[RunningScope] = set()
        self.inner: set[Author] = set()  # These coordinate the runs that it has invoked on threads of their own.
        self.error: BaseException | None = None
        self.router.authors[journal.fence] = self

    def note_reads(self, names: list[str]) -> None:
        if names and self.reads:
            self.reads.add(names)

    def restore_secrets(self) -> None:
        """Redis deletes the config and context of a run that it takes for abandoned, so write them again."""
        for scope in list(self.scopes):
            if not scope.is_task:
                scope.surroundings.put_secrets(self.journal)

    def stop(self, error: BaseException, *, withdraw: bool = False) -> None:
        """With `withdraw`, the calls that its scopes have open are cancelled too."""
        self.error = self.error or error
        for scope in list(self.scopes):
            scope.abort(error, withdraw=withdraw)
        for author in list(self.inner):
            author.stop(error, withdraw=True)

    def close(self) -> None:
        self.router.authors.pop(self.journal.fence, None)

    def would_block_loop(self) -> bool:
        """Whether a wait on this thread would block the loop that a worker's async tasks share."""
        return False

    def give_up_slot(self) -> None:
        """Give up the slot and the permits, to wait for a child."""

    def take_slot_back(self) -> Future[None] | None:
        """Take them back. If that has to wait, the future says when it is done."""
        return None

    @contextlib.contextmanager
    def slot_given_up(self) -> Iterator[None]:
        self.give_up_slot()
        try:
            yield
        finally:
            if slot_back := self.take_slot_back():
                async_bridge.wait(slot_back)
