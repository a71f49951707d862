"""`funcgraph show`: what a run has done, and what it is waiting for."""

import shlex
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from funcgraph_dist.cli.terminal import console, json_option, say, say_json, status, text
from funcgraph_dist.operations import words
from funcgraph_dist.operations.run_values import LARGEST, add_outcome, add_values
from funcgraph_dist.operations.run_view import WITH_RESULT, Call, NotFoundError, RunView, find_run, pick, read_run
from funcgraph_dist.operations.waits import add_waits, count_of
from funcgraph_dist.storage.redis.reader import Reader

_MOST_SHOWN = 20  # No more questions, or reasons to wait, are shown than this.
_MOST_INDENTS = 12
_NOTE_STYLES = {"earlier": "dim", "error": "red", "wait": "yellow"}
_HEADERS = ("Call", "Status", "Try", "Worker", "Queued", "Ran", "Id")


@click.command(short_help="Show a run's calls, errors and questions, and what it waits for.")
@click.argument("thread")
@click.option(
    "--limit", type=click.IntRange(1), help="Calls to show, unfinished first.  [default: 50; with --json, all]"
)
@click.option("--call", "call_id", metavar="ID", help="Show one call in full, with its values and tracebacks.")
@json_option
def show(thread: str, limit: int | None, call_id: str | None, as_json: bool) -> None:
    """Show the latest run of THREAD, or the run with that id."""
    reader = Reader()
    run = read_run(reader, find_run(reader, thread))
    add_waits(reader, run)
    if call_id is not None:
        if not (calls := [call for call in run.calls if call_id in (call.id, _short_id(call))]):
            raise NotFoundError(
                f"The run has no call {call_id!r}. Take an id from the last column of `funcgraph show`."
            )
        add_values(reader, run, calls, LARGEST)
        return say_json(calls[0]) if as_json else _say_call(run, calls[0])
    calls = pick(run, limit or 50) if limit or not as_json else run.calls
    add_outcome(reader, run)
    add_values(reader, run, [*calls, *filter(None, [run.body_job])])
    if as_json:
        details = {"now": run.now, "waiting_for": run.waiting_for, "counts": run.counts(), "body": run.body_job}
        return say_json({**describe(run), **details, "calls": calls})
    _say_run(run, calls)


def describe(run: RunView) -> dict[str, Any]:
    names = ("id", "thread_id", "entrypoint", "status", "started", "ended", "output", "error", "questions", "needs")
    return {name: getattr(run, name) for name in names}


def say_outcome(run: RunView) -> None:
    for question in run.questions[:_MOST_SHOWN]:
        say(f"\nQuestion: {words.brief(question['value'], 2000)}")
        if question["schema"]:
            say(f"  Schema: {words.brief(question['schema'], 2000)}")
        if question["refusal"]:
            say(f"  The last answer was refused. {words.headline(question['refusal'])}")
        which = f" --id {question['id']}" if len(run.questions) > 1 else ""
        say(f"  Answer with: funcgraph resume {words.printable(shlex.quote(run.thread_id))} ANSWER{which}")
    if len(run.questions) > _MOST_SHOWN:
        say(f"\nThere are {len(run.questions):,} questions in all; --json lists them.")
    if run.needs:
        say(f"\nTo carry on, it needs --context or --config with: {words.clip(', '.join(run.needs), 2000)}")
    if run.error:
        say(f"\n{words.traceback(run.error)}")
        if words.class_name(run.error) == "ReplayError":
            say("""To set that, add: --config '{"on_replay_mismatch": "CHOICE"}'""")
    if run.status == "done":
        say(f"\nOutput: {words.brief(run.output, 2000)}")


def _say_run(run: RunView, calls: list[Call]) -> None:
    screen = console()
    screen.print(text(run.thread_id, "bold"), status(run.status), text(run.entrypoint), sep="  ")
    say(f"Run {run.id}, started {words.moment(run.started)}, {words.age(run)}")
    if counts := run.counts():
        say(f"{count_of(counts.total(), 'call')}: {', '.join(f'{n:,} {word}' for word, n in counts.most_common())}")
    if run.waiting_for:
        screen.print("\nWaiting for", style="bold yellow")
        for reason in run.waiting_for[:_MOST_SHOWN]:
            screen.print(text(f"  {reason}"), soft_wrap=True)
    if calls:
        screen.print()
        _say_tree(screen, run, calls)
    if hidden := len(run.calls) - len(calls):
        say(f"… and {hidden:,} more. Raise --limit to see them.")
    say_outcome(run)


def _short_id(call: Call) -> str:
    scope, _, number = call.id.partition(".")
    return f"{scope[:8]}.{number}"


def _say_tree(screen: Console, run: RunView, calls: list[Call]) -> None:
    """Laid out by hand, since in a table a note would be folded into its column and the tree lost."""
    rows = [[text(name, "bold") for name in _HEADERS], *(_cells(run, call) for call in calls)]
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], max(20, screen.width - sum(width + 2 for width in widths[1:])))
    for row, call in zip(rows, [None, *calls], strict=True):
        row[0].truncate(widths[0], overflow="ellipsis")
        for cell, width, header in zip(row, widths, _HEADERS, strict=True):
            cell.align("right" if header in ("Try", "Queued", "Ran") else "left", width)
        screen.print(*row, sep="  ", soft_wrap=True)
        if call:
            for note, kind in words.notes(call, run.now):
                screen.print(_indent(call), text(f"  {note}", _NOTE_STYLES[kind]), sep="", soft_wrap=True)


def _indent(call: Call) -> Text:
    return text("│ " * min(call.depth, _MOST_INDENTS), "dim")


def _cells(run: RunView, call: Call) -> list[Text]:
    label = Text.assemble(_indent(call), text(words.signature(call, 40)))
    if call.kind != "sleep" and call.status in WITH_RESULT:
        label.append_text(text(f" → {words.brief(call.result, 40)}", "dim"))
    facts = ["", "", "", ""]
    if last := call.attempts[-1] if call.attempts else None:
        facts[1:] = last.worker or "", words.time_queued(last, run.now), words.time_running(last, run.now)
    facts[0] = str(run.stored[call.id].state.get("attempt") or "")
    return [label, status(call.status), *map(text, facts), text(_short_id(call), "dim")]


def _say_call(run: RunView, call: Call) -> None:
    console().print(text(call.task, "bold"), status(call.status), text(words.wait(call, run.now), "yellow"), sep="  ")
    for name, value in [*enumerate(call.args, 1), *call.kwargs.items()]:
        say(f"Argument {name}: {words.pretty(value)}")
    for number, each in enumerate(call.attempts, 1):
        queued, ran = words.time_queued(each, run.now) or "-", words.time_running(each, run.now) or "-"
        say(f"Attempt {number}: {each.outcome}, worker {each.worker or '-'}, queued {queued}, ran {ran}")
        if each.error:
            say(words.traceback(each.error))
    if call.error:
        say(words.traceback(call.error))
    elif call.status in WITH_RESULT:
        say(f"Result: {words.pretty(call.result)}")
