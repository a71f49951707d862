"""Running one node of a superstep in this process: its cache, its retries, and the record of how it ended."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from funcgraph_dist import async_bridge, codec
from funcgraph_dist.calls import policies
from funcgraph_dist.calls.reads import Reads
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.calls.surroundings import Surroundings
from funcgraph_dist.errors import ReplayError
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.pregel.checkpoint import store_all, stored_all
from funcgraph_dist.pregel.graph_run import GraphRun
from funcgraph_dist.pregel.nodes import names, select, unwrap
from funcgraph_dist.storage import cache
from funcgraph_dist.storage.blobs.payloads import encode
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.records import Outcome, pack
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.commands import CacheRequest
from funcgraph_dist.types import PREVIOUS


def update_chunk(name: str, result: Any, *, cached: bool) -> dict[str, Any]:
    """What an `updates` stream shows for a node or a task."""
    return {name: result, "__metadata__": {"cached": True}} if cached else {name: result}


class NodeRun:
    def __init__(self, graph_run: GraphRun, name: str) -> None:
        graph, checkpoint = graph_run.graph, graph_run.current
        self.name = name
        self._graph_run = graph_run
        self._journal = graph_run.author.journal
        self._node = node = graph.nodes[name]
        self._input = select(checkpoint.values, node.channels)
        self._scope: Scope | None = None
        self._surroundings = Surroundings(
            id=graph.node_scope_id(graph_run.name, checkpoint.step + 1, name),
            author=graph_run.author.name if graph_run.name else "",
            ns=graph_run.ns,
            node=name,
            step=checkpoint.step + 1,
            checkpoint_id=checkpoint.id,
            checkpointed=graph_run.checkpointed,
            cache_space=graph_run.cache_space,
            config=graph_run.config,
            context=graph_run.context,
            previous=checkpoint.values.get(PREVIOUS),
            store=graph_run.store,
            log=graph_run.log,
            tokens=graph_run.tokens,
            retry_policy=node.retry_policy or graph.retry_policy,
            cache_policy=node.cache_policy or graph.cache_policy,
        )
        self._id = f"{self._journal.run_id}-{self._surroundings.id}"

    def abort(self, error: BaseException) -> None:
        if self._scope:
            self._scope.abort(error, withdraw=True, noticed=True)

    def run(self) -> dict[str, Value]:
        graph_run, surroundings, journal = self._graph_run, self._surroundings, self._journal
        if graph_run.replay and graph_run.checkpointed:
            written = Outcome.unpack(journal.get([fields.node_outcome(surroundings.id)])[0]).values
            if written is not None:
                return stored_all(written, journal)
        start = {"id": self._id, "name": self.name, "input": self._input, "triggers": self._node.triggers}
        graph_run.emit("tasks", start, surroundings.step)
        bodies = graph_run.author.host.consulting.bodies
        bodies[journal.run_id, surroundings.id] = surroundings
        try:
            writes, cached = self._cached()
            self._record(Outcome(store_all(writes, journal)) if graph_run.checkpointed else Outcome(), writes)
        except Paused as pause:
            if not pause.is_for_sleep:
                self._record(Outcome(questions=pause.questions))
            raise
        except Exception as error:
            if not isinstance(error, ReplayError):  # A ReplayError must leave the journal as it was.
                self._record(Outcome(error=journal.stow(codec.dumps_error(error))), error=error)
            raise
        finally:
            bodies.pop((journal.run_id, surroundings.id), None)
        shown = select(writes, graph_run.graph.stream_channels) or None
        graph_run.emit("updates", update_chunk(self.name, shown, cached=cached))
        return writes

    def _record(self, outcome: Outcome, writes: dict[str, Value] | None = None, error: Exception | None = None) -> None:
        graph_run, journal = self._graph_run, self._journal
        if graph_run.checkpointed:
            journal.put(fields.node_outcome(self._surroundings.id), pack(outcome))
        if graph_run.log:
            end = {
                "id": self._id,
                "name": self.name,
                "error": error and Value.stored(journal, outcome.error),
                "result": select(writes or {}, names(graph_run.graph.stream_channels)),
                "interrupts": [
                    {"value": Value.stored(journal, each.value), "id": each.id} for each in outcome.questions
                ],
            }
            graph_run.emit("tasks", end, self._surroundings.step)

    def _read_input(self, read: Callable[[Value], Any]) -> Any:
        value = unwrap(self._input, read)
        return self._node.mapper(value) if self._node.mapper else value

    def _cached(self) -> tuple[dict[str, Value], bool]:
        """The node's writes, and whether they came from the cache."""
        surroundings, journal, what = self._surroundings, self._journal, f"the result of '{self.name}'"
        if surroundings.cache_space is None or surroundings.cache_policy is None:
            return self._node.writes(self.name, self._attempts()), False
        owner = self._graph_run.graph.cache_owner(self.name)
        entry, ttl = policies.cache_entry(surroundings.cache_policy, owner, [self._read_input(Value.get)], {})
        if surroundings.previous:  # The same input gives another result on a thread with another past.
            entry, _ = policies.cache_entry(policies.BY_ARGUMENTS, owner, [entry, surroundings.previous.get()], {})
        author, digests = self._graph_run.author, None
        if surroundings.cache_policy.key_func is None:
            author.reads = author.reads or Reads(journal)
            digests = surroundings.digests_here(journal)
        request = cache.keyed(CacheRequest(surroundings.cache_space, entry, ttl, digests=digests), journal.cipher)
        if hit := journal.ask(commands.cache_get(request=request)):
            author.note_reads(hit.reads)
            return {name: Value(item, what) for name, item in journal.load(hit.payload, what).items()}, True
        writes = self._node.writes(self.name, self._attempts())
        payload = journal.stow(encode(unwrap(writes), what))
        journal.write(commands.cache_put(request=request, payload=payload))
        return writes, False

    def _attempts(self) -> Any:
        """Run the node until it returns, or until `policies.retry_delay`, which also judges tasks, gives up."""
        graph_run, surroundings, began = self._graph_run, self._surroundings, time.time()
        for attempt in itertools.count(1):
            self._scope = scope = Scope(
                graph_run.author, surroundings.id, self._id, self._node.function, lambda: surroundings
            )
            scope.name, scope.attempt, scope.first_time = self.name, attempt, began
            scope.retrying = graph_run.retrying or attempt > 1
            if graph_run.author.may_sleep:
                scope.may_write = self._count_chunks(resumed=graph_run.replay and attempt == 1)
            try:
                # A try that failed may have changed the objects that it was given.
                value = self._read_input(Value.get if attempt == 1 else Value.copy)
                return scope.run([value], {}, replay=graph_run.replay or attempt > 1)
            except Exception as error:
                delay = scope.retry_or_give_up(error)
                if delay is None:
                    raise
            self._pause(delay)
            surroundings.previous = surroundings.previous and surroundings.previous.afresh()
            self._journal.flush()  # The next try reads what this one wrote.

    def _pause(self, seconds: float) -> None:
        author, deadline = self._graph_run.author, time.monotonic() + seconds
        with author.slot_given_up():
            while (left := deadline - time.monotonic()) > 0 and not author.error:
                async_bridge.pause(min(left, 0.25))

    def _count_chunks(self, *, resumed: bool) -> Callable[[], bool]:
        """A started run replays unasked, after a sleep or a worker's death. Its readers must not see a chunk twice."""
        journal, numbers = self._journal, itertools.count(1)
        field = fields.chunk_count(self._surroundings.id, self._graph_run.author.name)
        written = int(journal.get([field])[0] or 0) if resumed else 0

        def is_new() -> bool:
            # The chunk comes from a `finally` block, which runs again, for real, after the sleep.
            if self._graph_run.author.sleeps:
                return False
            if (number := next(numbers)) > written:
                journal.put(field, number)
            return number > written

        return is_new
