"""What every command shares: exit codes, and output in which users' text is never markup or a terminal code."""

import dataclasses
import enum
import io
import json
import shlex
import sys
from typing import Any, NoReturn

import click
from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from funcgraph_dist.errors import FuncgraphError, StorageError, ThreadBusyError
from funcgraph_dist.operations.actions import RefusedError
from funcgraph_dist.operations.run_view import NotFoundError
from funcgraph_dist.operations.words import printable
from funcgraph_dist.runs.given import LackingError


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    PAUSED = 3
    NOT_FOUND = 4
    REFUSED = 5
    NO_REDIS = 6
    INTERRUPTED = 130


_EXITS = {
    NotFoundError: Exit.NOT_FOUND,
    RefusedError: Exit.REFUSED,
    ThreadBusyError: Exit.REFUSED,
    StorageError: Exit.NO_REDIS,
    FuncgraphError: Exit.BAD_INPUT,
    ValueError: Exit.BAD_INPUT,
}
_STYLES = {
    "green": ("done", "cached", "answered", "live", "ok"),
    "cyan": ("running",),
    "magenta": ("paused",),
    "red": ("failed", "abandoned", "lost", "stuck", "problem"),
    "yellow": ("queued", "delayed", "joined", "sleeping", "draining", "warning"),
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except (KeyboardInterrupt, click.Abort):
            stop(Exit.INTERRUPTED, "Interrupted.")
        except LackingError as error:
            flags = " ".join(f"--without {shlex.quote(name)}" for name in error.names)
            stop(Exit.REFUSED, f"Error: {error.cause} Pass them with --context and --config, or go on without: {flags}")
        except tuple(_EXITS) as error:
            stop(next(code for kind, code in _EXITS.items() if isinstance(error, kind)), f"Error: {error}")


def stop(code: Exit, message: str) -> NoReturn:
    say(message, err=True)
    sys.exit(code)


def say(message: str, *, err: bool = False) -> None:
    """Print without wrapping, so that a command or a traceback can be copied."""
    click.echo(printable(message, keep="\n"), err=err)


def say_json(value: Any) -> None:
    def fields(item: Any) -> dict[str, Any]:
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}

    click.echo(json.dumps(value, default=fields))


def console(*, err: bool = False) -> Console:
    made = Console(stderr=err, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 200  # A pipe has no width, and folded lines are no use to grep.
    return made


def text(content: object, style: str = "") -> Text:
    return Text(printable(str(content)), style)


def status(word: str) -> Text:
    return text(word, next((style for style, words in _STYLES.items() if word in words), "dim"))


def table(headers: list[str], rows: list[list[Any]]) -> RenderableType:
    """A header that starts with ">" is aligned right."""
    columns = (
        Column(name.lstrip(">"), justify="right" if name.startswith(">") else "left", overflow="fold")
        for name in headers
    )
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return made
