"""The Lua library. A batch of commands is one call of it, so Redis applies all of the batch or none of it.

Redis sets up a function library once. A script would define all its functions again for each batch, and that takes
longer than a small batch's work.
"""

import functools
import hashlib
import time
from collections.abc import Iterator, Sequence
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

import hiredis
import redis
from redis.exceptions import OutOfMemoryError, ResponseError

from funcgraph_dist.storage.redis import keys, statuses
from funcgraph_dist.storage.redis.command import Argument, Command, Reply

_SLICE = 2**18


@functools.cache
def _library() -> tuple[str, str]:
    """Its name and source. The name follows the content, so each version of a rolling deploy calls its own."""
    folder = files(__package__) / "lua"
    first, last = folder / "state.lua", folder / "entry.lua"
    modules = [file for file in _files_in(folder) if file.name not in (first.name, last.name)]
    # Each file is a block, which keeps its locals private. Commands come after the modules that they are made from.
    blocks = [f"do\n{file.read_text('utf-8')}end" for file in (*modules, *_files_in(folder / "commands"), last)]
    constants = [f"local FORMAT = {keys.FORMAT}", _set("OPEN", statuses.OPEN), _set("UNENDED", statuses.UNENDED)]
    source = "\n".join([first.read_text("utf-8"), keys.LUA, *constants, *blocks])
    name = f"funcgraph_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    return name, f"#!lua name={name}\nlocal NAME = '{name}'\n{source}"


def _files_in(folder: Traversable) -> list[Traversable]:
    return sorted((file for file in folder.iterdir() if file.name.endswith(".lua")), key=lambda file: file.name)


def _set(name: str, members: frozenset[str]) -> str:
    return f"local {name} = {{ {', '.join(f'{member} = true' for member in sorted(members))} }}"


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
