"""A nested entrypoint runs in its caller's thread or asyncio task, yet is recorded and completes like any call."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from funcgraph_dist import codec, waiting
from funcgraph_dist.calls.futures import Call, SyncAsyncFuture
from funcgraph_dist.calls.pausing import Paused
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.storage import records

if TYPE_CHECKING:
    from funcgraph_dist.calls.ledger import Ledger


def nest(ledger: "Ledger", identity: str, data: bytes, run: Callable[[str, bool], Any]) -> Any:
    """`run` is given the name of its record, and whether it has run before."""
    journal = ledger.scope.journal
    name, spec, record = ledger.enter("nested", identity, data)
    if ledger.completions.on_own_loop() and not waiting.on_loop():  # nothing can be released while the loop is blocked
        return run(name, record is not None)
    future: SyncAsyncFuture[Any] = SyncAsyncFuture(ledger, Call(records.short_name(identity), None, "", ""))
    future.bind(name, spec.branch)
    if not (record and ledger.give_recorded(future, record)):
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
        journal.write("conclude", name, *outcome)
    return waiting.await_(future) if waiting.on_loop() else future.result()
