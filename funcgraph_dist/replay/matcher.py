"""Matching what a caller asks for with what it asked for before.

Position alone does not identify a call, since concurrent branches issue calls in another order on replay. Arguments
alone do not either, since a call may be repeated. So a call takes the first of these that exists:

1. a record of its own branch with the same task and arguments;
2. such a record of another branch, as when workers share a queue. That is a loan, ended if the owner comes for it;
3. a record of its own branch whose arguments differ in nothing but ids that were just made up for messages.

Failing those it is new, unless its branch made a different call at that position. That is for `mismatches.py`.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol

from funcgraph_dist.replay.branch import Branch, OwnerKey, owners_of
from funcgraph_dist.replay.history import History
from funcgraph_dist.replay.message_ids import MessageIds
from funcgraph_dist.replay.mismatches import Choice, Mismatches
from funcgraph_dist.replay.twins import Rivals, Twins
from funcgraph_dist.replay.views import Alike, Views
from funcgraph_dist.storage.encryption import NO_KEYS, Cipher
from funcgraph_dist.storage.journal.records import Record, Spec, keyed_digest

Pile = list[Record]  # The earliest record is on top, which is the end of the list.
_MayOwn = Callable[[Record], bool]
_ANY_POSITION = -1


class Names(Protocol):
    """What is declared today."""

    def current_name(self, identity: str) -> str: ...

    def is_missing(self, identity: str) -> bool: ...


class Matcher:
    """It reads nothing itself, and calls the functions that it is given only when a decision needs them.

    load            gives the encoded value that a payload stands for
    on_mismatch     gives the choice that the run was resumed with, if any
    message_ids     gives the ids that have been made up for messages in this execution
    answer_to       gives the encoded answer to the question with a record of this name, if it has one
    has_made_calls  says whether the call with a record of this name has made calls of its own
    """

    def __init__(
        self,
        past: Sequence[Record],
        history: History,
        *,
        caller: str,
        is_async: bool,
        is_retry: bool,
        names: Names,
        load: Callable[[bytes], bytes],
        on_mismatch: Callable[[], Choice | None],
        message_ids: Callable[[], MessageIds],
        answer_to: Callable[[str], bytes | None],
        has_made_calls: Callable[[str], bool],
        cipher: Cipher = NO_KEYS,
    ) -> None:
        self.unmatched = {record.name: record for record in past if record.spec.kind != "note"}
        # The caller has records, and has made no new call yet.
        self.replaying = bool(self.unmatched)
        # Each record that is on loan has here the function that takes it back, if that can be done.
        self.lent: dict[str, Callable[[], bool] | None] = {}
        self._history = history
        self._is_async = is_async
        self._names = names
        self._load = load
        self._cipher = cipher
        self._message_ids = message_ids
        self._answer_to = answer_to
        self._has_made_calls = has_made_calls
        self._by_digest: dict[tuple[str, bytes, OwnerKey | None], Pile] = defaultdict(list)
        self._by_position: dict[tuple[str, int, OwnerKey], Pile] = defaultdict(list)
        self._loans: dict[tuple[str, bytes, int, OwnerKey], list[Record]] = defaultdict(list)
        # These are the numbers of recorded branches that no branch of this execution has taken yet.
        self._unclaimed = {record.spec.branch for record in self.unmatched.values()}
        self._new_numbers = itertools.count(max(self._unclaimed, default=-1) + 1)
        self.had_one_branch = len(self._unclaimed) <= 1
        self._views = Views(load, message_ids)
        self._mismatches = Mismatches(caller, history, self._views, on_mismatch, is_retry=is_retry)
        self._twins = Twins(self.unmatched.values(), self._outcome_of)
        tasks = {record.spec.task for record in self.unmatched.values()}
        self._undeclared = {task for task in tasks if names.is_missing(task)}
        self._index(self.unmatched.values())

    def match(
        self,
        spec: Spec,
        values: list[bytes],
        branch: Branch,
        *,
        has_new_answer: bool,
        others_are_behind: bool,
        starts_in_order: Callable[[], bool],
    ) -> Record | None:
        """The record of this call, or None if it is new. `values` are its encoded arguments, keywords sorted.

        has_new_answer     an answer given in this leg may have sent an asyncio task where it has not been before
        others_are_behind  other branches still have recorded outcomes to see
        starts_in_order    says whether this branch makes its first call at a repeatable moment
        """
        may_have_strayed = has_new_answer and self._is_async

        def may_own(record: Record) -> bool:
            if branch.number >= 0:
                return True
            is_for_later = may_have_strayed and others_are_behind and record.spec.after > spec.after
            return record.spec.branch in self._unclaimed and not is_for_later

        if self._undeclared:
            self._learn_names()
        # Rivals are read first, since looking a record up drops spent ones from its pile.
        rivals: Rivals = {}
        if not branch.known and not self.had_one_branch:
            equal = self._by_digest.get((spec.task, spec.digest, None), [])
            rivals = self._twins.rivals(branch, (spec.task, spec.digest), equal)
        record = (
            self._own(spec, branch, may_own)
            or self._reclaim(spec, values, branch)
            or self._borrow(spec, may_have_strayed=may_have_strayed)
        )
        if record is None and (alike := self._alike(spec.task, spec, values, branch)):
            if not branch.known:
                rivals = self._twins.rivals(branch, id(alike.pile), alike.pile)
            record = self._restore(alike, branch, may_own)

        has_twins = bool(rivals) and self._twins.are_several(rivals)
        told_by_order = record is not None and has_twins and not branch.position and starts_in_order()
        if record is None:
            record = self._at_position(spec, values, branch, may_own)
        elif not told_by_order and self._twins.disagree(rivals) and not self._mismatches.may_swap(spec, values):
            record = None
        if record is None:
            self._refuse_renamed(spec, values, branch)
            self.replaying = False
            return None
        self._take(record, spec, branch, may_own, is_sure=told_by_order or not has_twins)
        return record

    def number(self, branch: Branch, recorded: int = -1) -> None:
        """Give a branch its number, at its first call: that of a recorded branch, or else a new one."""
        if recorded < 0 and self.had_one_branch and self._unclaimed:
            recorded = min(self._unclaimed)  # A deploy has changed its first call, or added one.
        self._unclaimed.discard(recorded)
        branch.number = next(self._new_numbers) if recorded < 0 else recorded

    def _take(self, record: Record, spec: Spec, branch: Branch, may_own: _MayOwn, *, is_sure: bool) -> None:
        self.unmatched.pop(record.name, None)
        if branch.number < 0:
            is_that_branch = record.spec.origin == branch.origin and may_own(record)
            self.number(branch, record.spec.branch if is_that_branch else -1)
        if not branch.known:
            self._twins.identify(branch, record, sure=is_sure)
            self._unclaimed.discard(branch.number)
        if self._is_async and record.spec.branch != branch.number:
            self.lent[record.name] = None
            for owner in owners_of(record.spec):
                self._loans[spec.task, spec.digest, record.spec.position, owner].append(record)

    def _index(self, records: Iterable[Record]) -> None:
        aliases: dict[str, list[bytes]] = defaultdict(list)
        for name, digest in self._history.aliases:
            aliases[name].append(digest)
        earliest_first = sorted(records, key=lambda record: record.spec.after)
        for record in reversed(earliest_first):
            spec = record.spec
            task, owners = self._names.current_name(spec.task), owners_of(spec)
            for owner in owners:
                self._by_position[task, spec.position, owner].append(record)
            self._by_position[task, _ANY_POSITION, owners[0]].append(record)
            for digest in (spec.digest, *aliases.get(record.name, ())):
                keyed = keyed_digest(digest, self._cipher)
                for owner_or_any in (None, *owners):
                    self._by_digest[task, keyed, owner_or_any].append(record)

    def _learn_names(self) -> None:
        """A closure, and so its aliases, may be declared by the very caller that is being replayed."""
        for task in [task for task in self._undeclared if not self._names.is_missing(task)]:
            self._undeclared.remove(task)
            if self._names.current_name(task) != task:
                self._index(record for record in self.unmatched.values() if record.spec.task == task)

    def _top(self, pile: Pile | None, branch: Branch | None = None, may_own: _MayOwn = bool) -> Record | None:
        """The earliest record that is still to be had. Spent ones are dropped, which keeps a replay linear."""
        while pile:
            record = pile[-1]
            is_anothers = branch and branch.number < 0 and record.spec.branch not in self._unclaimed
            if record.name in self.unmatched and not is_anothers:
                return record if may_own(record) else None
            pile.pop()
        return None

    def _own(self, spec: Spec, branch: Branch, may_own: _MayOwn) -> Record | None:
        for key in branch.keys:
            if record := self._top(self._by_digest.get((spec.task, spec.digest, key)), branch, may_own):
                return record
        return None

    def _reclaim(self, spec: Spec, values: list[bytes], branch: Branch) -> Record | None:
        """The branch's own record, if that was lent to another and can be taken back."""
        loans = self._loans.get((spec.task, spec.digest, spec.position, branch.key))
        if not loans:
            return None
        record = loans.pop(0)
        if record.name not in self.lent:
            return None
        if take_back := self.lent.pop(record.name):
            return record if take_back() else None
        self._mismatches.spent_loan(spec, values)
        return None

    def _borrow(self, spec: Spec, *, may_have_strayed: bool) -> Record | None:
        record = self._top(self._by_digest.get((spec.task, spec.digest, None)))
        if record and may_have_strayed and spec.kind == "question":
            # An answer cannot be taken back, and to ask twice is better than to act on another branch's approval.
            self._history.mark_stale([record.name])
            return None
        return record

    def _alike(self, task: str, spec: Spec, values: list[bytes], branch: Branch) -> Alike | None:
        """The branch's records of this task that differ from the call only in the made-up ids of messages."""
        keys = [(task, spec.position, branch.key)]
        if self._message_ids():
            # A deploy may have moved the call, and with such ids its digest cannot find it.
            is_heir = branch.number < 0 and self.had_one_branch and self._unclaimed
            number = min(self._unclaimed) if is_heir else branch.number
            keys.append((task, _ANY_POSITION, ("branch", number)))
        for key in keys:
            if key in self._by_position:
                alike = self._views.alike(key, self._by_position[key], spec, values)
                if alike and self._top(alike.pile):
                    return alike
        return None

    def _restore(self, alike: Alike, branch: Branch, may_own: _MayOwn) -> Record | None:
        """The earliest of these records whose ids the call's messages can be given."""
        if self._top(alike.pile, branch):
            earliest_first: Iterable[Record] = reversed(alike.pile)
            for record in earliest_first:
                if record.name in self.unmatched and may_own(record) and self._views.restore(record, alike):
                    return record
        return None

    def _at_position(self, spec: Spec, values: list[bytes], branch: Branch, may_own: _MayOwn) -> Record | None:
        pile = self._by_position.get((spec.task, spec.position, branch.key))
        while pile and self._top(pile, branch, may_own):
            record = pile.pop()
            if record.name not in self._history.stale:
                return self._mismatches.changed_arguments(record, spec, values)
        return None

    def _outcome_of(self, record: Record) -> Hashable:
        if record.spec.kind == "question":
            payload = self._answer_to(record.name)
        elif record.state.get("status") == "done":
            payload = record.outcome
        else:
            return record.name
        # Equal values have different payloads if the keys changed between them.
        return hashlib.sha256(self._load(payload)).digest() if payload and self._cipher.has_keys else payload

    def _refuse_renamed(self, spec: Spec, values: list[bytes], branch: Branch) -> None:
        """A new call may be an old one under a new name, and would then do its work a second time."""
        if spec.kind not in ("call", "nested") or spec.task.endswith(".stream"):
            return
        for task in self._undeclared:
            alike = self._alike(task, spec, values, branch)
            equal = self._by_digest.get((task, spec.digest, None), [])
            for pile in (equal, alike.pile if alike else []):
                while record := self._top(pile):
                    pile.pop()
                    if self._did_work(record) and record.name not in self._history.replaced:
                        self._mismatches.renamed(record, spec, values)
                        return

    def _did_work(self, record: Record) -> bool:
        """A call without a result may still have made calls that finished."""
        if record.spec.kind == "nested" or not self._mismatches.has_no_result(record):
            return True
        return self._has_made_calls(record.name)
