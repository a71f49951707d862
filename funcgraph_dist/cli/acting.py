"""`funcgraph resume`, `retry`, `cancel` and `delete`."""

import shlex
import sys
import time
from typing import Any

import click

from funcgraph_dist.cli import options
from funcgraph_dist.cli.progress import progress_bar
from funcgraph_dist.cli.showing import describe, say_outcome
from funcgraph_dist.cli.terminal import Exit, json_option, say, say_json
from funcgraph_dist.operations import actions, answers, inputs, words
from funcgraph_dist.operations.progress import Tally
from funcgraph_dist.operations.run_values import add_outcome
from funcgraph_dist.operations.run_view import find_run, get_run, outline, read_run
from funcgraph_dist.operations.waits import add_waits
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import RunRecord
from funcgraph_dist.storage.redis.reader import Reader
from funcgraph_dist.storage.redis.statuses import ACTIVE
from funcgraph_dist.types import Config

_QUIET_SECONDS = 5

wait_option = click.option(
    "--wait", is_flag=True, help="Follow the run until it ends or pauses, and exit as `run` does."
)


@click.command(short_help="Answer a paused run's question, and hand the run to workers.")
@click.argument("thread")
@click.argument("answer", type=options.Json())
@click.option("--id", "question", help="The question to answer, if there are several.")
@click.option("--text", "as_text", is_flag=True, help="Send ANSWER as text, though it reads as yes, no or null.")
@options.context_option
@options.config_option
@options.without_option
@wait_option
@json_option
def resume(
    thread: str,
    answer: Any,
    question: str | None,
    as_text: bool,
    context: Any,
    config: Config,
    without: tuple[str, ...],
    wait: bool,
    as_json: bool,
) -> None:
    """Answer a paused run's question, and hand the run to workers. ANSWER is JSON or @file.

    Without encryption keys, context and config are deleted when a run stops. `show` names those to pass again.
    """
    if as_text and not isinstance(answer, str):
        raise ValueError("--text was given, but ANSWER is not a JSON string. Leave --text out.")
    reader = Reader()
    record = find_run(reader, thread)
    config = inputs.waiving(config, without)
    try:
        actions.resume(reader, record, answer, question=question, context=context, config=config, as_text=as_text)
    except answers.UnclearAnswerError as error:
        raise ValueError(
            f"{error} Then answer {error.meaning}, without quotes. Only if the workflow expects text, add --text."
        ) from None
    _report(reader, record, wait=wait, as_json=as_json)


@click.command(short_help="Have workers carry on a failed, abandoned or cancelled run.")
@click.argument("thread")
@options.context_option
@options.config_option
@options.without_option
@wait_option
@json_option
def retry(thread: str, context: Any, config: Config, without: tuple[str, ...], wait: bool, as_json: bool) -> None:
    """Have workers carry on a failed, abandoned or cancelled run. Calls that are done do not run again.

    Without encryption keys, context and config are deleted when a run stops. `show` names those to pass again.
    """
    reader = Reader()
    record = find_run(reader, thread)
    actions.retry(reader, record, context=context, config=inputs.waiving(config, without))
    _report(reader, record, wait=wait, as_json=as_json)


@click.command()
@click.argument("thread")
@json_option
def cancel(thread: str, as_json: bool) -> None:
    """Stop a thread's run and all its calls."""
    reader = Reader()
    record = find_run(reader, thread)
    run = outline(actions.cancel(reader, record))
    say_json(describe(run)) if as_json else say(f"Stopped run {run.id} and its calls. Status: {run.status}")


@click.command(short_help="Delete a thread, with its checkpoints and runs.")
@click.argument("thread")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@json_option
def delete(thread: str, yes: bool, as_json: bool) -> None:
    """Delete a thread, with its checkpoints and all its runs. A run that is under way is cancelled."""
    run = outline(find_run(Reader(), thread))
    if not yes:
        if not sys.stdin.isatty():
            raise actions.RefusedError("Deleting cannot be undone, and there is no terminal to ask at. Pass --yes.")
        if not click.confirm(words.printable(f"Delete the thread {run.thread_id!r} and all its runs?"), err=True):
            raise actions.RefusedError("Nothing was deleted.")
    actions.delete(run.record)
    say_json({"thread_id": run.thread_id, "deleted": True}) if as_json else say(f"Deleted {run.thread_id!r}.")


def _follow(reader: Reader, before: RunRecord) -> None:
    """The body's own warnings go to a worker's log, so say here what it waits for, less and less often."""
    partition = namespace.current().partition_of(before["thread"])
    tally = Tally(Journal(partition, before["id"], before["thread"]), before.get("events", 0))
    began, patience, said = time.monotonic(), _QUIET_SECONDS, None
    with progress_bar(before["flow"], lambda: tally):
        while (record := get_run(reader, before["id"]))["status"] in ACTIVE:
            if time.monotonic() - began > patience:
                run = read_run(reader, record)
                add_waits(reader, run)
                if run.waiting_for != said:
                    # With `say`, click would write past the stream that keeps lines clear of the bar.
                    print(words.printable(f"Waiting for {'; '.join(run.waiting_for[:5])}"), file=sys.stderr)
                patience, said = 3 * patience, run.waiting_for
            time.sleep(0.1)


def _report(reader: Reader, before: RunRecord, *, wait: bool, as_json: bool) -> None:
    if wait:
        _follow(reader, before)
    run = outline(get_run(reader, before["id"]))
    add_outcome(reader, run)
    if as_json:
        say_json(describe(run))
    elif not wait:
        say(f"Handed to workers. Follow it with: funcgraph show {shlex.quote(run.thread_id)}")
    elif run.status == "done":
        say(words.pretty(run.output))
    else:
        say(f"Status: {run.status}")
        say_outcome(run)
    if wait:
        sys.exit({"done": Exit.OK, "paused": Exit.PAUSED}.get(run.status, Exit.FAILED))
