"""Matching what a caller asks for with what it asked for before.

Position alone does not identify a call, since concurrent branches issue calls in another order on replay. Arguments
alone do not either, since callers put fresh ids in them. So match on the task and a digest of the arguments, break ties
by branch and position, and fall back on position only for arguments that differ in nothing but made-up values.
"""

import itertools
import logging
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from funcgraph_dist import codec
from funcgraph_dist.calls import madeup
from funcgraph_dist.calls.completions import Barrier
from funcgraph_dist.errors import ReplayError
from funcgraph_dist.storage.records import Record, Spec, short_name
from funcgraph_dist.types import CONF

if TYPE_CHECKING:
    from funcgraph_dist.calls.scope import Scope

logger = logging.getLogger("funcgraph_dist")


@dataclass(slots=True)
class Branch:
    """A thread or an asyncio task within the caller. It takes the number of the first record that it matches."""

    number: int | None = None
    position: int = 0


class Replay:
    """The caller's notes, in `Spec.extra`, amend its records: `kept` and `dropped` list failures by their order,
    `barriers` its misses, `stale` the records that no longer hold their position, `aliases` digests that a person
    matched to records, and `timed_out` undoes the latest barrier.
    """

    def __init__(self, scope: "Scope", records: list[Record]) -> None:
        self._scope = scope
        self.kept: set[int] = set()
        self.barriers: list[Barrier] = []
        self.note: dict[str, Any] = {}  # for the next note
        self._unmatched = {record.name: record for record in records if record.spec.kind != "note"}
        self._stale: set[str] = set()
        self._by_digest: dict[tuple[str, bytes], dict[int, list[Record]]] = defaultdict(dict)
        self._by_position: dict[tuple[str, int], dict[int, list[Record]]] = defaultdict(dict)
        for record in records:
            if record.spec.kind == "note":
                self._read_note(record.spec.extra or {})
        # Each list, and each dict of branches, ends with its earliest record.
        for record in sorted(self._unmatched.values(), key=lambda record: record.spec.branch)[::-1]:
            spec = record.spec
            self._by_digest[spec.task, spec.digest].setdefault(spec.branch, []).append(record)
            if record.name not in self._stale:
                self._by_position[spec.task, spec.position].setdefault(spec.branch, []).append(record)
        self._unadopted = {record.spec.branch for record in self._unmatched.values()}
        self._numbers = itertools.count(max(self._unadopted, default=-1) + 1)
        self.single_branch = len(self._unadopted) <= 1
        self.replaying = bool(self._unmatched)
        self.branches: weakref.WeakKeyDictionary[Any, Branch] = weakref.WeakKeyDictionary()
        self.given: list[bytes] = []  # results and answers that have not been searched for ids yet
        self._known: set[str] | None = None
        self._renewed: set[tuple[str, str]] = set()

    def _read_note(self, note: dict[str, Any]) -> None:
        self.kept.update(note.get("kept", ()))
        self.kept.difference_update(note.get("dropped", ()))
        self.barriers += [Barrier(*fields) for fields in note.get("barriers", ())]
        if note.get("timed_out") and self.barriers:
            self.barriers.pop()
        self._stale.update(note.get("stale", ()))
        for name, digest in note.get("aliases", ()):
            record = self._unmatched[name]
            self._by_digest[record.spec.task, digest].setdefault(record.spec.branch, []).append(record)

    @property
    def has_unmatched(self) -> bool:
        return bool(self._unmatched)

    def match(self, spec: Spec, values: list[bytes], branch: Branch) -> Record | None:
        """The record of this call, or None if it is new. `values` are its encoded arguments, keywords sorted."""
        record = None
        if self._unmatched:
            same = self._by_digest.get((spec.task, spec.digest))
            record = (same and self._first(same, branch)) or self._at_position(spec, values, branch)
        if record:
            del self._unmatched[record.name]
        else:
            self.replaying = False
        if branch.number is None:
            branch.number = self._adopt(record)
        return record

    def _adopt(self, record: Record | None) -> int:
        if record and record.spec.branch in self._unadopted:
            number = record.spec.branch
        elif self.single_branch and self._unadopted:  # a deploy changed the first call, or added one before it
            number = min(self._unadopted)
        else:
            return next(self._numbers)
        self._unadopted.discard(number)
        return number

    def _top(self, by_branch: dict[int, list[Record]], number: int) -> Record | None:
        records = by_branch.get(number, [])
        while records and records[-1].name not in self._unmatched:
            records.pop()
        if not records:
            by_branch.pop(number, None)
        return records[-1] if records else None

    def _first(self, by_branch: dict[int, list[Record]], branch: Branch) -> Record | None:
        if branch.number is not None:
            if record := self._top(by_branch, branch.number):
                return record
        elif record := next(self._newcomers(by_branch), None):
            return record
        while by_branch:
            if record := self._top(by_branch, next(reversed(by_branch))):
                return record
        return None

    def _newcomers(self, by_branch: dict[int, list[Record]]) -> Iterator[Record]:
        """The records that could be the first of a branch that has not shown up yet, earliest first."""
        while by_branch and not self._top(by_branch, next(reversed(by_branch))):
            pass
        for number in reversed(by_branch):
            if number in self._unadopted and (record := by_branch[number][-1]).name in self._unmatched:
                yield record

    def _at_position(self, spec: Spec, values: list[bytes], branch: Branch) -> Record | None:
        by_branch = self._by_position.get((spec.task, branch.position))
        if not by_branch:
            return None
        rivals = self._newcomers(by_branch) if branch.number is None else [self._top(by_branch, branch.number)]
        first, view = None, self._view(values, spec)
        for record in filter(None, rivals):
            first = first or record
            if self._only_made_up(record.spec, spec, view):
                return record
        return first and self._mismatch(first, spec, view)

    def _view(self, values: list[bytes], spec: Spec) -> list[Any]:
        views = [codec.plain(self._scope.journal.fetch(value)) for value in values]
        return [views[: len(spec.args)], dict(zip(sorted(spec.kwargs), views[len(spec.args) :], strict=True))]

    def _recorded_view(self, spec: Spec) -> list[Any]:
        return self._view([*spec.args, *(spec.kwargs[name] for name in sorted(spec.kwargs))], spec)

    def _only_made_up(self, recorded: Spec, spec: Spec, view: list[Any]) -> bool:
        pairs = madeup.differences(self._recorded_view(recorded), view)
        if not pairs:
            return pairs is not None
        if recorded.code != spec.code:
            return False
        if self._known is None:
            self._known = set()
            self.given += self._scope.given()
        while self.given:
            self._known.update(madeup.tokens(codec.plain(self._scope.journal.fetch(self.given.pop()))))
        # A pair that was accepted before stays so, even if a task has since echoed the old value in its result.
        fresh = set(pairs) - self._renewed
        if any(token in self._known for pair in fresh for token in pair):
            return False
        if not self._renewed:
            logger.warning(
                "'%s' passed '%s' a fresh id or time on replay, and was given the recorded outcome. "
                "Make such values inside a task, so that they stay the same.",
                self._scope.name,
                short_name(spec.task),
            )
        self._renewed |= fresh
        return True

    def _mismatch(self, record: Record, spec: Spec, view: list[Any]) -> Record | None:
        choice = self._scope.frame.config[CONF].get("on_replay_mismatch")
        if self._scope.retrying or choice == "rerun":
            self.note.setdefault("stale", []).append(record.name)
            return None
        if choice == "reuse":
            self.note.setdefault("aliases", []).append([record.name, spec.digest])
            return record
        name = short_name(spec.task)
        raise ReplayError(
            f"'{self._scope.name}' now calls {_show(name, view)} where it called "
            f"{_show(name, self._recorded_view(record.spec))} before. Nothing was changed. Undo what changed the "
            "arguments, or resume with configurable['on_replay_mismatch'] set to 'reuse' or 'rerun'."
        )

    def retire_unmatched(self) -> None:
        """A retry that took another path must not trip over the failed try's calls when it is resumed."""
        if stale := self._unmatched.keys() - self._stale:
            self.note.setdefault("stale", []).extend(stale)


def _show(name: str, view: list[Any]) -> str:
    arguments = [
        *(f"{value!r:.200}" for value in view[0]),
        *(f"{key}={value!r:.200}" for key, value in view[1].items()),
    ]
    return f"{name}({', '.join(arguments):.600})"
