"""The chunks of a nested entrypoint's last try, while its body runs afresh.

Its finished tasks do not run again, so their chunks are given from the record. The body writes its own anew, and they
may differ. So each old one only marks a place: what followed it is held back until the body has got that far again.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Sequence

import msgpack

from funcgraph_dist.storage.journal.events import Event
from funcgraph_dist.storage.journal.journal import Journal

WRITTEN = ("custom", "messages")
MARK = "mark"  # An event of this kind stands where a body's chunk was.


def place_of(event: Event) -> tuple[tuple[str, ...], str, int]:
    """A written chunk's namespace, its writer, and its number among the writer's."""
    ns, _, writer, number = msgpack.unpackb(event.payload, unicode_errors="surrogatepass")
    return tuple(ns), writer, number


def identity_of(event: Event, journal: Journal) -> bytes:
    """What a written chunk shares with its repeat. Their payloads differ if the keys changed between the two."""
    if event.kind not in WRITTEN or not journal.cipher.has_keys:
        return event.payload
    _, value, *_ = msgpack.unpackb(event.payload, unicode_errors="surrogatepass")
    return hashlib.sha256(repr(place_of(event)).encode() + journal.fetch(value.data)).digest()


class Held:
    def __init__(self, events: Iterable[Event] = (), given: Sequence[Event] = ()) -> None:
        """`given` are the events that the caller has had since these were set aside."""
        self.events = deque(events)
        if self.events:
            gone = {place_of(event) for event in given if event.kind in WRITTEN}
            numbers = {event.number for event in given}
            self.events = deque(
                event
                for event in self.events
                if event.number not in numbers and not (event.kind == MARK and place_of(event) in gone)
            )

    def before(self, event: Event) -> list[Event]:
        """What must be given ahead of this new event."""
        if not self.events or event.kind in ("tasks", "checkpoints"):  # These only say that the body has begun again.
            return []
        if event.kind in WRITTEN and self.events[0].kind == MARK and place_of(self.events[0]) == place_of(event):
            self.events.popleft()
            return []
        return self.rest()

    def due(self) -> list[Event]:
        """What no longer waits for the body."""
        due = []
        while self.events and self.events[0].kind != MARK:
            due.append(self.events.popleft())
        return due

    def rest(self) -> list[Event]:
        rest = [event for event in self.events if event.kind != MARK]
        self.events.clear()
        return rest
