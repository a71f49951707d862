"""Reading a run's event log."""

from typing import NamedTuple

from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage.journal.journal import Journal

PAGE = 500


class Event(NamedTuple):
    number: int
    kind: str
    subject: str
    time: int  # This is in milliseconds.
    payload: bytes


def read(journal: Journal, after: int) -> list[Event]:
    key = journal.partition.keys("events", journal.run_id)
    (entries,) = journal.partition.read(("XRANGE", key, f"0-{after + 1}", "+", "COUNT", PAGE))
    events = [
        Event(int(entry_id[2:]), kind.decode(), subject.decode(), int(time), payload)
        for entry_id, (kind, subject, time, payload) in entries
    ]
    if events and events[0].number != after + 1:
        raise too_old(journal, after)
    return events


def too_old(journal: Journal, after: int) -> StorageError:
    return StorageError(
        f"The events of run {journal.run_id} after number {after} are no longer kept: a run keeps its "
        "latest million, until an hour after it stops. Use result() or get_state() instead."
    )
