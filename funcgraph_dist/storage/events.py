"""Reading a run's event log, and waiting for it to grow without holding a connection."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from typing import NamedTuple

from funcgraph_dist import waiting
from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage.journal import Journal
from funcgraph_dist.storage.link import Link

PAGE = 500


class Event(NamedTuple):
    number: int
    kind: str
    subject: str
    time: int  # ms
    payload: bytes


def read(journal: Journal, after: int) -> list[Event]:
    key = journal.link.keys("events", journal.run_id)
    (entries,) = journal.link.read(("XRANGE", key, f"0-{after + 1}", "+", "COUNT", PAGE))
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


class News:
    """Wakes those in this process who wait for something to happen in a run."""

    def __init__(self, link: Link) -> None:
        self._waiting: dict[str, set[Future[None]]] = {}
        self._lock = threading.RLock()  # the garbage collector may close a stream while this thread has it
        link.handlers[b"news"] = lambda run_id, *_: self.wake(run_id.decode())

    def wake(self, run_id: str) -> None:
        for future in list(self._waiting.get(run_id, ())):
            with contextlib.suppress(InvalidStateError):
                future.set_result(None)

    @contextlib.contextmanager
    def expect(self, run_id: str) -> Iterator[Future[None]]:
        """Enter this before asking for news, so that none is missed. Wait with a timeout: Redis may lose any."""
        future: Future[None] = waiting.Promise()
        with self._lock:  # or one who is leaving could drop the set that this is about to join
            self._waiting.setdefault(run_id, set()).add(future)
        try:
            yield future
        finally:
            with self._lock:
                self._waiting[run_id].discard(future)
                if not self._waiting[run_id]:
                    del self._waiting[run_id]
