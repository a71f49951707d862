"""JSON from people: on the command line, in a file, at a prompt or in a form."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.operations.answers import meaning_of
from funcgraph_dist.operations.words import clip
from funcgraph_dist.runs.config import WITHOUT, merge
from funcgraph_dist.types import CONF, Config


def parse(source: str | bytes, what: str, *, secret: bool = False) -> Any:
    """Strict, since taking a mistyped `False` for text would make it true. An error never quotes a secret."""
    try:
        return json.loads(source, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        cause = f"line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')}"
        cause += "" if secret else f", at {found!r}" if found else ", at the end"
        cause += _advice(error)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line} is not {error.encoding.upper()}. Save the file as UTF-8"
    except RecursionError:
        cause = f"it is nested too deeply. The limit is {codec.MAX_DEPTH} levels"
    except ValueError as error:
        cause = str(error).partition(";")[0]
    raise ValueError(f"{what} is not valid JSON: {cause}.")


def parse_answer(typed: str) -> Any:
    """A bare word such as `no` comes back as text, so that whoever typed it is asked what they mean."""
    try:
        return parse(typed, "The answer")
    except ValueError:
        if meaning_of(typed) and not typed.lstrip().startswith(("[", "{")):
            return typed.strip()
        raise


def _advice(error: json.JSONDecodeError) -> str:
    """The parser says what it expected. This says what the writer most likely did."""
    before, rest = error.doc[: error.pos].strip(), error.doc[error.pos :]
    if not rest:
        return ". It is cut short" if before else ". It is empty"
    if rest.startswith("```"):
        return ". Remove the code fence"
    if rest.startswith(("//", "/*", "#")):
        return ". JSON has no comments"
    if before.endswith(",") and rest[0] in "]}":
        return ". Remove the comma after the last item"
    if error.msg == "Expecting value" and meaning_of(re.split(r"[,\]}\n]", rest, maxsplit=1)[0]):
        return ". For yes or no, write true or false without quotes: the bare words are true, false and null"
    if error.msg == "Expecting value":
        return ". Yes is true and no is false, both without quotes. Text needs double quotes"
    return ""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(made := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {clip(name, 60)!r} twice. Remove one")
    return made


def check_config(config: Any) -> Config:
    if not isinstance(config, dict | None):
        raise ValueError('The config must be a JSON object, as in {"configurable": {"name": "value"}}.')
    try:
        return merge(config)
    except TypeError as error:
        raise ValueError(str(error)) from None


def waiving(config: Config | None, names: Sequence[str] | bool) -> Config:
    """The config of a resume that may lack those names, or with True any."""
    return merge(config, {CONF: {WITHOUT: names}} if names else None)
