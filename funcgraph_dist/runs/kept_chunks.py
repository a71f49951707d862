"""What a caller has read from a nested stream, kept so that it reads the same again when it is replayed.

The event log expires and a pause may last longer, so the events are copied into the journal, a page at a time.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

from funcgraph_dist.errors import StorageError
from funcgraph_dist.runs import streams
from funcgraph_dist.runs.held import MARK, WRITTEN, Held, identity_of, place_of
from funcgraph_dist.storage.journal import events, fields, records
from funcgraph_dist.storage.journal.events import Event
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import Outcome, pack, unpack
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.types import Chunk

_PAGES_AT_ONCE = 100


class KeptChunks:
    def __init__(
        self, journal: Journal, name: str, past: streams.Chunks, *, ns: tuple[str, ...], logged_before: int
    ) -> None:
        """`name` is that of the stream's record, and `past` makes the chunks of events from earlier executions."""
        self._journal = journal
        self._name = name
        self._past = past
        self._ns = ns
        self._logged_before = logged_before  # The run had logged this many events when this execution began.
        self._pages = 0  # This many pages are kept.
        self._last = 0  # They cover the events up to this one.
        self._given: set[bytes] = set()  # These chunks are from before this execution, and may be written again.
        self._held = Held()

    def replay(self) -> Iterator[Chunk]:
        """What the caller read in its earlier executions, and then what was logged while it was stopping."""
        read = []
        for last, page in self._kept_pages():
            self._pages, self._last = self._pages + 1, last
            read += page
            yield from self._past.of(page)
        self._held = self._still_held(read) if self._pages else Held()
        self._mark_given([*read, *self._held.events])
        if not self._pages:
            self._keep(self._logged_before, [])
        else:
            yield from self._release(self._held.due())
            for page in self._unread(self._last):
                yield from self.read(self._past, page)
                self._mark_given(page)

    def release_rest(self) -> Iterable[Chunk]:
        """The body has ended, so nothing is held back for it any longer."""
        return self._release(self._held.rest())

    def _mark_given(self, page: list[Event]) -> None:
        self._given.update(identity_of(event, self._journal) for event in page if event.kind in WRITTEN)

    def set_aside(self) -> None:
        """Begin the kept pages again. What the last try left is given from `Held`, as the body catches up."""
        pages = list(self._kept_pages())
        read = [event for _, page in pages for event in page]
        last = pages[-1][0] if pages else self._logged_before
        unread = [event for page in self._unread(last) for event in page]
        old = [*read, *self._still_held(read).events]
        self._mark_given(old)
        old += [event for event, _ in self._shown(self._past, unread)]
        self._given.clear()
        self._journal.put(fields.stream_held(self._name), pack(self._without_failed(old)))
        for number in reversed(range(1, len(pages))):
            self._journal.delete(fields.stream_page(self._name, number))
        self._journal.ask(
            commands.put_field(field=fields.stream_page(self._name, 0), value=pack([self._logged_before, []]))
        )

    def _without_failed(self, old: list[Event]) -> list[Event]:
        """A task that failed or was cancelled writes its chunks anew, and so does a body that did not finish."""
        places = {event.number: place_of(event)[:2] for event in old if event.kind in WRITTEN}
        writers = list(set(places.values()))
        calls = {call.name: call.state for call in self._journal.records([name for _, name in writers])}
        ends = map(Outcome.unpack, self._journal.get([fields.node_outcome(name) for _, name in writers]))
        failed = {writer for writer in writers if calls.get(writer[1], {}).get("status") in records.UNSUCCESSFUL}
        bodies = {
            (ns, name)
            for (ns, name), end in zip(writers, ends, strict=True)
            if name not in calls and end.values is None and (ns == self._ns or end.error)
        }
        return [
            event._replace(kind=MARK) if places.get(event.number) in bodies else event
            for event in old
            if places.get(event.number) not in failed
        ]

    def _still_held(self, read: list[Event]) -> Held:
        (data,) = self._journal.get([fields.stream_held(self._name)])
        return Held([Event(*each) for each in unpack(data)], read) if data else Held()

    def _kept_pages(self) -> Iterator[tuple[int, list[Event]]]:
        """Each page comes with the number of the latest event that had been looked at."""
        for start in itertools.count(0, _PAGES_AT_ONCE):
            found = self._journal.get([fields.stream_page(self._name, start + n) for n in range(_PAGES_AT_ONCE)])
            for last, page in map(unpack, filter(None, found)):
                yield last, [Event(*each) for each in page]
            if found[-1] is None:
                return

    def _unread(self, after: int) -> Iterator[list[Event]]:
        """What was logged while the caller was stopping. It never saw these, so it can do without if they expired."""
        with contextlib.suppress(StorageError):
            while page := [event for event in events.read(self._journal, after) if event.number <= self._logged_before]:
                after = page[-1].number
                yield page

    def _shown(self, chunks: streams.Chunks, page: list[Event]) -> list[tuple[Event, list[Chunk]]]:
        """The events that give the caller something new, each with its chunks."""
        made: dict[int, list[Chunk]] = {}
        new = [event for event in page if not self._given or identity_of(event, self._journal) not in self._given]
        for chunk in chunks.of(new):
            made.setdefault(streams.position_of(chunk.cursor, self._journal.run_id)[0], []).append(chunk)
        return [(event, made[event.number]) for event in page if event.number in made]

    def read(self, chunks: streams.Chunks, page: list[Event]) -> Iterable[Chunk]:
        """The chunks that a page of new events gives the caller. They are kept before it sees them."""
        kept: list[Event] = []
        made: list[Chunk] = []
        for event, its_chunks in self._shown(chunks, page):
            before, after = self._held.before(event), self._held.due()
            kept += [*before, event, *after]
            made += [*self._past.of(before), *its_chunks, *self._past.of(after)]
        if kept:
            self._keep(page[-1].number, kept)
        return made

    def _release(self, held: list[Event]) -> Iterable[Chunk]:
        if held:
            self._keep(self._last, held)
        return self._past.of(held)

    def _keep(self, last: int, kept: list[Event]) -> None:
        self._journal.put(fields.stream_page(self._name, self._pages), pack([last, kept]))
        self._pages, self._last = self._pages + 1, last
