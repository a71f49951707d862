"""Deciding what input asks of a thread: a new run, a resume or a fork. Planning only reads, and may refuse."""

from typing import Any

from funcgraph_dist.calls import policies, registry
from funcgraph_dist.errors import EmptyInputError, ReplayError
from funcgraph_dist.pregel.checkpoint import Checkpoint, number_of
from funcgraph_dist.pregel.definition import Graph
from funcgraph_dist.runs.answers import match_answers
from funcgraph_dist.runs.given import Given
from funcgraph_dist.runs.opening import Plan, busy, let_stream_close
from funcgraph_dist.runs.threads import load_checkpoint
from funcgraph_dist.storage.journal import records
from funcgraph_dist.storage.journal.records import RunRecord, pending_questions
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.storage.redis.statuses import ACTIVE
from funcgraph_dist.storage.saver import Thread
from funcgraph_dist.types import CONF, Command, Config


def check_input(input: Any) -> None:
    """LangGraph's `Command` would be taken for plain input, and so replace the run that it was meant to resume."""
    if type(input).__name__ == "Command" and type(input).__module__.startswith("langgraph"):
        policies.expect(input, Command, "The input")


def plan_for(graph: Graph, thread: Thread | None, input: Any, config: Config, context: Any) -> Plan:
    given = Given.of(config, context, graph.coerce_context(context))
    check_input(input)
    if input is None or isinstance(input, Command):
        return plan_resume(thread, graph.identity, input, given)
    return plan_input(thread, graph.input_writes(input), given)


def plan_input(thread: Thread | None, writes: dict[str, Value], given: Given, source: str = "input") -> Plan:
    """Plan a new run, which starts from the checkpoint that the config names, or else from the thread's head."""
    plan = Plan(source=source, writes=writes, given=given)
    if thread:
        for value in writes.values():
            value.encode()  # Input that cannot be stored must fail before the thread is taken.
        let_stream_close(thread)
        wanted = given.config[CONF].get("checkpoint_id") or None
        base = load_checkpoint(thread, wanted) if wanted or source == "update" else None
        if base and wanted:
            plan.base = number_of(wanted)
        if base and source == "update":
            plan.given = given.updating(thread.journal(base.run))
    return plan


def plan_resume(thread: Thread | None, flow: str, command: Command | None, given: Given) -> Plan:
    """Plan what `None` or a `Command` asks: to carry on the latest run, to fork, or to give a result again."""
    config = given.config
    if thread is None and command:
        raise RuntimeError("Command(resume=...) needs a checkpointer. Declare it with @entrypoint(checkpointer=...).")
    if thread is None or (command and command.resume is None):
        raise EmptyInputError(
            "There is no input and no answer. Pass input, or Command(resume=answer); to answer None, pass "
            "Command(resume={interrupt.id: None})."
        )
    let_stream_close(thread)
    thread.partition.flush()  # This process may have just closed the run.
    run, head = thread.latest_run(), load_checkpoint(thread)
    wanted = config[CONF].get("checkpoint_id")
    start = load_checkpoint(thread, wanted) if wanted else head
    if run is None:
        raise EmptyInputError(f"The thread {thread.id!r} has never run, so there is nothing to resume. Pass input.")
    is_latest = not wanted or _names_latest_run(str(wanted), head, run, is_answer=command is not None)
    if is_latest and run["status"] != "done":
        _check_flow(thread, run, flow, config)
        pending = pending_questions(run)
        answers = _answers(thread, run, command, pending) if command else {}
        unanswered = [id for id in pending if id not in answers]
        given = given.resuming(thread.journal(run["id"]), thread.id)
        return Plan(run["id"], answers=answers, unanswered=unanswered, expected_leg=run["leg"], given=given)
    if command and run.get("pending"):
        raise ValueError(
            f"The thread {thread.id!r} is not waiting for an answer at the checkpoint {wanted}, but at a later one. "
            "Nothing was changed. To answer that question, leave checkpoint_id out of the config."
        )
    if command:
        _answers(thread, run, command, [])  # No question is pending, so this raises the fitting error.
    assert start is not None
    if not start.next:
        return Plan(run["id"], finished=start)
    given = given.resuming(thread.journal(start.run), thread.id)
    return Plan(source="fork", expected_leg=run["leg"], base=number_of(start.id), given=given)


def _names_latest_run(checkpoint_id: str, head: Checkpoint | None, run: RunRecord, *, is_answer: bool) -> bool:
    if head is None or head.run != run["id"]:
        return False
    # `None` at an old checkpoint forks it. If the fork pauses, the same config serves for the answer.
    answers_fork = is_answer and head.source == "fork" and checkpoint_id == head.parent
    return checkpoint_id == head.id or answers_fork


def _check_flow(thread: Thread, run: RunRecord, flow: str, config: Config) -> None:
    old, new = (records.short_name(registry.current_name(each)) for each in (run["flow"], flow))
    if old != new and not config[CONF].get("on_replay_mismatch"):
        raise ReplayError(
            f"The thread {thread.id!r} was run by '{old}', and is being resumed by '{new}'. Nothing was changed. If it "
            f"is the same entrypoint renamed, declare it with aliases=[{run['flow']!r}]."
        )


def _answers(thread: Thread, run: RunRecord, command: Command, pending: list[str]) -> dict[str, bytes]:
    answers = match_answers(command.resume, pending, f"The thread {thread.id!r}")
    unknown = answers.unknown
    if (unknown or not pending) and run["status"] in ACTIVE:
        raise busy(thread)
    if unknown:
        raise ValueError(
            f"The thread {thread.id!r} is not waiting for an answer to {unknown[0]!r}: that id is unknown or already "
            "answered. Nothing was changed. get_state(config).interrupts lists its questions."
        )
    if not pending:
        raise ValueError(
            f"The thread {thread.id!r} is not waiting for an answer: its run is {run['status']}. "
            "Nothing was changed. Invoke it with None to carry on, or with new input."
        )
    return answers.encoded()
