"""Matching what a caller asks for with what it asked for before.

Position alone does not identify a call, since concurrent branches issue calls in another order on replay. Arguments
alone do not either, since callers put fresh ids in them. So a call takes the first of these that exists:

1. a record of its own branch with the same task and arguments;
2. such a record of another branch, as when workers share a queue. That is a loan, ended if the owner comes for it;
3. the record at its position, if the arguments differ in nothing but made-up values.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from funcgraph_dist import codec
from funcgraph_dist.calls import madeup
from funcgraph_dist.calls.branches import Branch, Seat
from funcgraph_dist.calls.notes import Notes
from funcgraph_dist.errors import ReplayError
from funcgraph_dist.storage.records import Record, Spec, short_name
from funcgraph_dist.types import CONF

if TYPE_CHECKING:
    from funcgraph_dist.calls.scope import Scope

logger = logging.getLogger("funcgraph_dist")

Pile = list[Record]  # with the earliest on top, at the end


class Replay:
    def __init__(self, scope: "Scope", past: list[Record], notes: Notes) -> None:
        self.unmatched = {record.name: record for record in past if record.spec.kind != "note"}
        self.replaying = bool(self.unmatched)
        self.given: list[bytes] = []  # outcomes and answers that have not been searched for ids yet
        self.lent: dict[str, Callable[[], bool] | None] = {}  # by record: how to take it back, if that can be done
        self._scope = scope
        self._notes = notes
        self._by_digest: dict[tuple[str, bytes, Seat | None], Pile] = defaultdict(list)
        self._by_position: dict[tuple[str, int, Seat], Pile] = defaultdict(list)
        self._by_shape: dict[tuple[str, int, Seat], dict[str, Pile]] = {}
        self._loans: dict[tuple[str, bytes, int, Seat], Pile] = defaultdict(list)
        self._unadopted = {record.spec.branch for record in self.unmatched.values()}
        self._numbers = itertools.count(max(self._unadopted, default=-1) + 1)
        self.single_branch = len(self._unadopted) <= 1
        self._known: set[str] | None = None
        self._renewed: set[tuple[str, str]] = set()
        for record in sorted(self.unmatched.values(), key=lambda record: record.spec.after)[::-1]:
            self._index(record, record.spec.digest)
            for seat in _seats(record.spec):
                self._by_position[record.spec.task, record.spec.position, seat].append(record)
        for name, digest in notes.aliases:
            self._index(self.unmatched[name], digest)

    def _index(self, record: Record, digest: bytes) -> None:
        for seat in (None, *_seats(record.spec)):
            self._by_digest[record.spec.task, digest, seat].append(record)

    def match(self, spec: Spec, values: list[bytes], branch: Branch, *, news: bool, behind: bool) -> Record | None:
        """The record of this call, or None if it is new. `values` are its encoded arguments, keywords sorted.

        With `news`, a new answer may have sent this asyncio task where it has not been before. `behind` says that
        other branches still have recorded outcomes to see.
        """

        def may_own(record: Record) -> bool:
            if branch.number >= 0:
                return True
            theirs = record.spec
            return theirs.branch in self._unadopted and not (news and behind and theirs.after > spec.after)

        record = (
            self._top(self._by_digest.get((spec.task, spec.digest, branch.seat)), branch, may_own)
            or self._reclaim(spec, values, branch)
            or self._borrow(spec, news=news)
            or self._at_position(spec, values, branch, may_own)
        )
        if record is None:
            self.replaying = False
            return None
        self.unmatched.pop(record.name, None)
        if branch.number < 0:
            self.number(branch, record.spec.branch if record.spec.origin == branch.origin and may_own(record) else -1)
        if self._scope.loop and record.spec.branch != branch.number:
            self.lent[record.name] = None
            for seat in _seats(record.spec):
                self._loans[spec.task, spec.digest, record.spec.position, seat].append(record)
        return record

    def number(self, branch: Branch, recorded: int = -1) -> None:
        if recorded < 0 and self.single_branch and self._unadopted:  # a deploy changed its first call, or added one
            recorded = min(self._unadopted)
        self._unadopted.discard(recorded)
        branch.number = next(self._numbers) if recorded < 0 else recorded

    def _top(
        self, pile: Pile | None, branch: Branch | None = None, may_own: Callable[[Record], bool] = bool
    ) -> Record | None:
        """The earliest record that is still to be had. Spent ones are dropped, which keeps a replay linear."""
        while pile:
            record = pile[-1]
            taken = branch and branch.number < 0 and record.spec.branch not in self._unadopted
            if record.name in self.unmatched and not taken:
                return record if may_own(record) else None
            pile.pop()
        return None

    def _borrow(self, spec: Spec, *, news: bool) -> Record | None:
        record = self._top(self._by_digest.get((spec.task, spec.digest, None)))
        if record and news and spec.kind == "question":
            # An answer cannot be taken back, and to ask twice is better than to act on another branch's approval.
            self._notes.mark_stale([record.name])
            return None
        return record

    def _reclaim(self, spec: Spec, values: list[bytes], branch: Branch) -> Record | None:
        loans = self._loans.get((spec.task, spec.digest, spec.position, branch.seat))
        if not loans or (record := loans.pop(0)).name not in self.lent:
            return None
        if take_back := self.lent.pop(record.name):
            return record if take_back() else None
        if self._choice() is None:
            raise ReplayError(
                f"Two branches of '{self._scope.name}' call {_show(spec, self._view(values, spec))}, and one was given "
                "the other's outcome. Make the two calls differ, or resume with configurable['on_replay_mismatch'] "
                "set to 'rerun'."
            )
        return None

    def _at_position(
        self, spec: Spec, values: list[bytes], branch: Branch, may_own: Callable[[Record], bool]
    ) -> Record | None:
        key = spec.task, spec.position, branch.seat
        if not (pile := self._by_position.get(key)) and key not in self._by_shape:
            return None
        if pile and key not in self._by_shape:
            self._by_shape[key] = defaultdict(list)
            for record in pile:
                self._by_shape[key][madeup.shape(self._recorded_view(record.spec))].append(record)
        view = self._view(values, spec)
        alike = self._by_shape[key][madeup.shape(view)]
        if self._top(alike, branch):
            earliest_first: Iterator[Record] = reversed(alike)
            for record in earliest_first:
                if record.name in self.unmatched and may_own(record) and self._only_made_up(record.spec, spec, view):
                    return record
        while pile and self._top(pile, branch, may_own):
            if (record := pile.pop()).name not in self._notes.stale:
                return self._mismatch(record, spec, view)
        return None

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

    def _choice(self) -> str | None:
        choice: str | None = self._scope.frame.config[CONF].get("on_replay_mismatch")
        return "rerun" if self._scope.retrying else choice if choice in ("reuse", "rerun") else None

    def _mismatch(self, record: Record, spec: Spec, view: list[Any]) -> Record | None:
        if (choice := self._choice()) is None:
            raise ReplayError(
                f"'{self._scope.name}' now calls {_show(spec, view)} where it called "
                f"{_show(record.spec, self._recorded_view(record.spec))} before. Nothing was changed. Undo what "
                "changed the arguments, or resume with configurable['on_replay_mismatch'] set to 'reuse' or 'rerun'."
            )
        if choice == "rerun":
            self._notes.mark_stale([record.name])
            return None
        self._notes.next["aliases"].append([record.name, spec.digest])
        return record


def _seats(spec: Spec) -> tuple[Seat, ...]:
    """Who may own the record: its branch and, if it is that branch's first, any that starts from the same origin."""
    own = ("branch", spec.branch)
    return (own,) if spec.position else (own, ("origin", spec.origin))


def _show(spec: Spec, view: list[Any]) -> str:
    arguments = [
        *(f"{value!r:.200}" for value in view[0]),
        *(f"{key}={value!r:.200}" for key, value in view[1].items()),
    ]
    return f"{short_name(spec.task)}({', '.join(arguments):.600})"
