"""JSON from people: on the command line, in a file, at a prompt or in a form."""

import json
from collections import Counter
from typing import Any

import click

from funcgraph_dist import codec
from funcgraph_dist.cli.words import clip, printable


def parse(source: str | bytes, what: str, *, secret: bool = False) -> Any:
    """Strict, since taking a mistyped `False` for text would make it true. An error never quotes a secret."""
    try:
        return json.loads(source, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        cause = f"line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')}"
        cause += "" if secret else f", at {found!r}" if found else ", at the end"
        if not error.doc[: error.pos].strip():
            cause += '. Text needs double quotes, as in "yes"; the bare words are true, false and null'
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line} is not {error.encoding.upper()}. Save the file as UTF-8"
    except RecursionError:
        cause = f"it is nested too deeply. The limit is {codec.MAX_DEPTH} levels"
    except ValueError as error:
        cause = str(error).partition(";")[0]
    raise ValueError(f"{what} is not valid JSON: {cause}.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(made := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {clip(name, 60)!r} twice. Remove one")
    return made


class Json(click.ParamType):  # type: ignore[type-arg]
    """JSON itself, `@path` for a file, or `@-` for standard input."""

    name = "json"

    def __init__(self, *, secret: bool = False, is_object: bool = False) -> None:
        self._secret = secret
        self._is_object = is_object

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            source, what = (_read(value[1:]), repr(value[1:])) if value.startswith("@") else (value, "It")
            parsed = parse(source, what, secret=self._secret)
        except OSError as error:
            self.fail(printable(f"Cannot read {value[1:]!r}: {error.strerror}."), param, ctx)
        except ValueError as error:
            hint = " To read a file, put @ before its name." if value.endswith(".json") and value[0] != "@" else ""
            self.fail(printable(f"{error}{hint}"), param, ctx)
        if self._is_object and not isinstance(parsed, dict):
            self.fail('It must be a JSON object, as in {"name": "value"}.', param, ctx)
        return parsed


def _read(path: str) -> bytes:
    with click.open_file(path, "rb") as file:
        data: bytes = file.read(codec.MAX_BYTES + 1)
    if len(data) > codec.MAX_BYTES:
        raise ValueError(
            f"{path} is over the limit of {codec.MAX_BYTES >> 20} MB. Pass a reference to the data instead."
        )
    return data


context_option = click.option("--context", type=Json(secret=True), help="The run's context, as JSON or @file.")
config_option = click.option(
    "--config", type=Json(secret=True, is_object=True), help="The run's config, as JSON or @file."
)
