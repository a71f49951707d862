"""Memory that a worker shares with its keeper, who can then tell what a worker that holds the GIL had got round to."""

import mmap
import time
from collections.abc import Iterable

STUCK_LEASES = 0.6  # A worker that has not read or begun a job for this long is given no more.

_HEARD, _CLAIMED, _DEADLINE, _RING = 0, 1, 2, 3  # These are places in an array of 64-bit numbers.
_RING_LENGTH = 2**16
SIZE = 8 * (_RING + _RING_LENGTH)


class Vitals:
    """Jobs are known here by the number of their grant.

    The worker marks a job and then looks for a claim, and the keeper claims and then looks for marks. So at least one
    of them sees the other, and no job is both begun here and given to another worker.
    """

    def __init__(self, descriptor: int) -> None:
        self._numbers = memoryview(mmap.mmap(descriptor, SIZE)).cast("Q")

    def beat(self) -> None:
        """The worker has just read its inbox."""
        self._numbers[_HEARD] = time.monotonic_ns()

    def silent_for(self) -> float:
        return (time.monotonic_ns() - self._numbers[_HEARD]) / 1e9

    def set_deadline(self, deadline: float | None) -> None:
        """This is the monotonic time of the next time limit that the worker has to enforce."""
        self._numbers[_DEADLINE] = int(min((deadline or 0) * 1e9, 2**63))

    def deadline(self) -> float | None:
        return self._numbers[_DEADLINE] / 1e9 or None

    def begin(self, grant: int) -> bool:
        """Mark the job as begun, and say whether it is still this worker's to run."""
        self._numbers[_RING + grant % _RING_LENGTH] = grant
        return grant > self._numbers[_CLAIMED]

    def claim(self, grants: Iterable[int]) -> set[int]:
        """Those of the jobs that have not begun. From now on they never will."""
        asked = set(grants)
        self._numbers[_CLAIMED] = max(self._numbers[_CLAIMED], *asked, 0)
        # A later job in the same place has overwritten the mark of one that began long ago.
        return {grant for grant in asked if self._numbers[_RING + grant % _RING_LENGTH] < grant}
