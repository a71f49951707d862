"""Finding the thread that a config names, and loading its checkpoints."""

from funcgraph_dist.pregel.checkpoint import Checkpoint, number_of
from funcgraph_dist.pregel.definition import Graph
from funcgraph_dist.storage.saver import RedisSaver, Thread
from funcgraph_dist.types import CONF, Config


def thread_of(graph: Graph, config: Config) -> Thread:
    if not isinstance(graph.checkpointer, RedisSaver):
        raise ValueError(f"'{graph.name}' keeps no threads, as it has no checkpointer. Give it a RedisSaver().")
    return graph.checkpointer.thread(config[CONF].get("thread_id"))


def thread_to_run_on(graph: Graph, config: Config) -> Thread | None:
    """A graph without a checkpointer runs on no thread."""
    if graph.checkpointer is True:
        raise RuntimeError(f"'{graph.name}' has checkpointer=True, so it can only be nested. Give it a RedisSaver().")
    return thread_of(graph, config) if graph.checkpointer else None


def load_checkpoint(thread: Thread, checkpoint_id: str | None = None) -> Checkpoint | None:
    """That checkpoint, or else the thread's head. None if the thread has none at all."""
    number = thread.get(["head"])[0] if checkpoint_id is None else number_of(checkpoint_id)
    data = None if number is None else thread.get([int(number)])[0]
    checkpoint = Checkpoint.unpack(thread.journal(""), data) if data else None
    if checkpoint_id is not None and (checkpoint is None or checkpoint.id != str(checkpoint_id)):
        raise ValueError(f"The thread {thread.id!r} has no checkpoint {checkpoint_id!r}. See get_state_history().")
    return checkpoint
