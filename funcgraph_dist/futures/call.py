"""The call that a future stands for."""

from collections.abc import Sequence
from dataclasses import dataclass

from funcgraph_dist.storage.redis.commands import CacheRequest
from funcgraph_dist.storage.redis.lanes import Lane


@dataclass(slots=True)
class Queued:
    """A call of a task, which waits in a lane for a slot."""

    task: object  # It is kept for a local call, whose function no worker could look up.
    identity: str
    lane: Lane
    cache: CacheRequest | None
    costs: Sequence[int] = ()
    overrides: str = ""  # These are the options of this one call that its worker applies.
    # These are kept until the call is sent, and only if something listens to that.
    arguments: tuple[tuple[object, ...], dict[str, object]] | None = None


@dataclass(slots=True)
class Sleep:
    milliseconds: int


class Nested:
    """An entrypoint that runs inside its caller."""


@dataclass(slots=True)
class Call:
    name: str
    target: Queued | Sleep | Nested
    n: int = 0  # This is its place among its caller's records.
    branch: int = -1  # This is the branch that its record names.
    status: str = ""
    order: int = 0  # This is its outcome's place among those of the run.
    fetched: bytes = b""  # This is a large outcome that was read ahead, until it is decoded.
    withdrawn: bool = False  # Its outcome is not to be released in turn.
