"""The shape of a command to the Lua library. `commands.py` has one function for each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

T = TypeVar("T", covariant=True)
Argument: TypeAlias = bytes | str | int
Reply: TypeAlias = list[bytes]


@dataclass(slots=True)
class Command(Generic[T]):
    name: str
    arguments: tuple[Argument, ...]
    parse: Callable[[Reply], T]
    fence: str = ""  # This names the author that must fail if Redis will never take the command.
    stores_value: bool = False  # Later commands refer to what this one stores, so it must not fail unnoticed.
    ends_batch: bool = False  # It may take a whole batch's budget, as when it copies a large value.
    # It leaves out pieces that Redis had. If any has gone, Redis stops the batch here, and this is sent in its place.
    in_full: "Callable[[], Command[T]] | None" = None


@dataclass(slots=True)
class Fenced(Generic[T]):
    """A write to a run. It lacks only its author's fence, which the journal adds."""

    name: str
    arguments: tuple[Argument, ...]
    parse: Callable[[Reply], T]
    stores_value: bool = False
    ends_batch: bool = False
    in_full: Callable[[], Command[T]] | None = None

    def under(self, fence: str) -> Command[T]:
        arguments = fence, *self.arguments
        return Command(self.name, arguments, self.parse, fence, self.stores_value, self.ends_batch, self.in_full)
