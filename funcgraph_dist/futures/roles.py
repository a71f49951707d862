"""What the files of this folder need from the layer above, and from a future."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from contextvars import Context, ContextVar
from typing import Any, Protocol

from funcgraph_dist.futures.call import Call

Callbacks = tuple[tuple[Callable[[Any], object], Context], ...]


class Caller(Protocol):
    """The execution of the function that makes the calls. `Scope` is one, and explains each attribute."""

    name: str
    loop: asyncio.AbstractEventLoop | None
    error: BaseException | None
    main: object
    main_context: Context | None

    def check(self, *, notice: bool = True) -> None: ...


# This is the caller whose function is running in a context.
CALLER: ContextVar[Caller | None] = ContextVar("funcgraph_scope", default=None)


class Slot(Protocol):
    """The caller's place on a worker, which it gives up while it waits. `Author` is one."""

    has_slot: bool

    def would_block_loop(self) -> bool: ...

    def give_up_slot(self) -> None: ...

    def take_slot_back(self) -> Future[None] | None: ...

    def slot_given_up(self) -> AbstractContextManager[None]: ...


class Pending(Protocol):
    """A future, as those who complete it see it. `SyncAsyncFuture` is one."""

    call: Call
    payload: bytes
    error: BaseException | None
    callbacks: Callbacks

    def is_settled(self) -> bool: ...

    def cancel(self) -> bool: ...

    def settle(self) -> None: ...

    def run_callbacks(self) -> None: ...


class Source(Protocol):
    """Where a caller's outcomes come from. `Ledger` is one, and explains each method."""

    def is_open(self, call: Call) -> bool: ...

    def is_replaying(self) -> bool: ...

    def had_one_branch(self) -> bool: ...

    def fetch_payload(self, future: Pending) -> None: ...

    def read_outcome(self, future: Pending) -> None: ...

    def restart_dormant(self) -> None: ...

    def only_long_sleeps(self) -> bool: ...

    def consider_sleeping(self) -> None: ...

    def fail_unsettled(self, error: BaseException) -> None: ...
