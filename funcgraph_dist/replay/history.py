"""What a caller's records alone do not say about its path. Notes are records too, written as the caller goes on.

kept, dropped  failures, by their order: those that are raised again on replay, and those that no longer are
barriers       the waits that it gave up
lifted         the first of the barriers that go, because that timeout brought it down
stale          records that may lie on a path no longer taken, so that no call is refused for differing from them
replaced       records of tasks that are gone, which a person chose to have run again under another name
aliases        digests that a person matched to records
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from funcgraph_dist.futures import pausing
from funcgraph_dist.replay.missed_waits import Barrier
from funcgraph_dist.storage.journal.records import Record


class _Setback(NamedTuple):
    error: BaseException
    later: int  # where the records that followed it begin
    order: int | None = None  # for a call's failure
    barrier: int | None = None  # for a timeout


class Notes:
    def __init__(self, past: list[Record]) -> None:
        self.kept: set[int] = set()
        self.barriers: list[Barrier] = []
        self.stale: set[str] = set()
        self.replaced: set[str] = set()
        self.aliases: list[tuple[str, bytes]] = []
        self.next: dict[str, Any] = defaultdict(list)  # the note to write when the caller goes on
        self._setbacks: dict[int, _Setback] = {}  # by the id of the error
        self._later: list[str] = []  # the records made or matched since the first setback
        for record in past:
            if record.spec.kind == "note":
                self._read(record.spec.extra or {})

    def _read(self, note: dict[str, Any]) -> None:
        self.kept.update(note.get("kept", ()))
        self.kept.difference_update(note.get("dropped", ()))
        self.barriers += [Barrier(*fields) for fields in note.get("barriers", ())]
        if "lifted" in note or "dropped" in note:
            lifted, dropped = note.get("lifted", math.inf), set(note.get("dropped", ()))
            self.barriers = [each for each in self.barriers if each.number < lifted and each.cause not in dropped]
        self.stale.update(note.get("stale", ()))
        self.replaced.update(note.get("replaced", ()))
        self.aliases += note.get("aliases", ())

    def add_failure(self, error: BaseException, order: int) -> None:
        # Splitting a group, as `except*` does, makes a new one; only its members stay the same objects.
        for each in pausing.chain(error) if isinstance(error, BaseExceptionGroup) else [error]:
            self._setbacks[id(each)] = _Setback(each, len(self._later), order=order)
        if order not in self.kept:
            self.next["kept"].append(order)

    def add_timeout(self, error: BaseException, barrier: int) -> None:
        self._setbacks.setdefault(id(error), _Setback(error, len(self._later), barrier=barrier))

    def add_step(self, name: str) -> None:
        if self._setbacks:
            self._later.append(name)

    def mark_stale(self, names: Iterable[str]) -> None:
        if new := set(names) - self.stale:
            self.stale |= new
            self.next["stale"] += new

    def mark_replaced(self, name: str) -> None:
        self.replaced.add(name)
        self.next["replaced"].append(name)

    def came_from_calls(self, error: BaseException) -> bool:
        """Whether the error is nothing but the failures of calls."""
        if isinstance(error, BaseExceptionGroup):
            return all(map(self.came_from_calls, error.exceptions))
        return id(error) in self._setbacks and self._setbacks[id(error)].order is not None

    def rewind(self, error: BaseException) -> None:
        """What brought the caller down gets another chance, so what it did after that may not happen again."""
        self.next.pop("kept", None)
        causes = [self._setbacks[id(each)] for each in pausing.chain(error) if id(each) in self._setbacks]
        if not causes:
            return
        if orders := [each.order for each in causes if each.order is not None]:
            self.next["dropped"] = orders
        if barriers := [each.barrier for each in causes if each.barrier is not None]:
            self.next["lifted"] = min(barriers)
        self.mark_stale(self._later[min(each.later for each in causes) :])
