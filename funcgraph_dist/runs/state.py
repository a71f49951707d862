"""Reading a thread's checkpoints as `StateSnapshot`s."""

from collections.abc import Generator, Mapping
from typing import Any

from funcgraph_dist.errors import StorageError
from funcgraph_dist.pregel import checkpoint as checkpoints
from funcgraph_dist.pregel.checkpoint import Checkpoint, pointer
from funcgraph_dist.pregel.definition import Graph
from funcgraph_dist.pregel.nodes import select, unwrap
from funcgraph_dist.runs.ending import interrupts_of
from funcgraph_dist.runs.threads import load_checkpoint
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.records import Outcome, pending_questions
from funcgraph_dist.storage.saver import Thread
from funcgraph_dist.types import CONF, AnyConfig, Config, PregelTask, StateSnapshot, check_count

_PAGE = 100


def get_state(graph: Graph, thread: Thread, config: Config) -> StateSnapshot:
    wanted = config[CONF].get("checkpoint_id")
    checkpoint = load_checkpoint(thread, wanted)
    if checkpoint is None:
        return StateSnapshot({}, (), {CONF: {"thread_id": thread.id}}, None, None, None, (), ())
    # The latest state shows only what can still be answered; a named checkpoint shows what was asked.
    run = None if wanted or not checkpoint.next else thread.journal(checkpoint.run).run()
    return _snapshot(graph, thread, checkpoint, pending_questions(run) if run else None)


def history(
    graph: Graph,
    thread: Thread,
    config: Config,
    filter: Mapping[str, Any],
    before: AnyConfig | None,
    limit: int | None,
) -> Generator[StateSnapshot, None, None]:
    if limit is not None:
        check_count(limit, "limit", 0, 2**63)
    if (wanted := config[CONF].get("checkpoint_id")) and load_checkpoint(thread, wanted):
        low, high = checkpoints.number_of(wanted), checkpoints.number_of(wanted) + 1
    else:
        low, high = (int(number or 0) for number in thread.get(["oldest", "count"]))
    if before:
        high = min(high, checkpoints.number_of(before[CONF].get("checkpoint_id")))
    left = high if limit is None else limit
    while high > low and left > 0:
        size = _PAGE if filter else min(_PAGE, left)
        numbers = range(max(low, high - size), high)[::-1]
        high = numbers[-1]
        for data in (each for each in thread.get(list(numbers)) if each):
            checkpoint = Checkpoint.unpack(thread.journal(""), data)
            metadata = checkpoint.full_metadata()
            if left > 0 and all(metadata.get(key) == value for key, value in filter.items()):
                left -= 1
                try:
                    snapshot = _snapshot(graph, thread, checkpoint, None)
                except StorageError:
                    if _is_dropped(thread, checkpoint.id):  # That has happened since its page was read.
                        return
                    raise
                yield snapshot


def _is_dropped(thread: Thread, checkpoint_id: str) -> bool:
    if not thread.options.keep_runs:
        return False
    return checkpoints.number_of(checkpoint_id) < int(thread.get(["oldest"])[0] or 0)


def _snapshot(graph: Graph, thread: Thread, checkpoint: Checkpoint, pending: list[str] | None) -> StateSnapshot:
    journal = thread.journal(checkpoint.run)
    scope_ids = [graph.node_scope_id("", checkpoint.step + 1, name) for name in checkpoint.next]
    outcomes = journal.get([fields.node_outcome(each) for each in scope_ids])
    tasks = []
    for name, scope_id, data in zip(checkpoint.next, scope_ids, outcomes, strict=True):
        outcome = Outcome.unpack(data)
        asked = [each for each in outcome.questions if pending is None or each.id in pending]
        written = checkpoints.stored_all(outcome.values or {}, journal)
        tasks.append(
            PregelTask(
                id=f"{checkpoint.run}-{scope_id}",
                name=name,
                path=("__pregel_pull", name),
                error=journal.load(outcome.error, f"the error of '{name}'") if outcome.error else None,
                interrupts=interrupts_of(journal, asked),
                result=unwrap(select(written, graph.stream_channels)) if written else None,
            )
        )
    has_parent = checkpoint.parent and not _is_dropped(thread, checkpoint.parent)
    return StateSnapshot(
        values=unwrap(select(checkpoint.values, graph.stream_channels)),
        next=tuple(checkpoint.next),
        config=pointer(thread.id, checkpoint.id),
        metadata=checkpoint.full_metadata(),
        created_at=checkpoint.created_at,
        parent_config=pointer(thread.id, checkpoint.parent) if has_parent else None,
        tasks=tuple(tasks),
        interrupts=tuple(each for task in tasks for each in task.interrupts),
    )
