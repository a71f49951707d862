"""A graph that is invoked by a body or a task."""

import asyncio
import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.calls.log import Log
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.errors import SerializationError, StorageError
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.pregel.checkpoint import Checkpoint, store_all, stored_all
from funcgraph_dist.pregel.definition import Graph
from funcgraph_dist.pregel.nodes import unwrap
from funcgraph_dist.pregel.supersteps import Supersteps
from funcgraph_dist.runs import streams
from funcgraph_dist.runs.ending import Result
from funcgraph_dist.runs.held import MARK, WRITTEN, Held, place_of
from funcgraph_dist.runs.invocation import Invocation
from funcgraph_dist.storage.blobs.payloads import encode
from funcgraph_dist.storage.journal import events, fields, records
from funcgraph_dist.storage.journal.events import Event
from funcgraph_dist.storage.journal.records import Outcome, pack, unpack
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.saver import Thread
from funcgraph_dist.types import Chunk, Command, Config

_PAGES_AT_ONCE = 100


class Nested(Invocation):
    """Shares its caller's run, and counts as one of the caller's calls."""

    def __init__(
        self, graph: Graph, input: Any, config: Config, context: Any, caller: Scope, *, streaming: bool
    ) -> None:
        if isinstance(input, Command):
            raise RuntimeError(
                f"'{graph.name}' is nested, so it is resumed with its caller. Resume the outer entrypoint."
            )
        surroundings = caller.surroundings
        self.journal, self.ns, self.log = caller.journal, caller.path, surroundings.log
        self._graph, self._input, self._caller = graph, input, caller
        self._name = ""  # of its stream
        self._checkpointed = surroundings.checkpointed and graph.checkpointer is not False
        if streaming:
            # A record of its own names the stream alike on every replay, and sets its chunks apart from its siblings'.
            self._name = caller.ledger.nest(
                f"{graph.identity}:{graph.name}.stream", self._encode(), lambda name, _: name
            )
            self._pages = self._last = 0  # how many are kept, and the latest event that they cover
            self._given: set[bytes] = set()  # chunks from before this execution, which their writers may write again
            self.ns += (f"{graph.name}:{self._name}",)
            self.log = Log(stash=True)
            self.events = self.journal.ask(commands.start_logging())
        self._steps = steps = Supersteps.of(graph, caller.author, config, context, self.log)
        steps.checkpointed = self._checkpointed
        steps.ns, steps.retrying, steps.tokens = self.ns, caller.retrying, surroundings.tokens
        steps.context = surroundings.context if context is None else steps.context
        steps.store = surroundings.store if graph.store is None else graph.store
        steps.cache_space = steps.cache_space or surroundings.cache_space

    def _encode(self) -> bytes:
        try:
            return encode(self._input, f"the input of '{self._graph.name}'")
        except SerializationError:
            if self._checkpointed:
                raise
            return codec.dumps(None)

    def run(self) -> Result:
        try:
            return Result(self._caller.ledger.nest(self._graph.identity, self._encode(), self._run))
        finally:
            if self.log and self.log is not self._caller.surroundings.log:
                self.journal.partition.flush()

    def _run(self, name: str, replay: bool) -> Any:
        steps, journal = self._steps, self.journal
        steps.name, steps.replay = name, replay
        if self._name:
            journal.put(fields.stream_source(self._name), name)
        remembers = self._graph.checkpointer is True and steps.checkpointed
        field = "/".join(["nested", *(part.partition(":")[0] for part in self._caller.path), self._graph.name])
        if remembers:
            journal.partition.flush()  # an earlier use in this same caller may still be on its way
            start = (
                journal.get([fields.nested_start(name)])[0]
                or Thread(journal.partition, journal.thread).get([field])[0]
                or pack({})
            )
            journal.put(fields.nested_start(name), start)
            steps.current = Checkpoint(stored_all(unpack(start), journal))
        steps.enter(self._graph.input_writes(self._input), "input")
        output = steps.run()
        if remembers:
            journal.write(commands.put_thread_field(field=field, value=pack(store_all(steps.current.values, journal))))
        return unwrap(output)

    def stream(self, modes: set[str], *, subgraphs: bool) -> Generator[Chunk, None, None]:
        """A caller that is replayed acts on the chunks that it read before, so it must get those again first."""
        self._past = past = streams.Chunks(self.journal, modes, subgraphs=subgraphs, ns=self.ns)
        if self._runs_afresh():
            self._set_aside()
        read = []
        for last, page in self._kept_pages():
            self._pages, self._last = self._pages + 1, last
            read += page
            yield from past.of(page)
        self._held = self._still_held(read) if self._pages else Held()
        self._note([*read, *self._held.events])
        if not self._pages:
            self._keep(self.events, [])
        else:
            yield from self._release(self._held.due())
            for page in self._unread(self._last):
                yield from self._read(past, page)
                self._note(page)
        try:
            yield from super().stream(modes, subgraphs=subgraphs)
        except Paused:  # it came by way of another asyncio task
            self._caller.ledger.completions.hand_pause()
            raise
        except Exception:
            yield from self._release(self._held.rest())
            raise
        yield from self._release(self._held.rest())

    def _note(self, page: list[Event]) -> None:
        self._given.update(event.payload for event in page if event.kind in WRITTEN)

    def _runs_afresh(self) -> bool:
        """Whether it failed, or was cut short by its caller's failure, and is about to get another chance."""
        path, (name,) = self._caller.ledger.path, self.journal.get([fields.stream_source(self._name)])
        if name is None:
            return False
        state = self.journal.records([name.decode()])[0].state
        failed = state.get("status") == "failed" and state["order"] not in path.notes.kept
        if failed:  # its chunks may differ this time, and so may the calls that they lead to
            with path.completions.lock:
                path.notes.mark_stale(path.replay.unmatched)
        return failed or (self._caller.retrying and not state)

    def _set_aside(self) -> None:
        """Begin the kept pages again. What the last try left is given from `Held`, as the body catches up."""
        pages = list(self._kept_pages())
        read = [event for _, page in pages for event in page]
        unread = [event for page in self._unread(pages[-1][0] if pages else self.events) for event in page]
        old = [*read, *self._still_held(read).events]
        self._note(old)
        old += [event for event, _ in self._shown(self._past, unread)]
        self._given.clear()
        self.journal.put(fields.stream_held(self._name), pack(self._without_failed(old)))
        for number in reversed(range(1, len(pages))):
            self.journal.delete(fields.stream_page(self._name, number))
        self.journal.ask(commands.put_field(field=fields.stream_page(self._name, 0), value=pack([self.events, []])))

    def _without_failed(self, old: list[Event]) -> list[Event]:
        """A task that failed or was cancelled writes its chunks anew, and so does a body that did not finish."""
        places = {event.number: place_of(event)[:2] for event in old if event.kind in WRITTEN}
        writers = list(set(places.values()))
        calls = {call.name: call.state for call in self.journal.records([name for _, name in writers])}
        ends = map(Outcome.unpack, self.journal.get([fields.node_outcome(name) for _, name in writers]))
        failed = {writer for writer in writers if calls.get(writer[1], {}).get("status") in records.UNSUCCESSFUL}
        bodies = {
            (ns, name)
            for (ns, name), end in zip(writers, ends, strict=True)
            if name not in calls and end.values is None and (ns == self.ns or end.error)
        }
        return [
            event._replace(kind=MARK) if places.get(event.number) in bodies else event
            for event in old
            if places.get(event.number) not in failed
        ]

    def _still_held(self, read: list[Event]) -> Held:
        (data,) = self.journal.get([fields.stream_held(self._name)])
        return Held([Event(*each) for each in unpack(data)], read) if data else Held()

    def _kept_pages(self) -> Iterator[tuple[int, list[Event]]]:
        """Each with the number of the latest event that had been looked at."""
        for start in itertools.count(0, _PAGES_AT_ONCE):
            found = self.journal.get([fields.stream_page(self._name, start + n) for n in range(_PAGES_AT_ONCE)])
            for last, page in map(unpack, filter(None, found)):
                yield last, [Event(*each) for each in page]
            if found[-1] is None:
                return

    def _unread(self, after: int) -> Iterator[list[Event]]:
        """What was logged while the caller was stopping. It never saw these, so it can do without if they expired."""
        with contextlib.suppress(StorageError):
            while page := [event for event in events.read(self.journal, after) if event.number <= self.events]:
                after = page[-1].number
                yield page

    def _shown(self, chunks: streams.Chunks, page: list[Event]) -> list[tuple[Event, list[Chunk]]]:
        """The events that give the caller something new, each with its chunks."""
        made: dict[int, list[Chunk]] = {}
        for chunk in chunks.of([event for event in page if event.payload not in self._given]):
            made.setdefault(streams.position_of(chunk.cursor, self.journal.run_id)[0], []).append(chunk)
        return [(event, made[event.number]) for event in page if event.number in made]

    def _read(self, chunks: streams.Chunks, page: list[Event]) -> Iterable[Chunk]:
        """The log expires and a pause may not, so what the caller reads is copied into the journal."""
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
        self.journal.put(fields.stream_page(self._name, self._pages), pack([last, kept]))
        self._pages, self._last = self._pages + 1, last

    def abandon(self, cause: BaseException) -> None:
        # A TaskGroup that a pause is passing through cancels the reader. The pause then waits, as for any call.
        if not (isinstance(cause, asyncio.CancelledError) and self._caller.ledger.completions.is_unwinding()):
            self._caller.abort_nested(self.ns, cause, withdraw=True)
