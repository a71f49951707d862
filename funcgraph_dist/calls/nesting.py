"""A nested entrypoint runs in its caller's thread or asyncio task, yet is recorded and completes like any call."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from funcgraph_dist import async_bridge, codec
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.futures.future import Call, Nested, SyncAsyncFuture
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.storage.journal import records
from funcgraph_dist.storage.redis import commands

if TYPE_CHECKING:
    from funcgraph_dist.calls.ledger import Ledger
    from funcgraph_dist.calls.scope import Scope


def refuse_to_block(caller: "Scope | None") -> None:
    """A worker's async tasks share one loop, so those of a nested entrypoint could not run while it was blocked."""
    if caller and caller.author.would_block_loop() and not async_bridge.on_loop():
        raise asyncio.InvalidStateError(
            f"'{caller.name}' would block the event loop by running an entrypoint. Use ainvoke, astream or abatch."
        )


def nest(ledger: "Ledger", identity: str, data: bytes, run: Callable[[str, bool], Any]) -> Any:
    """`run` is given the name of its record, and whether it has run before."""
    journal, completions = ledger.scope.journal, ledger.completions
    refuse_to_block(ledger.scope)
    name, spec, record = ledger.enter("nested", identity, data)
    future: SyncAsyncFuture[Any] = SyncAsyncFuture(ledger, Call(records.short_name(identity), Nested()))
    future.bind(name, spec.branch)
    if not (record and ledger.give_recorded(future, record)):
        outcome: tuple[Literal["done", "failed", "paused"], bytes]
        with completions.working():
            try:
                future.keep(value := run(name, record is not None), None)
            except asyncio.CancelledError:
                future.cancel()
                raise
            except (Exception, Paused) as error:
                if ledger.scope.error or (isinstance(error, Paused) and not error.questions):
                    raise
                future.keep(None, error)
                if isinstance(error, Paused):
                    outcome = "paused", records.pack(error.questions)
                else:
                    outcome = "failed", journal.stow(codec.dumps_error(error))
            else:
                try:
                    outcome = "done", journal.stow(codec.dumps(value))
                except SerializationError:  # allowed without a checkpointer
                    return value
            ledger.open[future.call.n] = future
            journal.write(commands.settle_nested(name=name, status=outcome[0], payload=outcome[1]))
    if async_bridge.on_loop():
        return async_bridge.await_(future)
    if completions.loop:
        completions.release_out_of_turn(future)
    return future.result()
