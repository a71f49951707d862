"""The Lua program. A batch of verbs is one call of it, so Redis applies all of the batch or none of it.

It is a function library, which Redis sets up once. A script would define all its functions again for each batch, and
that takes longer than a small batch's work.
"""

import functools
import hashlib
import time
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import hiredis
import redis
from redis.exceptions import OutOfMemoryError, ResponseError

from funcgraph_dist.storage.redis import keys
from funcgraph_dist.storage.redis.command import Argument, Command, Reply

_SLICE = 2**18

# Lua sees only what was declared above it, so the shared parts are in order of use.
_SHARED = (
    "records",
    "events",
    "seats",
    "queue",
    "cache",
    "calls",
    "runs",
    "threads",
    "admission",
    "processes",
    "upgrade",
)


@functools.cache
def _library() -> tuple[str, str]:
    """Its name and source. The name follows the content, so each version of a rolling deploy calls its own."""
    folder = files(__package__) / "lua"
    verbs = sorted((folder / "commands").iterdir(), key=lambda file: file.name)
    parts = [folder / f"{name}.lua" for name in ("state", *_SHARED)]
    parts += [*verbs, folder / "batch.lua", folder / "entry.lua"]
    state, *rest = (part.read_text("utf-8") for part in parts)
    source = "\n".join([state, keys.LUA, f"local FORMAT = {keys.FORMAT}", *rest])
    name = f"funcgraph_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    return name, f"#!lua name={name}\nlocal NAME = '{name}'\n{source}"


def flatten(batch: Sequence[Command[object]]) -> list[Argument]:
    """Each command's name, how many arguments it has, and those."""
    flat: list[Argument] = []
    for command in batch:
        flat += (command.name, len(command.arguments), *command.arguments)
    return flat


def split_replies(flat: Reply) -> dict[int, Reply]:
    """Each reply is its command's index, how many values it has, and those."""
    replies, at = {}, 0
    while at < len(flat):
        end = at + 2 + int(flat[at + 1])
        replies[int(flat[at])] = flat[at + 2 : end]
        at = end
    return replies


def run(
    connection: Any, prefix: str, arguments: Sequence[Any], *, function: str = "", seconds: float | None = None
) -> list[Any]:
    """`function` is the suffix of one in entry.lua. Sending stops with a timeout once it has taken `seconds`."""

    def send(*command: Any) -> Any:
        data = hiredis.pack_command(command)
        connection.send_packed_command(_slices(data, seconds) if seconds and len(data) > _SLICE else [data])
        return connection.read_response()

    name, source = _library()
    while True:
        try:
            reply: list[Any] = send("FCALL", name + function, 1, prefix, *arguments)
        except ResponseError as error:
            if isinstance(error, OutOfMemoryError) and not function:
                function = "_full"
            elif str(error).startswith("Function not found"):
                send("FUNCTION", "LOAD", "REPLACE", source)
            else:
                raise
        else:
            return reply


def _slices(data: bytes, seconds: float) -> Iterator[memoryview]:
    deadline = time.monotonic() + seconds
    for at in range(0, len(data), _SLICE):
        if time.monotonic() > deadline:
            raise redis.TimeoutError("Timeout writing to socket")
        yield memoryview(data)[at : at + _SLICE]
