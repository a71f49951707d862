"""Entries of a run's `configurable` that LangGraph does not publish. A test pins each of them."""

from typing import Any

CHECKPOINTER = "__pregel_checkpointer"  # This is the saver in use, which a graph lends to its subgraphs.
DURABILITY = "__pregel_durability"  # This is set only if the program chose one.
RESUME_MAP = "__pregel_resume_map"  # This holds answers by interrupt id.
RESUMING = "__pregel_resuming"  # This makes a subgraph carry on from its checkpoint, and ignore its input.
RUNTIME = "__pregel_runtime"
SCRATCHPAD = "__pregel_scratchpad"  # This holds the answer that was given without an id.
SEND = "__pregel_send"  # This is the `extend` of the deque that holds a node's writes.
STREAM = "__pregel_stream"  # With this, a subgraph's custom chunks go to its parent's writer.
TASK_ID = "__pregel_task_id"  # With this, a graph counts as a subgraph, and raises its interrupts.

# Ours. LangGraph hands them down to every node, and the prefix keeps them out of checkpoints and off workers.
ANSWER = "__pregel_funcgraph_answer"  # This is the `resume` of the Command that the graph was given.
INNER = "__pregel_funcgraph_inner"  # This is the `InnerGraph` that this invocation is, or is below.


def unplaced(entries: dict[str, Any]) -> dict[str, Any]:
    """Without those that say where a node is in its graph. Whatever inherited them would be taken for that node."""
    placed = ("__pregel_", "checkpoint_", "langgraph_")
    return {key: value for key, value in entries.items() if not str(key).startswith(placed)}
