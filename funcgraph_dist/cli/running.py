"""`funcgraph run`: the one command that imports the user's code. This process is the run's coordinator."""

import contextlib
import importlib
import os
import secrets
import shlex
import sys
from collections.abc import Iterator
from typing import Any

import click

from funcgraph_dist import codec, settings
from funcgraph_dist.calls import hooks
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.cli import options
from funcgraph_dist.cli.progress import progress_bar
from funcgraph_dist.cli.terminal import Exit, json_option, say, say_json, stop
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.operations import answers, inputs, words
from funcgraph_dist.operations.progress import Tally
from funcgraph_dist.runs.graph import Pregel
from funcgraph_dist.types import CONF, Command, Config, Interrupt


@click.command(short_help="Run an entrypoint, and answer its questions at the prompt.")
@click.argument("target", metavar="MODULE:FLOW")
@click.argument("input", type=options.Json())
@click.option("--thread", help="The thread to run on.  [default: a new one]")
@options.context_option
@options.config_option
@options.without_option
@click.option("--no-ask", is_flag=True, help="Leave the run paused at a question, and exit with 3.")
@json_option
def run(
    target: str,
    input: Any,
    thread: str | None,
    context: Any,
    config: Config,
    without: tuple[str, ...],
    no_ask: bool,
    as_json: bool,
) -> None:
    """Run an entrypoint. INPUT is JSON, @file, or @- for standard input; null carries on the run of --thread.

    Without FUNCGRAPH_REDIS_URL, everything runs in this process and nothing is kept.
    """
    # Only the result goes to standard output, whatever the user's code prints.
    with contextlib.redirect_stdout(sys.stderr):
        flow = load(target)
        if not settings.has_url():
            settings.configure(redis_url=settings.EMBEDDED_URL)
        config = inputs.waiving(config, without)
        if thread is None:
            thread = config[CONF].get("thread_id", f"{flow.name}-{secrets.token_hex(4)}")
        config[CONF]["thread_id"] = thread
        if flow.checkpointer:
            say(f"Thread {thread}", err=True)
        report = _Session(flow, config, context).run(input, ask=not no_ask)
    if as_json:
        say_json({"thread_id": thread if flow.checkpointer else None, **report})
    elif report["status"] == "done":
        say(words.pretty(report["output"]))
    if report["status"] == "failed":
        sys.exit(Exit.FAILED)
    if report["status"] == "paused":
        kept = flow.checkpointer and not settings.current().embedded and not getattr(flow.checkpointer, "leased", True)
        advice = f"Answer with: funcgraph resume {shlex.quote(str(thread))} ANSWER"
        stop(Exit.PAUSED, f"Paused. {advice if kept else 'Its thread is in memory, and ends with this command.'}")


def load(target: str) -> Pregel:
    module_name, _, name = target.partition(":")
    if not name or not all(part.isidentifier() for part in module_name.split(".")) or module_name.endswith(".py"):
        raise click.BadParameter(f"{target!r} is not a module and a name, as in shop.orders:checkout.")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise ValueError(f"There is no module {module_name!r}. Run this from the folder that holds it.") from None
        stop(Exit.BAD_INPUT, f"{words.traceback(_plain_error(error))}\nError: Importing {module_name!r} failed.")
    flows = {name: each for name, each in vars(module).items() if isinstance(each, Pregel)}
    if name not in flows:
        raise ValueError(f"{module_name!r} has no entrypoint {name!r}. It has: {', '.join(flows) or 'none'}.")
    return flows[name]


class _Session:
    """One run, through all its pauses."""

    def __init__(self, flow: Pregel, config: Config, context: Any) -> None:
        self._flow = flow
        self._config = config
        self._context = context
        self._tally: Tally | None = None

    def run(self, input: Any, *, ask: bool) -> dict[str, Any]:
        report: dict[str, Any] = {"status": "done", "output": None, "questions": [], "error": None}
        while True:
            try:
                output, questions = self._leg(input)
            except Exception as error:
                if not self._tally:  # The run was refused before any of its code ran.
                    raise
                if not (questions := self._asked_again(input)):
                    say(words.traceback(failure := _plain_error(error)), err=True)
                    return report | {"status": "failed", "error": failure}
                say(f"The answer was refused: {error}", err=True)
            if not questions:
                return report | {"output": _plain(output)}
            if not (given := _ask(questions, prompt=ask)):
                asked = [
                    {"id": each.id, "value": _plain(each.value), "schema": each.response_schema} for each in questions
                ]
                return report | {"status": "paused", "questions": asked}
            input = Command(resume=given)

    def _leg(self, input: Any) -> tuple[Any, tuple[Interrupt, ...]]:
        last: dict[str, Any] = {"data": None, "interrupts": ()}
        # It is streamed, since a run without a checkpointer logs the events that the bar counts only for a stream.
        with self._noticing(), progress_bar(self._flow.name, lambda: self._tally):
            for part in self._flow.stream(
                input, self._config, context=self._context, stream_mode="values", version="v2"
            ):
                last = part
        return last["data"], last["interrupts"]

    @contextlib.contextmanager
    def _noticing(self) -> Iterator[None]:
        """The first function to start is the body, which knows the run's id."""

        def notice(scope: Scope) -> contextlib.nullcontext[None]:
            self._tally = self._tally or Tally(scope.journal)
            return contextlib.nullcontext()

        hooks.around_function.append(notice)
        try:
            yield
        finally:
            hooks.around_function.remove(notice)

    def _asked_again(self, input: Any) -> tuple[Interrupt, ...]:
        if not isinstance(input, Command) or self._flow.attach(self._config).status != "paused":
            return ()
        return tuple(self._flow.get_state(self._config).interrupts)


def _ask(questions: tuple[Interrupt, ...], *, prompt: bool) -> dict[str, Any]:
    """The answers that were given before the input ended."""
    given = {}
    for question in questions:
        say(f"Question: {words.pretty(_plain(question.value))}", err=True)
        if question.response_schema:
            say(f"Schema: {words.brief(question.response_schema, 2000)}", err=True)
        try:
            if prompt:
                given[question.id] = _read_answer(question.response_schema)
        except EOFError:
            prompt = False
    return given


def _read_answer(schema: Any) -> Any:
    unclear = None
    while True:
        click.echo("Answer (JSON): ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            click.echo(err=True)
            raise EOFError
        if unclear is not None and line.strip() == "text":
            return unclear
        try:
            answers.check(answer := inputs.parse_answer(line.strip()), schema)
            return answer
        except answers.UnclearAnswerError as error:
            unclear = answer
            say(f"{error} Then type {error.meaning}. Only if the workflow expects text, type the word text.", err=True)
        except ValueError as error:
            unclear = None
            say(str(error), err=True)


def _plain(value: Any) -> Any:
    try:
        return codec.plain(codec.dumps(value))
    except SerializationError:  # Without a checkpointer, a body may return anything.
        return repr(value)


def _plain_error(error: BaseException) -> Any:
    return codec.plain(codec.dumps_error(error))
