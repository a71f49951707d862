"""A nested entrypoint runs in its caller's thread or asyncio task, yet its outcome is recorded like any call's."""

import asyncio

from funcgraph_dist import async_bridge, codec
from funcgraph_dist.calls.caller import Caller
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.storage.journal import records
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Fenced


def refuse_to_block(caller: Caller | None) -> None:
    """A worker's async tasks share one loop, so those of a nested entrypoint could not run while it was blocked."""
    if caller and caller.author.would_block_loop() and not async_bridge.on_loop():
        raise asyncio.InvalidStateError(
            f"'{caller.name}' would block the event loop by running an entrypoint. Use ainvoke, astream or abatch."
        )


def settle_with_value(journal: Journal, name: str, value: object) -> Fenced[object] | None:
    """The command that records the value. There is none if it cannot be encoded, which only a checkpointer forbids."""
    try:
        payload = journal.stow(codec.dumps(value))
    except SerializationError:
        return None
    return commands.settle_nested(name=name, status="done", payload=payload)


def settle_with_error(journal: Journal, name: str, error: BaseException) -> Fenced[object]:
    """The command that records the error, or the questions of a pause."""
    if isinstance(error, Paused):
        return commands.settle_nested(name=name, status="paused", payload=records.pack(error.questions))
    return commands.settle_nested(name=name, status="failed", payload=journal.stow(codec.dumps_error(error)))
