"""An author: whoever holds a fence, and so may write to a run. That is a leg's coordinator, or an attempt of a call."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Protocol

from funcgraph_dist import async_bridge
from funcgraph_dist.calls.reads import Reads
from funcgraph_dist.errors import FuncgraphError, RunCancelledError, StorageError, ThreadBusyError
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import Outcome, pack
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Fenced
from funcgraph_dist.storage.redis.commands import StopReason

if TYPE_CHECKING:
    from funcgraph_dist.calls.inherit import Consulting
    from funcgraph_dist.calls.router import Router
    from funcgraph_dist.calls.scope import Scope


class Host(Protocol):
    """What this process does for its authors. `attempts/process.py` provides it."""

    @property
    def router(self) -> "Router": ...

    @property
    def consulting(self) -> "Consulting": ...

    def local_queue(self) -> str:
        """The queue of the calls that run in this process."""

    def embed(self, queue: str) -> None:
        """Have a Celery worker inside this process serve the queue."""


def stop_error(reason: StopReason, run_id: str) -> FuncgraphError:
    """The error for a word by which the scripts refuse a writer."""
    if reason == "full":
        return StorageError(
            "Redis is out of memory (maxmemory), so it took no new work. Nothing that finished is lost. "
            "Raise the limit or delete threads, then invoke the thread again: with None, if its run had begun."
        )
    if reason == "gone":
        return StorageError(
            f"Redis has lost run {run_id}, or part of it: it came back empty or behind, or keys were deleted. "
            "Turn on appendonly so that a restart keeps the data, and run the thread again."
        )
    if reason == "superseded":
        return ThreadBusyError(
            f"Another process took over run {run_id} while this one's lease had lapsed. Use attach() to follow it."
        )
    return RunCancelledError(f"Run {run_id}, or this call of it, was cancelled, replaced by new input, or deleted.")


def fail_leg(error: bytes) -> Fenced[object]:
    """The command that ends a leg with this error payload, and frees its thread."""
    return commands.close_run(status="failed", outcome=pack(Outcome(error=error)), wait_for_open_calls=False)


class Author:
    """The author of a fence: a coordinator, or one attempt of a call. Its scopes stop when it is stopped."""

    name = ""  # of the call that it is an attempt of
    depth = 0
    has_slot = False
    is_leaf = False  # whether its pool cannot give up a slot, so that it may not have children
    may_sleep = False
    reads: Reads | None = None  # set if a result that is to be cached depends on what it reads
    extra: dict[str, Any] | None = None  # recorded with a started run; see hooks.describe_call

    def __init__(self, journal: Journal, host: Host) -> None:
        self.journal = journal
        self.host = host
        self.router = host.router
        self.sleeps: list[str] = []  # These are the sleeps that it is unwinding for.
        self.scopes: set[Scope] = set()
        self.inner: set[Author] = set()  # of the runs that it has invoked on threads of their own
        self.error: BaseException | None = None
        self.router.authors[journal.fence] = self

    def note_reads(self, names: list[str]) -> None:
        if names and self.reads:
            self.reads.add(names)

    def stop(self, error: BaseException, *, withdraw: bool = False) -> None:
        self.error = self.error or error
        for scope in list(self.scopes):
            scope.abort(error, withdraw=withdraw)
        for author in list(self.inner):
            author.stop(error, withdraw=True)

    def close(self) -> None:
        self.router.authors.pop(self.journal.fence, None)

    def would_block_loop(self) -> bool:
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
            if seated := self.take_slot_back():
                async_bridge.wait(seated)
