"""The waits that a caller gave up, kept so that it gives them up again on replay.

Each time the caller finds a call unfinished (a timeout, a poll, a cancel) that is a miss. The misses between the same
two outcomes make one missed wait. On replay no later outcome is released until the caller has missed as often again.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_GRACE_SECONDS = 1


@dataclass(slots=True)
class MissedWait:
    number: int
    # This is the order of the latest outcome that had been released.
    after: int
    # This is the order of the failure that the caller was reacting to, or 0.
    cause: int
    # They are counted by the branch that made the call, so that one branch's misses never stand for another's.
    misses: dict[str, int]
    # The caller had run for this many seconds, so no timeout that it is waiting out again can be longer.
    elapsed: float = 0


class MissedWaits:
    def __init__(self, recorded: Sequence[MissedWait], clock: Callable[[], float] = time.monotonic) -> None:
        # These are on record, and the caller has yet to repeat them.
        self.ahead = deque(sorted(recorded, key=lambda wait: wait.after))
        # These have happened in this execution, and have yet to be recorded.
        self.new: list[MissedWait] = []
        self._latest: int | None = None  # This is the number of the wait missed since the caller's last call.
        self._doubts: dict[int, list[int]] = defaultdict(list)
        self._failed_in: dict[int, int] = {}  # This maps the order of a failure to the branch that made the call.
        self._by_branch: dict[str, deque[MissedWait]] = defaultdict(deque)
        self._count = max((wait.number + 1 for wait in recorded), default=0)
        self._clock = clock
        self._began = clock()
        self._held_since: float | None = None
        for wait in self.ahead:
            for branch in wait.misses:
                self._by_branch[branch].append(wait)

    def allow(self, order: int) -> bool:
        """Whether the outcome with this order may be released."""
        if self.ahead and order > self.ahead[0].after:
            return False
        self._held_since = None
        return True

    def seconds_to_hold(self) -> float:
        """How much longer outcomes may be held back. It is not for ever, since a deploy may have removed a timeout."""
        if not self.ahead:
            return math.inf
        now = self._clock()
        if self._held_since is None:
            self._held_since = now
        return self._held_since + self.ahead[0].elapsed + _GRACE_SECONDS - now

    def skip(self) -> None:
        """Stop expecting the caller to repeat the next recorded wait."""
        for branch in self.ahead[0].misses:
            self._by_branch[branch].popleft()
        self.ahead[0].misses.clear()
        self._drop_passed()

    def _drop_passed(self) -> None:
        while self.ahead and not self.ahead[0].misses:
            self.ahead.popleft()
            self._held_since = None

    def repeat(self, branch: int) -> bool:
        """Count a miss as a recorded one, if its branch has any left."""
        key = str(branch)
        waits = self._by_branch.get(key)
        if not waits:
            return False
        wait = waits[0]
        self._latest = wait.number
        wait.misses[key] -= 1
        if not wait.misses[key]:
            del wait.misses[key]
            waits.popleft()
            self._drop_passed()
        return True

    def record(self, branch: int, after: int, cause: int = 0) -> None:
        """Count a miss as a new one."""
        if not self.new or (self.new[-1].after, self.new[-1].cause) != (after, cause):
            self.new.append(MissedWait(self._count, after, cause, {}))
            self._count += 1
        wait, key = self.new[-1], str(branch)
        wait.misses[key] = wait.misses.get(key, 0) + 1
        wait.elapsed = self._clock() - self._began
        self._latest = wait.number

    def doubt(self, branch: int, after: int) -> None:
        """Keep aside a miss during a pause. It may be a TaskGroup unwinding, and counts only if its branch goes on."""
        self._doubts[branch].append(after)

    def add_failure(self, order: int, branch: int) -> None:
        self._failed_in[order] = branch

    def branch_goes_on(self, branch: int, handling: BaseException | None) -> int | None:
        """The branch is making a call, perhaps as it handles an error. Returns the wait missed since the last call."""
        if self._doubts:
            for after in self._doubts.pop(branch, ()):
                self.record(branch, after)
        if self.new and (handling is None or isinstance(handling, TimeoutError)):
            self._detach_from_failures(branch)
        latest, self._latest = self._latest, None
        return latest

    @property
    def latest(self) -> int | None:
        """The number of the wait that the caller missed last, unless it has made a call since."""
        return self._latest

    def _detach_from_failures(self, branch: int) -> None:
        """The branch's misses were timeouts of its own, which only happened to fall due as another's call failed."""
        for wait in [each for each in self.new if each.cause and self._failed_in.get(each.cause) != branch]:
            for _ in range(wait.misses.pop(str(branch), 0)):
                self.record(branch, wait.after)

    def take_new(self) -> list[MissedWait]:
        new, self.new = self.new, []
        return [each for each in new if each.misses]
