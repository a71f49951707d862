"""Which of a caller's outcomes is next: the earliest by Redis's numbering, unless a missed wait comes before it."""

import heapq
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable

from funcgraph_dist.futures.call import Call
from funcgraph_dist.futures.roles import Pending
from funcgraph_dist.replay.missed_waits import MissedWaits

logger = logging.getLogger("funcgraph_dist")

_Entry = tuple[int, int, Call, Pending]  # The outcome's order comes first, and then something that breaks ties.


class Order:
    def __init__(self, caller: str, missed_waits: MissedWaits, on_wait_passed: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self.latest = 0  # This is the order of the latest outcome that has been released.
        # These two last from the release of a pause, or of a failure, until an async caller has come to rest.
        self.unwinding = False
        self.failing = 0  # This is the failure's order.
        self._caller = caller
        self._missed_waits = missed_waits
        self._on_wait_passed = on_wait_passed
        self._arrivals: deque[_Entry] = deque()
        self._heap: list[_Entry] = []

    def add(self, future: Pending) -> None:
        """The future's outcome has arrived. The listener calls this without the lock, which is held over reads."""
        call = future.call
        self._arrivals.append((call.order, id(call), call, future))

    def is_empty(self) -> bool:
        return not (self._heap or self._arrivals)

    def unreleased(self) -> list[Pending]:
        with self.lock:
            self.peek()
            return [future for *_, future in self._heap]

    def peek(self) -> Pending | None:
        """The future to release now, if any. Call it under the lock."""
        heap, missed_waits = self._heap, self._missed_waits
        while self._arrivals:
            heapq.heappush(heap, self._arrivals.popleft())
        while heap and heap[0][2].withdrawn:
            heapq.heappop(heap)
        while not missed_waits.allow(heap[0][0] if heap else sys.maxsize):
            if missed_waits.seconds_to_hold() > 0:
                return None
            logger.warning("'%s' no longer gives up a wait that it gave up before. Going on.", self._caller)
            self._skip_missed_wait()
        return heap[0][3] if heap else None

    def pop(self) -> int:
        """Take out the future that `peek` gave, under the same hold of the lock. Returns its outcome's order."""
        order = heapq.heappop(self._heap)[0]
        self.latest = max(self.latest, order)
        return order

    def skip_missed_waits(self) -> None:
        """The caller has ended, and nothing is left of it that could repeat one."""
        with self.lock:
            while self._missed_waits.ahead:
                self._skip_missed_wait()

    def _skip_missed_wait(self) -> None:
        self._missed_waits.skip()
        self._on_wait_passed()
