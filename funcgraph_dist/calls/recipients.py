"""What the router and the auditor need from those that Redis's messages are for."""

import asyncio
from typing import NamedTuple, Protocol

from funcgraph_dist.calls.surroundings import Surroundings
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.redis.messages import CallSettled


class Writer(Protocol):
    """`Author` is one, and explains each method."""

    journal: Journal

    def stop(self, error: BaseException, *, withdraw: bool = False) -> None: ...

    def restore_secrets(self) -> None: ...


class LocalCall(NamedTuple):
    """What a call that runs in its caller's process takes from that caller."""

    task: object
    surroundings: Surroundings
    loop: asyncio.AbstractEventLoop | None


class OpenCalls(Protocol):
    """One caller's calls without an outcome, by their numbers. `InFlight` is one, and explains each member."""

    prefix: str

    @property
    def author(self) -> Writer: ...

    def numbers(self, *, sleeps_too: bool = True) -> list[int]: ...

    def seen_order(self, n: int) -> int | None: ...

    def local_call(self, n: int) -> LocalCall | None: ...

    def arrive(self, n: int, settled: CallSettled) -> None: ...
