"""What replay knows of a caller's past beside the records of its calls.

It is stored among those records, in ones of the kind "note", whose fields only this file reads and writes:

kept      the failures, by their order, that the caller went on from; they are raised again on replay
dropped   the failures that brought the caller down after all; those calls run again
barriers  the waits that the caller missed
lifted    the number of a missed wait whose timeout brought the caller down; it and all later ones are forgotten
stale     records that may lie on a path no longer taken, so that no call is refused for differing from them
replaced  records of tasks that are gone, which a person chose to have run again under another name
aliases   the digests of changed calls that a person matched to records
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from funcgraph_dist.replay.missed_waits import MissedWait
from funcgraph_dist.storage.journal.records import Record, Spec


class _Setback(NamedTuple):
    """An error that the caller was given: a call's failure, which has an order, or a missed wait's timeout."""

    error: BaseException  # Holding it keeps its id from being used again.
    steps_before: int
    order: int | None = None
    missed_wait: int | None = None


class History:
    def __init__(self, past: Iterable[Record]) -> None:
        self.missed_waits: list[MissedWait] = []
        self.stale: set[str] = set()
        self.replaced: set[str] = set()
        self.aliases: list[tuple[str, bytes]] = []
        self._kept: set[int] = set()
        self._unwritten: dict[str, Any] = defaultdict(list)
        self._setbacks: dict[int, _Setback] = {}  # The key is the id of the error.
        self._steps: list[str] = []  # These records have been made or matched since the first setback.
        for record in past:
            if record.spec.kind == "note":
                self._read(record.spec.extra or {})

    def _read(self, note: dict[str, Any]) -> None:
        dropped = set(note.get("dropped", ()))
        self._kept.update(note.get("kept", ()))
        self._kept -= dropped
        self.missed_waits += [MissedWait(*fields) for fields in note.get("barriers", ())]
        if "lifted" in note or dropped:
            lifted = note.get("lifted", math.inf)
            self.missed_waits = [
                each for each in self.missed_waits if each.number < lifted and each.cause not in dropped
            ]
        self.stale.update(note.get("stale", ()))
        self.replaced.update(note.get("replaced", ()))
        self.aliases += note.get("aliases", ())

    def take_note(self) -> Spec | None:
        """The record of what has been added since the last one, if anything has."""
        if not self._unwritten:
            return None
        note = Spec("note", "", extra=dict(self._unwritten))
        self._unwritten.clear()
        return note

    def gets_another_chance(self, record: Record) -> bool:
        """Whether the call failed and its caller never went on from that, so that it is to run again."""
        return record.state.get("status") == "failed" and record.state.get("order", 0) not in self._kept

    def add_failure(self, error: BaseException, order: int) -> None:
        # Splitting a group, as `except*` does, makes a new one, and only its members stay the same objects.
        for each in _chain(error) if isinstance(error, BaseExceptionGroup) else [error]:
            self._setbacks[id(each)] = _Setback(each, len(self._steps), order=order)
        if order not in self._kept:
            self._unwritten["kept"].append(order)

    def add_timeouts(self, error: BaseException, missed_wait: int) -> None:
        """Put each `TimeoutError` in the error's chain down to the missed wait with this number."""
        for each in _chain(error):
            if isinstance(each, TimeoutError):
                self._setbacks.setdefault(id(each), _Setback(each, len(self._steps), missed_wait=missed_wait))

    def add_missed_waits(self, waits: Iterable[MissedWait]) -> None:
        self._unwritten["barriers"] = [
            [each.number, each.after, each.cause, each.misses, each.elapsed] for each in waits
        ]

    def add_step(self, name: str) -> None:
        """The caller has made or matched the record with this name."""
        if self._setbacks:
            self._steps.append(name)

    def add_alias(self, name: str, digest: bytes) -> None:
        self._unwritten["aliases"].append([name, digest])

    def mark_stale(self, names: Iterable[str]) -> None:
        if new := set(names) - self.stale:
            self.stale |= new
            self._unwritten["stale"] += new

    def mark_replaced(self, name: str) -> None:
        self.replaced.add(name)
        self._unwritten["replaced"].append(name)

    def came_from_calls(self, error: BaseException) -> bool:
        """Whether the error is nothing but the failures of calls."""
        if isinstance(error, BaseExceptionGroup):
            return all(map(self.came_from_calls, error.exceptions))
        setback = self._setbacks.get(id(error))
        return setback is not None and setback.order is not None

    def rewind(self, error: BaseException) -> None:
        """What brought the caller down gets another chance, so what it did after that may not happen again."""
        self._unwritten.pop("kept", None)
        causes = [self._setbacks[id(each)] for each in _chain(error) if id(each) in self._setbacks]
        if not causes:
            return
        if orders := [each.order for each in causes if each.order is not None]:
            self._unwritten["dropped"] = orders
        if waits := [each.missed_wait for each in causes if each.missed_wait is not None]:
            self._unwritten["lifted"] = min(waits)
        first = min(each.steps_before for each in causes)
        self.mark_stale(self._steps[first:])


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error, its causes and contexts, and the members of any group among them, each once."""
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        each = stack.pop()
        if each is None or id(each) in seen:
            continue
        seen.add(id(each))
        yield each
        stack += [each.__cause__, each.__context__]
        if isinstance(each, BaseExceptionGroup):
            stack += each.exceptions
