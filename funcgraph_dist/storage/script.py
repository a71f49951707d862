"""The Lua program. A batch of verbs is one call of it, so Redis applies all of the batch or none of it."""

import functools
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError

from funcgraph_dist.storage import keys

# Lua sees only what was declared above it, so the shared parts are in order of use.
_SHARED = ("records", "events", "seats", "queue", "cache", "calls", "runs", "threads", "admission", "processes")


@functools.cache
def _program() -> tuple[bytes, str]:
    folder = files(__package__) / "lua"
    verbs = sorted((folder / "verbs").iterdir(), key=lambda file: file.name)
    parts = [*(folder / f"{name}.lua" for name in _SHARED), *verbs, folder / "batch.lua"]
    source = "\n".join(
        [keys.LUA, f"local FORMAT = {keys.FORMAT}", *(part.read_text("utf-8") for part in parts)]
    ).encode()
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()


def run(connection: Any, prefix: str, arguments: Sequence[Any]) -> list[Any]:
    source, digest = _program()
    try:
        connection.send_command("EVALSHA", digest, 1, prefix, *arguments)
        reply: list[Any] = connection.read_response()
    except NoScriptError:
        connection.send_command("EVAL", source, 1, prefix, *arguments)
        reply = connection.read_response()
    return reply
