"""The waits that a caller gave up, kept so that it gives them up again on replay.

Each time the caller finds a call unfinished (a timeout, a poll, a cancel) that is a miss. Misses between the same two
outcomes make a barrier. On replay no later outcome is released until the caller has missed as often again.
"""

import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Barrier:
    number: int
    after: int  # the order of the latest outcome that had been released
    cause: int  # the order of the failure that the caller was reacting to, or 0
    misses: dict[str, int]  # by the branch that made the call, so that one branch's misses never stand for another's
    elapsed: float = 0  # seconds into the caller; no timeout that it is waiting out again can be longer


class Barriers:
    """True while any recorded barrier is still ahead."""

    def __init__(self, recorded: list[Barrier]) -> None:
        self.missed: int | None = None  # the number of the latest miss's barrier
        self.doubts: dict[int, list[int]] = defaultdict(list)  # see `doubt`
        self.new: list[Barrier] = []
        self.failed_in: dict[int, int] = {}  # by the order of a failure, the branch that made the call
        self._ahead = deque(sorted(recorded, key=lambda barrier: barrier.after))
        self._by_branch: dict[str, deque[Barrier]] = defaultdict(deque)
        self._count = max((barrier.number + 1 for barrier in recorded), default=0)
        self._began = time.monotonic()
        self._held_since: float | None = None
        for barrier in self._ahead:
            for branch in barrier.misses:
                self._by_branch[branch].append(barrier)

    def __bool__(self) -> bool:
        return bool(self._ahead)

    def allow(self, order: int) -> bool:
        if self._ahead and order > self._ahead[0].after:
            return False
        self._held_since = None
        return True

    def held_for(self) -> float:
        """How much longer a barrier may hold. It cannot hold for ever: a deploy may have removed the timeout."""
        if not self._ahead:
            return math.inf
        self._held_since = self._held_since or time.monotonic()
        return self._held_since + self._ahead[0].elapsed + 1 - time.monotonic()

    def skip(self) -> None:
        for branch in self._ahead[0].misses:
            self._by_branch[branch].popleft()
        self._ahead[0].misses.clear()
        self._drop_passed()

    def _drop_passed(self) -> None:
        while self._ahead and not self._ahead[0].misses:
            self._ahead.popleft()
            self._held_since = None

    def repeat(self, branch: int) -> bool:
        """Count the miss as a recorded one, if its branch has any left."""
        if not (barriers := self._by_branch.get(key := str(branch))):
            return False
        barrier = barriers[0]
        self.missed = barrier.number
        barrier.misses[key] -= 1
        if not barrier.misses[key]:
            del barrier.misses[key]
            barriers.popleft()
            self._drop_passed()
        return True

    def record(self, branch: int, after: int, cause: int = 0) -> None:
        if not self.new or (self.new[-1].after, self.new[-1].cause) != (after, cause):
            self.new.append(Barrier(self._count, after, cause, {}))
            self._count += 1
        barrier, key = self.new[-1], str(branch)
        barrier.misses[key] = barrier.misses.get(key, 0) + 1
        barrier.elapsed = time.monotonic() - self._began
        self.missed = barrier.number

    def doubt(self, branch: int, after: int) -> None:
        """A miss during a pause is a TaskGroup unwinding, or a timeout that fell due. The latter's branch goes on."""
        self.doubts[branch].append(after)

    def confirm(self, branch: int) -> None:
        for after in self.doubts.pop(branch, ()):
            self.record(branch, after)

    def detach(self, branch: int) -> None:
        """The branch goes on, so its misses were timeouts of its own that fell due as another's call failed."""
        for barrier in [each for each in self.new if each.cause and self.failed_in.get(each.cause) != branch]:
            for _ in range(barrier.misses.pop(str(branch), 0)):
                self.record(branch, barrier.after)

    def take_new(self) -> list[list[Any]]:
        new, self.new = self.new, []
        return [[each.number, each.after, each.cause, each.misses, each.elapsed] for each in new if each.misses]
