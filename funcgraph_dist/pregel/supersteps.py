"""The Pregel loop: plan the nodes that were triggered, execute them, apply their writes, checkpoint."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from funcgraph_dist import async_bridge
from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.log import Log
from funcgraph_dist.errors import GraphRecursionError, ReplayError
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.pregel.checkpoint import Checkpoint, is_plain, pointer
from funcgraph_dist.pregel.definition import Graph
from funcgraph_dist.pregel.execution import NodeRun
from funcgraph_dist.pregel.graph_run import GraphRun
from funcgraph_dist.pregel.nodes import Selected, names, select
from funcgraph_dist.storage.blobs.payloads import INLINE_BYTES
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.records import pack
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.types import CONF, Config

_RECURSION_LIMIT = 10_007


def advance(graph: Graph, last: Checkpoint, writes: Iterable[dict[str, Value]], source: str) -> Checkpoint:
    """The checkpoint that follows from some nodes' writes, or from input."""
    by_channel: dict[str, list[Value]] = {}
    for of_node in writes:
        for name, value in of_node.items():
            by_channel.setdefault(name, []).append(value)
    values = {
        name: kept
        for name, channel in graph.channels.items()
        if (kept := channel.apply(name, last.values.get(name), by_channel.get(name, []))) is not None
    }
    triggered = [
        name
        for name, node in sorted(graph.nodes.items())
        if any(trigger in by_channel for trigger in node.triggers) and select(values, node.channels) is not None
    ]
    return Checkpoint(values, triggered, last.step + 1, source)


@dataclass(kw_only=True)
class Supersteps(GraphRun):
    """Takes a graph from checkpoint to checkpoint, and adds them to the thread's history."""

    on_exit_only: bool = False  # With `durability="exit"`, only a leg's last checkpoint goes into the history.
    count: int = 0  # The thread's history has this many checkpoints.
    kept: bool = True  # This says whether `current` is one of them.

    @classmethod
    def of(cls, graph: Graph, author: Author, config: Config, context: Any, log: Log | None) -> Self:
        return cls(
            graph=graph,
            author=author,
            config=config,
            context=graph.coerce_context(context),
            store=graph.store,
            cache_space=graph.cache.locate()[1] if graph.cache else None,
            log=log,
            checkpointed=bool(author.journal.thread),
            current=Checkpoint(),
        )

    def enter(self, writes: dict[str, Value] | None, source: str) -> None:
        """Take input or an update. Without writes, fork: the same nodes are next, in a new checkpoint."""
        last = self.current
        if writes is None:
            self._move(Checkpoint(last.values, last.next, last.step + 1, source), ())
        else:
            self._move(advance(self.graph, last, [writes], source), writes)

    def run(self) -> Selected:
        """Run to the end, and return the output channels."""
        limit = self.config.get("recursion_limit", _RECURSION_LIMIT)
        for _ in range(limit):
            if not self.current.next:
                break
            writes = self._execute([NodeRun(self, name) for name in self._due()])
            written = [channel for of_node in writes for channel in of_node]
            self._move(advance(self.graph, self.current, writes, "loop"), written)
            # Only one superstep can be half done, but a nested graph replays from its start.
            self.replay = self.replay and bool(self.name)
        if self.current.next:
            raise GraphRecursionError(
                f"'{self.graph.name}' was not done after {limit} supersteps. If that is no endless loop, "
                "raise recursion_limit in the config."
            )
        return select(self.current.values, self.graph.output_channels)

    def _due(self) -> list[str]:
        """The checkpoint may have been written by other code. An only node may since have been renamed."""
        nodes, due = self.graph.nodes, self.current.next
        if len(nodes) == len(due) == 1:
            return list(nodes)
        if lost := [name for name in due if name not in nodes]:
            raise ReplayError(
                f"The thread was about to run the node {lost[0]!r}, which '{self.graph.name}' no longer has. "
                "Put the node back, or give the thread new input."
            )
        return due

    def _execute(self, nodes: list[NodeRun]) -> list[dict[str, Value]]:
        if len(nodes) == 1:
            return [nodes[0].run()]
        futures = [async_bridge.spawn(node.run, f"funcgraph-{node.name}") for node in nodes]
        try:
            for future in futures:
                async_bridge.wait(future)
        except BaseException as error:
            for node in nodes:
                node.abort(error)
            raise
        errors = [raised for future in futures if (raised := future.exception()) is not None]
        if errors:
            questions = [question for each in errors if isinstance(each, Paused) for question in each.questions]
            failures = [each for each in errors if not isinstance(each, Paused)]
            raise failures[0] if failures else Paused(questions)
        return [future.result() for future in futures]

    def _move(self, new: Checkpoint, written: Iterable[str]) -> None:
        """Make `new` the current checkpoint, store it, and tell the run's streams."""
        journal, last = self.author.journal, self.current
        new.stamp(self.count)
        new.run = journal.run_id
        new.parent = last.id if self.kept else last.parent
        new.metadata = {key: item for key, item in self.config["metadata"].items() if is_plain(key) and is_plain(item)}
        if self.checkpointed and not self.name:
            data = new.pack(journal)
            self.kept = not self.on_exit_only
            # The progress is written first: it is what a resume starts from, and `keep` can always be done again.
            journal.put(fields.PROGRESS, pack(["checkpoint", data]))
            if self.kept:
                self._add_to_history(data)
        self.current = new
        if self.log:
            shown = select(new.values, self.graph.stream_channels)
            if new.source != "input" and any(name in written for name in names(self.graph.stream_channels)):
                self.emit("values", shown)
            if self.checkpointed:
                self.emit("checkpoints", self._describe(new, shown), new.step)

    def keep(self) -> None:
        """Add the current checkpoint to the history, if `durability` or a crash has left it out."""
        if not self.kept:
            self.kept = True
            self._add_to_history(self.current.pack(self.author.journal))

    def _add_to_history(self, data: bytes) -> None:
        self.author.journal.write(commands.put_checkpoint(number=self.count, data=data))
        self.count += 1

    def _describe(self, checkpoint: Checkpoint, values: Selected) -> dict[str, Any]:
        thread_id = self.config[CONF].get("thread_id")
        point = functools.partial(pointer, str(thread_id), ns="|".join(self.ns))
        scopes = {name: self.graph.node_scope_id(self.name, checkpoint.step + 1, name) for name in checkpoint.next}
        return {
            "config": point(checkpoint.id),
            "parent_config": point(checkpoint.parent) if checkpoint.parent else None,
            "values": values,
            "metadata": Value(checkpoint.full_metadata(), "the metadata", INLINE_BYTES),
            "next": checkpoint.next,
            "tasks": [
                {"id": f"{checkpoint.run}-{scope}", "name": name, "interrupts": (), "state": None}
                for name, scope in scopes.items()
            ],
        }
