"""Acting on a run without the user's code. The commands and the dashboard share these; each takes a run's record."""

from typing import Any

from funcgraph_dist.errors import FuncgraphError, ThreadBusyError
from funcgraph_dist.operations import answers
from funcgraph_dist.operations.fleet_view import read_workers
from funcgraph_dist.operations.run_values import add_outcome
from funcgraph_dist.operations.run_view import get_run, outline
from funcgraph_dist.operations.waits import no_taker
from funcgraph_dist.runs import planning, started
from funcgraph_dist.runs.answers import question_for
from funcgraph_dist.runs.config import merge
from funcgraph_dist.runs.given import Given
from funcgraph_dist.runs.handle import Run
from funcgraph_dist.settings import DEFAULT_QUEUE
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.journal.records import RETRYABLE, RunRecord, pending_questions
from funcgraph_dist.storage.key_spaces import SHARED
from funcgraph_dist.storage.redis.commands import ThreadOptions
from funcgraph_dist.storage.redis.reader import Reader
from funcgraph_dist.storage.saver import Thread
from funcgraph_dist.types import CONF, Command, Config


class RefusedError(FuncgraphError):
    """The action does not fit the state of the run or of the fleet. Nothing was changed."""


def resume(
    reader: Reader,
    record: RunRecord,
    answer: Any,
    *,
    question: str | None,
    context: Any,
    config: Config | None = None,
    as_text: bool = False,
) -> None:
    """With `as_text`, its sender has said that an answer such as "no" is meant as text."""
    pending = pending_questions(record)
    if not pending:
        advice = " Retry it instead." if record["status"] in RETRYABLE else ""
        raise RefusedError(f"The run has no question to answer: its status is {record['status']}.{advice}")
    chosen = question_for(question, pending)
    if chosen is None and question is None:
        raise ValueError(f"The run has {len(pending)} questions. Choose one with --id: {', '.join(pending[:20])}.")
    if chosen is None:
        raise RefusedError(f"The question {question!r} is unknown, or has been answered. Look at the run again.")
    if isinstance(answer, str) and not as_text:
        run = outline(record)
        add_outcome(reader, run)
        schemas = {each["id"]: each["schema"] for each in run.questions}
        answers.check(answer, schemas.get(chosen))
    # It always goes by id, since the answer may be null, or itself look like a dict of answers.
    _hand_over(reader, record, Command(resume={chosen: answer}), context, config)


def retry(reader: Reader, record: RunRecord, *, context: Any, config: Config | None = None) -> None:
    if record["status"] == "done":
        raise RefusedError("The run is done, so there is nothing to retry. Run the thread with new input.")
    if record["status"] == "paused":
        raise RefusedError("The run is paused at a question. Resume it with an answer.")
    _hand_over(reader, record, None, context, config)


def cancel(reader: Reader, record: RunRecord) -> RunRecord:
    """The record afterwards. A failed run stays failed, but the calls that outlived its body are stopped."""
    Run(_thread(record), record["id"]).cancel()
    if (record := get_run(reader, record["id"]))["status"] == "done":
        raise RefusedError("The run is done, so there is nothing to cancel.")
    return record


def delete(record: RunRecord) -> None:
    _thread(record).delete()


def _thread(record: RunRecord) -> Thread:
    # Each leg states its saver's options again, and the saver is in the user's code.
    options = ThreadOptions(ttl=record.get("ttl"), keep_runs=record.get("keep_runs"))
    return Thread(namespace.current().partition_of(record["thread"]), record["thread"], options)


def _hand_over(reader: Reader, record: RunRecord, command: Command | None, context: Any, config: Config | None) -> None:
    flow, thread = record["flow"], _thread(record)
    if thread.key.partition(":")[0] != SHARED:
        raise RefusedError("The thread is in an InMemorySaver, so only the process that owns it can carry it on.")
    if missing := no_taker(read_workers(reader), DEFAULT_QUEUE, flow):
        raise RefusedError(f"No worker can carry on {flow!r}, so nothing was changed. It needs {missing}.")
    merged = merge(config, {CONF: {"thread_id": thread.id}})
    plan = planning.plan_resume(thread, flow, command, Given.of(merged, context, context))
    # Whoever chose this action looked at `record`. If the thread has moved on since, they have not seen it.
    if plan.run_id != record["id"] or plan.expected_leg != record["leg"]:
        raise RefusedError(f"The thread {thread.id!r} has moved on to a later run. Look at that one.")
    try:
        started.start(thread, plan, flow=flow, is_async=record["kind"] == "async")
    except ThreadBusyError:
        # Only Redis can tell, since a run that looks busy is free if its coordinator's lease has lapsed.
        raise RefusedError("The run is still busy. See what it is waiting for, or cancel it first.") from None
