"""What the nodes of a graph share while it runs."""

from dataclasses import dataclass
from typing import Any

from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.log import Log
from funcgraph_dist.pregel.checkpoint import Checkpoint
from funcgraph_dist.pregel.definition import Graph
from funcgraph_dist.storage.store.store import BaseStore
from funcgraph_dist.types import Config


@dataclass(kw_only=True)
class GraphRun:
    """One graph during one leg. A nested graph has its own, with the same author."""

    graph: Graph
    author: Author
    config: Config
    context: Any
    store: BaseStore | None
    cache_space: str | None
    log: Log | None
    checkpointed: bool
    current: Checkpoint
    replay: bool = False  # The journal may hold some of this already.
    retrying: bool = False  # The caller of this nested graph is being retried.
    name: str = ""  # A nested graph is one of its caller's records, and this is that record's name.
    ns: tuple[str, ...] = ()  # Streams show this path for a nested graph.
    tokens: bool = True  # Models' tokens are logged. A started run always logs them, as a reader may come at any time.

    def emit(self, mode: str, data: Any, step: int = 0) -> None:
        if self.log:
            self.log.emit(self.author.journal, mode, self.ns, data, step)
