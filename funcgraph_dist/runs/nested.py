"""A graph that is invoked by a body or a task."""

import asyncio
from collections.abc import Generator, Iterable
from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.calls.log import Log
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.pregel.checkpoint import Checkpoint, store_all, stored_all
from funcgraph_dist.pregel.definition import Graph
from funcgraph_dist.pregel.nodes import unwrap
from funcgraph_dist.pregel.supersteps import Supersteps
from funcgraph_dist.runs import streams
from funcgraph_dist.runs.ending import Result
from funcgraph_dist.runs.invocation import Invocation
from funcgraph_dist.runs.kept_chunks import KeptChunks
from funcgraph_dist.storage.blobs.payloads import encode, is_reference
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.events import Event
from funcgraph_dist.storage.journal.records import pack, unpack
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.saver import Thread
from funcgraph_dist.types import Chunk, Command, Config


class Nested(Invocation):
    """It shares its caller's run, and counts as one of the caller's calls."""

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
        self._name = ""  # This is the name of its stream's record, if it is streamed.
        self._checkpointed = surroundings.checkpointed and graph.checkpointer is not False
        if streaming:
            # A record of its own names the stream alike on every replay, and sets its chunks apart from its siblings'.
            self._name = caller.ledger.nest(
                f"{graph.identity}:{graph.name}.stream", self._encode(), lambda name, _: name
            )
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
                self.journal.flush()

    def _run(self, name: str, replay: bool) -> Any:
        steps, journal = self._steps, self.journal
        steps.name, steps.replay = name, replay
        if self._name:
            journal.put(fields.stream_source(self._name), name)
        # With `checkpointer=True` its channels are kept in the thread, from one use to the next.
        remembers = self._graph.checkpointer is True and steps.checkpointed
        callers = [part.partition(":")[0] for part in self._caller.path]
        field = "/".join(["nested", *callers, self._graph.name])
        if remembers:
            journal.flush()  # An earlier use in this same caller may still be on its way.
            start = (
                journal.get([fields.nested_start(name)])[0]
                or Thread(journal.partition, journal.thread).get([field])[0]
                or pack({})
            )
            steps.current = Checkpoint(stored_all(unpack(start), journal))
            journal.put(fields.nested_start(name), pack(store_all(steps.current.values, journal)))
        steps.enter(self._graph.input_writes(self._input), "input")
        output = steps.run()
        if remembers:
            payloads = store_all(steps.current.values, journal)
            references = list(filter(is_reference, payloads.values()))
            journal.write(commands.put_thread_field(field=field, value=pack(payloads), references=references))
        return unwrap(output)

    def stream(self, modes: set[str], *, subgraphs: bool) -> Generator[Chunk, None, None]:
        """A caller that is replayed acts on the chunks that it read before, so it must get those again first."""
        chunks = streams.Chunks(self.journal, modes, subgraphs=subgraphs, ns=self.ns)
        self._kept = kept = KeptChunks(self.journal, self._name, chunks, ns=self.ns, logged_before=self.events)
        if self._runs_afresh():
            kept.set_aside()
        yield from kept.replay()
        try:
            yield from super().stream(modes, subgraphs=subgraphs)
        except Paused:  # It came by way of another asyncio task.
            self._caller.ledger.hand_pause()
            raise
        except Exception:
            yield from kept.release_rest()
            raise
        yield from kept.release_rest()

    def _runs_afresh(self) -> bool:
        """Whether it failed, or was cut short by its caller's failure, and is about to get another chance."""
        ledger = self._caller.ledger
        (name,) = self.journal.get([fields.stream_source(self._name)])
        if name is None:
            return False
        (record,) = self.journal.records([name.decode()])
        if ledger.gets_another_chance(record):
            ledger.may_leave_past()  # Its chunks may differ this time, and so may the calls that they lead to.
            return True
        return self._caller.retrying and not record.state

    def _read(self, chunks: streams.Chunks, page: list[Event]) -> Iterable[Chunk]:
        return self._kept.read(chunks, page)

    def abandon(self, cause: BaseException) -> None:
        # A TaskGroup that a pause is passing through cancels the reader. The pause then waits, as for any call.
        if not (isinstance(cause, asyncio.CancelledError) and self._caller.ledger.is_unwinding()):
            self._caller.abort_nested(self.ns, cause, withdraw=True)
