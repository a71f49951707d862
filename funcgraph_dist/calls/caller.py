"""What a ledger and its parts need from the function whose calls they keep."""

from typing import Protocol

from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.surroundings import Surroundings
from funcgraph_dist.futures import roles
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.replay.message_ids import MessageIds


class Caller(roles.Caller, Protocol):
    """`Scope` is one, and explains each member."""

    id: str
    author: Author
    retrying: bool
    can_unwind: bool

    @property
    def surroundings(self) -> Surroundings: ...

    @property
    def message_ids(self) -> MessageIds: ...

    def progress(self) -> None: ...

    def halt(self, error: BaseException) -> None: ...

    def adapt_pause(self, pause: Paused) -> Paused: ...
