"""The functions that user code, and the layers above, call to reach the run that they are part of."""

from datetime import timedelta
from typing import Any

from funcgraph_dist.calls.scope import CURRENT as CURRENT
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.calls.scope import find_scope as find_scope
from funcgraph_dist.futures.future import SyncAsyncFuture
from funcgraph_dist.types import Config, ContextT, Runtime, Seconds, StreamWriter, to_seconds


def current_scope(what: str) -> Scope:
    scope = find_scope()
    if scope is None:
        raise RuntimeError(
            f"{what} was called outside an entrypoint. Call it from an @entrypoint, a @task or a LangGraph node. "
            "In a thread of your own, run it under contextvars.copy_context()."
        )
    return scope


def get_config() -> Config:
    return current_scope("get_config()").config


def get_runtime(context_schema: type[ContextT] | None = None) -> Runtime[ContextT]:
    return current_scope("get_runtime()").runtime


def get_store() -> Any:
    return current_scope("get_store()").surroundings.store


def get_stream_writer() -> StreamWriter:
    return current_scope("get_stream_writer()").write


def interrupt(value: Any, *, response_schema: Any = None) -> Any:
    """Pause the run to ask `value`. When it is resumed with an answer, the caller runs again and this returns it.

    `response_schema` is a JSON schema to publish, or a type to publish and to check the answer with (needs pydantic).
    """
    return current_scope("interrupt()").ledger.ask(value, response_schema)


def sleep(seconds: Seconds) -> SyncAsyncFuture[None]:
    """A future that completes after that long. The deadline is recorded, so a resumed run waits only for the rest."""
    ledger = current_scope("sleep()").ledger
    # On replay, `deadline - now` is negative once the sleep is over.
    if ledger.has_unmatched_records() and isinstance(seconds, int | float | timedelta):
        seconds = max(seconds, timedelta()) if isinstance(seconds, timedelta) else max(seconds, 0)
    return ledger.sleep(to_seconds(seconds, "The length of a sleep", zero=True))
