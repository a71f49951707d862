"""The tasks and entrypoints that a job can name. Data is only ever looked up here: it never causes an import."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from funcgraph_dist.calls.function import Function

if TYPE_CHECKING:
    from funcgraph_dist.calls.jobs import Job


class Runnable(Protocol):
    function: Function

    def attempt(self, job: "Job") -> Any:
        """Run the job and report how it ended. Returns or raises what the function did."""


class _Entry(NamedTuple):
    runnable: Runnable
    options: Any
    loading: Any


_entries: dict[tuple[str, str], _Entry] = {}
ambiguous: set[str] = set()  # entrypoints that were declared twice, differently
on_register: list[Callable[[str, Runnable], None]] = []
importing: ContextVar[str] = ContextVar("funcgraph_importing", default="")  # the module that a worker is loading


def refuse_while_importing(flow: str) -> None:
    """A script without its guard would run again at each start of a worker, and wait for that very worker."""
    if module := importing.get():
        raise RuntimeError(
            f"'{flow}' was run while a worker was importing {module!r}. "
            'Put the code that runs it under `if __name__ == "__main__":`.'
        )


def register(kind: str, runnable: Runnable, options: Any) -> None:
    """`kind` is that of the jobs that it runs: "call" for a task and "run" for an entrypoint."""
    function = runnable.function
    if not function.importable:
        return
    # A reload, or a script that is also imported by name, declares everything again under a new module spec.
    loading = getattr(sys.modules[function.func.__module__], "__spec__", None)
    if (earlier := _entries.get((kind, function.identity))) and earlier.loading is loading:
        if earlier.runnable.function.func is function.func and earlier.options == options:
            return
        if kind == "run":
            ambiguous.add(function.identity)
            return
        raise ValueError(
            f"Two tasks have the identity '{function.identity}', so a worker could not tell them apart. "
            "Rename one, or give it a name with @task(name=...)."
        )
    _entries[kind, function.identity] = _Entry(runnable, options, loading)
    for callback in on_register:
        callback(kind, runnable)


def find(kind: str, identity: str) -> Runnable | None:
    entry = _entries.get((kind, identity))
    return entry.runnable if entry else None


def registered() -> list[tuple[str, Runnable]]:
    return [(kind, entry.runnable) for (kind, _), entry in list(_entries.items())]
