"""Telling apart branches that begin with the same call.

Those that start in a repeatable order take their records in that order. Any other is known only once it has matched a
record that no other branch could own. Until then it may take a record only if the rival ones have the same outcome.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable

from funcgraph_dist.replay.branch import Branch, place_of
from funcgraph_dist.storage.journal.records import Record

Rivals = dict[Hashable, set[int]]  # This maps an outcome to the numbers of the branches that had it.
_Start = tuple[int, int | None, str | None]  # These are a position, an origin and a place. None stands for any.


class Twins:
    def __init__(self, past: Iterable[Record], outcome_of: Callable[[Record], Hashable]) -> None:
        self._outcome_of = outcome_of
        self._places = {each.spec.branch: place_of(each.spec) for each in past if not each.spec.position}
        self._groups: dict[Hashable, dict[_Start, Rivals]] = {}
        self._known: set[int] = set()
        self._unknown: dict[int, Branch] = {}  # The key is the number that each has taken for now.

    def rivals(self, branch: Branch, call: Hashable, records: Collection[Record]) -> Rivals:
        """Of the records that equal this call, those that could be this branch's."""
        if (groups := self._groups.get(call)) is None:
            groups = self._groups[call] = defaultdict(lambda: defaultdict(set))
            for record in records:
                spec, outcome = record.spec, self._outcome_of(record) if len(records) > 1 else None
                for origin in (spec.origin, None):
                    for place in (self._places.get(spec.branch, ""), None):
                        groups[spec.position, origin, place][outcome].add(spec.branch)
        origin = None if branch.origin in self._unknown else branch.origin
        return groups.get((branch.position, origin, branch.place)) or groups[branch.position, origin, None]

    def are_several(self, rivals: Rivals) -> bool:
        return len(rivals) > 1 or any(len(numbers) > 1 for numbers in rivals.values())

    def disagree(self, rivals: Rivals) -> bool:
        """Whether it matters which of them the branch is."""
        if len(rivals) < 2:
            return False
        unclaimed = [left for numbers in rivals.values() if (left := numbers - self._known)]
        return len(unclaimed) > 1 and len(set().union(*unclaimed)) > 1

    def identify(self, branch: Branch, record: Record, *, sure: bool) -> None:
        """The branch has taken this record, which may prove that it had taken another branch's number."""
        theirs = record.spec.branch
        if not sure:
            self._unknown[branch.number] = branch
            return
        if self._unknown.pop(branch.number, None) and theirs not in self._known:
            if other := self._unknown.pop(theirs, None):
                other.number = branch.number
                self._unknown[other.number] = other
            branch.number = theirs
        branch.known = True
        self._known.add(branch.number)
