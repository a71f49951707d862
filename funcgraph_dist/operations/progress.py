"""Counting a run's calls as it goes. It reads only new events, through the partition, so it works embedded too."""

from collections import Counter

from funcgraph_dist.storage.journal import events
from funcgraph_dist.storage.journal.journal import Journal

_STATUSES = {
    **dict.fromkeys(("call", "paused"), "waiting"),
    **dict.fromkeys(("done", "cached"), "done"),
    **dict.fromkeys(("failed", "lost", "unknown", "corrupt"), "failed"),
    **dict.fromkeys(("cancelled", "purged", "revoked"), "cancelled"),
    "retry": "retrying",
}


class Tally:
    def __init__(self, journal: Journal, after: int = 0) -> None:
        self._journal = journal
        self._after = after
        self._calls: dict[str, str] = {}

    def read(self) -> Counter[str]:
        """How many calls are waiting, running, retrying, done, failed and cancelled."""
        while page := events.read(self._journal, self._after):
            self._after = page[-1].number
            self._calls |= {event.subject: _STATUSES[event.kind] for event in page if event.kind in _STATUSES}
        counts = Counter(self._calls.values())
        for name in self._held():
            if self._calls.get(name) == "waiting":
                counts.update(waiting=-1, running=1)
        return counts

    def _held(self) -> set[str]:
        """The start of an attempt is no event, so ask what each process holds."""
        partition, prefix = self._journal.partition, f"{self._journal.run_id}-"
        (ids,) = partition.read(("HKEYS", partition.keys("processes")))
        found = partition.read(*(("HKEYS", partition.keys("held", id.decode())) for id in ids))
        fences = (fence.decode() for held in found for fence in held)
        return {fence.removeprefix(prefix).partition("#")[0] for fence in fences if fence.startswith(prefix)}
