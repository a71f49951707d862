"""The attempts that have given up their slots to wait, and the calls that this process refuses because of them."""

import threading
from collections import Counter, defaultdict

from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.commands import Refusals
from funcgraph_dist.storage.redis.lanes import Lane, SlotKind
from funcgraph_dist.storage.redis.partition import Partition

# Past this many waiting attempts, a process takes no more of any group that makes up an eighth of them.
_MOST_WAITING: dict[SlotKind, int] = {"sync": 256, "local": 256, "async": 10_000, "local-async": 10_000}
_NO_DEPTH = 10**9


class Slots:
    """An attempt waits only for calls that are deeper, or whose run has a higher rank (see `commands.need_run`).

    So whichever groups are refused, some group is open to what they wait for, and the work goes on with a bounded
    number of threads. A worker that is shutting down takes nothing but what its waiting attempts may need.
    """

    def __init__(self, partition: Partition) -> None:
        # Refusals are worked out and queued under this lock, or older ones could be sent after newer ones.
        self.lock = threading.RLock()
        self.is_draining = False
        self.loop_is_stuck = False
        self._partition = partition
        self._waiting: dict[SlotKind, Counter[tuple[int, int, str]]] = defaultdict(Counter)

    def count_waiting(self, lane: Lane, change: int) -> None:
        counts, group = self._waiting[lane.kind], (lane.depth, lane.rank, lane.task)
        counts[group] += change
        if not counts[group]:
            del counts[group]

    def refusals(self) -> Refusals:
        with self.lock:
            crowded = [
                group
                for kind, counts in self._waiting.items()
                if counts.total() >= _MOST_WAITING[kind]
                for group, count in counts.items()
                if count >= _MOST_WAITING[kind] // 8
            ]
            least_depth = None
            if self.is_draining:
                depths = [depth + 1 for counts in self._waiting.values() for depth, _, _ in counts]
                least_depth = min(depths, default=_NO_DEPTH)
            return Refusals(crowded, least_depth, self.loop_is_stuck)

    def send_refusals(self) -> None:
        with self.lock:
            self._partition.send(commands.set_refusals(refusals=self.refusals()))

    def set_loop_stuck(self, is_stuck: bool) -> None:
        self.loop_is_stuck = is_stuck
        self.send_refusals()
