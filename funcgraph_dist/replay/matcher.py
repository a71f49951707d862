"""Matching what a caller asks for with what it asked for before.

Position alone does not identify a call, since concurrent branches issue calls in another order on replay. Arguments
alone do not either, since a call may be repeated. So a call takes the first of these that exists:

1. a record of its own branch with the same task and arguments;
2. such a record of another branch, as when workers share a queue. That is a loan, ended if the owner comes for it;
3. a record of its own branch whose arguments differ in nothing but ids that were just made up for messages.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING

from funcgraph_dist.calls import registry
from funcgraph_dist.calls.branches import Branch, Seat, place_of
from funcgraph_dist.calls.questions import Questions
from funcgraph_dist.errors import ReplayError
from funcgraph_dist.replay.history import Notes
from funcgraph_dist.replay.twins import Twins
from funcgraph_dist.replay.views import Alike, Views
from funcgraph_dist.storage.journal.records import Record, Spec, scope_of
from funcgraph_dist.types import CONF

if TYPE_CHECKING:
    from funcgraph_dist.calls.scope import Scope

Pile = list[Record]  # with the earliest on top, at the end
_ANYWHERE = -1  # as a position


class Replay:
    def __init__(self, scope: "Scope", past: list[Record], notes: Notes, questions: Questions) -> None:
        self.unmatched = {record.name: record for record in past if record.spec.kind != "note"}
        self.replaying = bool(self.unmatched)
        self.lent: dict[str, Callable[[], bool] | None] = {}  # by record: how to take it back, if that can be done
        self._scope = scope
        self._notes = notes
        self._questions = questions
        self._by_digest: dict[tuple[str, bytes, Seat | None], Pile] = defaultdict(list)
        self._by_position: dict[tuple[str, int, Seat], Pile] = defaultdict(list)
        self._loans: dict[tuple[str, bytes, int, Seat], Pile] = defaultdict(list)
        self._unadopted = {record.spec.branch for record in self.unmatched.values()}
        self._numbers = itertools.count(max(self._unadopted, default=-1) + 1)
        self.single_branch = len(self._unadopted) <= 1
        self._views = Views(scope)
        self._twins = Twins(self.unmatched.values(), self._outcome_of)
        tasks = {record.spec.task for record in self.unmatched.values()}
        self._undeclared = {task for task in tasks if registry.is_missing(task)}
        self._index(self.unmatched.values())

    def _index(self, records: Iterable[Record]) -> None:
        reused: dict[str, list[bytes]] = defaultdict(list)
        for name, digest in self._notes.aliases:
            reused[name].append(digest)
        for record in sorted(records, key=lambda record: record.spec.after)[::-1]:
            spec, seats = record.spec, _seats(record.spec)
            task = registry.current_name(spec.task)
            for seat in seats:
                self._by_position[task, spec.position, seat].append(record)
            self._by_position[task, _ANYWHERE, seats[0]].append(record)
            for digest in (spec.digest, *reused.get(record.name, ())):
                for owner in (None, *seats):
                    self._by_digest[task, digest, owner].append(record)

    def _learn_names(self) -> None:
        """A closure, and so its aliases, may be declared by the very caller that is being replayed."""
        for task in [task for task in self._undeclared if not registry.is_missing(task)]:
            self._undeclared.remove(task)
            if registry.current_name(task) != task:
                self._index(record for record in self.unmatched.values() if record.spec.task == task)

    def match(
        self, spec: Spec, values: list[bytes], branch: Branch, *, news: bool, behind: bool, in_order: Callable[[], bool]
    ) -> Record | None:
        """The record of this call, or None if it is new. `values` are its encoded arguments, keywords sorted.

        With `news`, a new answer may have sent this asyncio task where it has not been before. `behind` says that
        other branches still have recorded outcomes to see. `in_order` tells whether the branch starts in a repeatable
        order.
        """

        def may_own(record: Record) -> bool:
            if branch.number >= 0:
                return True
            theirs = record.spec
            return theirs.branch in self._unadopted and not (news and behind and theirs.after > spec.after)

        if self._undeclared:
            self._learn_names()
        call: Hashable = spec.task, spec.digest
        equal = self._by_digest.get((spec.task, spec.digest, None), [])
        # These are read first, since looking a record up drops spent ones from its pile.
        rivals = {} if branch.known or self.single_branch else self._twins.rivals(branch, call, equal)
        record = (
            self._own(spec, branch, may_own) or self._reclaim(spec, values, branch) or self._borrow(spec, news=news)
        )
        if record is None and (alike := self._alike(spec.task, spec, values, branch)):
            if not branch.known:
                rivals = self._twins.rivals(branch, id(alike.pile), alike.pile)
            record = self._restore(alike, branch, may_own)
        ordered = bool(record and rivals) and self._twins.are_several(rivals) and not branch.position and in_order()
        if record and not ordered and self._twins.disagree(rivals) and not self._may_swap(spec, values):
            record = None
        elif record is None:
            record = self._at_position(spec, values, branch, may_own)
        if record is None:
            self._refuse_renamed(spec, values, branch)
            self.replaying = False
            return None
        self.unmatched.pop(record.name, None)
        if branch.number < 0:
            self.number(branch, record.spec.branch if record.spec.origin == branch.origin and may_own(record) else -1)
        if not branch.known:
            self._twins.identify(branch, record, sure=ordered or not self._twins.are_several(rivals))
            self._unadopted.discard(branch.number)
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

    def _own(self, spec: Spec, branch: Branch, may_own: Callable[[Record], bool]) -> Record | None:
        seats = [(f"place {branch.place}", branch.origin), branch.seat] if branch.number < 0 else [branch.seat]
        for seat in seats:
            if record := self._top(self._by_digest.get((spec.task, spec.digest, seat)), branch, may_own):
                return record
        return None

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
                f"Two branches of '{self._scope.name}' call {self._views.show(spec, values)}, and one was given "
                "the other's outcome. Make the two calls differ, or resume with configurable['on_replay_mismatch'] "
                "set to 'rerun'."
            )
        return None

    def _alike(self, task: str, spec: Spec, values: list[bytes], branch: Branch) -> Alike | None:
        keys = [(task, spec.position, branch.seat)]
        if self._scope.message_ids:  # its digest cannot find a call that a deploy has moved
            is_heir = branch.number < 0 and self.single_branch and self._unadopted
            keys.append((task, _ANYWHERE, ("branch", min(self._unadopted) if is_heir else branch.number)))
        for key in keys:
            alike = self._views.alike(key, self._by_position[key], spec, values) if key in self._by_position else None
            if alike and self._top(alike.pile):
                return alike
        return None

    def _restore(self, alike: Alike, branch: Branch, may_own: Callable[[Record], bool]) -> Record | None:
        if self._top(alike.pile, branch):
            earliest_first: Iterator[Record] = reversed(alike.pile)
            for record in earliest_first:
                if record.name in self.unmatched and may_own(record) and self._views.restore(record, alike):
                    return record
        return None

    def _at_position(
        self, spec: Spec, values: list[bytes], branch: Branch, may_own: Callable[[Record], bool]
    ) -> Record | None:
        pile = self._by_position.get((spec.task, spec.position, branch.seat))
        while pile and self._top(pile, branch, may_own):
            if (record := pile.pop()).name not in self._notes.stale:
                return self._mismatch(record, spec, values)
        return None

    def _chosen(self) -> str | None:
        choice: str | None = self._scope.surroundings.config[CONF].get("on_replay_mismatch")
        return choice if choice in ("reuse", "rerun") else None

    def _choice(self) -> str | None:
        return "rerun" if self._scope.retrying else self._chosen()

    def _has_no_result(self, record: Record) -> bool:
        """Whether the call would run afresh anyway, having failed for good or never started."""
        state = record.state
        if state.get("status") == "failed":
            return state["order"] not in self._notes.kept
        return state.get("status") == "cancelled" and not state.get("attempt")

    def _mismatch(self, record: Record, spec: Spec, values: list[bytes]) -> Record | None:
        if (choice := "rerun" if self._has_no_result(record) else self._choice()) is None:
            raise ReplayError(
                f"'{self._scope.name}' now calls {self._views.show(spec, values)} where it called "
                f"{self._views.show(record.spec)} before. Nothing was changed. Move whatever differs each time, such "
                "as ids, clocks and the order of sets, into a task. To go on with this run, undo the change, "
                "or resume with configurable['on_replay_mismatch'] set to 'reuse' or 'rerun'."
            )
        if choice == "rerun":
            self._notes.mark_stale([record.name])
            return None
        self._notes.next["aliases"].append([record.name, spec.digest])
        return record

    def _outcome_of(self, record: Record) -> Hashable:
        if record.spec.kind == "question":
            return self._questions.given_to(record.name)
        return record.outcome if record.state.get("status") == "done" else record.name

    def _may_swap(self, spec: Spec, values: list[bytes]) -> bool:
        if (choice := self._chosen()) is None:
            raise ReplayError(
                f"Several threads or asyncio tasks of '{self._scope.name}' call {self._views.show(spec, values)} "
                "in no repeatable order, so there is no telling which outcome is whose. Nothing was changed. Give each "
                "an argument of its own. If any of them may have any outcome, resume with "
                "configurable['on_replay_mismatch'] set to 'reuse'."
            )
        return choice == "reuse"

    def _refuse_renamed(self, spec: Spec, values: list[bytes], branch: Branch) -> None:
        """A new call may be an old one under a new name, and would then do its work a second time."""
        if spec.kind not in ("call", "nested") or spec.task.endswith(".stream"):
            return None
        for task in self._undeclared:
            alike = self._alike(task, spec, values, branch)
            for pile in (self._by_digest.get((task, spec.digest, None), []), alike.pile if alike else []):
                while record := self._top(pile):
                    if self._did_work(pile.pop()) and record.name not in self._notes.replaced:
                        return self._renamed(record, spec, values)
        return None

    def _did_work(self, record: Record) -> bool:
        if record.spec.kind == "nested" or not self._has_no_result(record):
            return True
        return bool(self._scope.journal.get([f"{scope_of(record.name)}.length"])[0])  # its own calls may have finished

    def _renamed(self, record: Record, spec: Spec, values: list[bytes]) -> None:
        if self._chosen() != "rerun":
            raise ReplayError(
                f"'{self._scope.name}' now calls {self._views.show(spec, values)}, and it called '{record.spec.task}', "
                f"which is no longer declared, with the same arguments. Nothing was changed. If that was renamed, "
                f"declare '{spec.task}' with aliases=[\"{record.spec.task}\"]. If the new call should run, resume "
                "with configurable['on_replay_mismatch'] set to 'rerun'."
            )
        self._notes.mark_replaced(record.name)


def _seats(spec: Spec) -> tuple[Seat, ...]:
    """Who may own the record: its branch and, if it is that branch's first, any that starts from the same origin."""
    own = ("branch", spec.branch)
    return (own,) if spec.position else (own, ("origin", spec.origin), (f"place {place_of(spec)}", spec.origin))
