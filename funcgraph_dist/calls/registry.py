"""The tasks and entrypoints that a job can name. Data is only ever looked up here: it never causes an import."""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from funcgraph_dist.calls.function import Function


class Runnable(Protocol):
    """A task, or an entrypoint's graph."""

    function: Function


class _Entry(NamedTuple):
    runnable: Runnable
    options: object
    loading: object  # This is the spec of the module that declared it.


_entries: dict[tuple[str, str], _Entry] = {}
ambiguous: set[str] = set()  # These entrypoints were declared twice, differently.
# This maps each identity that is declared here, and each alias, to the identity that it stands for.
_current: dict[str, str] = {}
# Each of these is given a kind of job, and a name that such jobs may have.
on_register: list[Callable[[str, str], None]] = []
# This is the module that a worker is loading.
importing: ContextVar[str] = ContextVar("funcgraph_importing", default="")


def refuse_while_importing(flow: str) -> None:
    """A script without its guard would run again at each start of a worker, and wait for that very worker."""
    if module := importing.get():
        raise RuntimeError(
            f"'{flow}' was run while a worker was importing {module!r}. "
            'Put the code that runs it under `if __name__ == "__main__":`.'
        )


def declare(identity: str, aliases: Sequence[str] = ()) -> None:
    """Make a name known, and the old ones that it carries on. This is for closures and local tasks too."""
    if isinstance(aliases, str) or not all(isinstance(each, str) and "." in each for each in aliases):
        raise TypeError(f"The aliases of '{identity}' must be a list of whole names, as in [\"module.old_name\"].")
    if (heir := current_name(identity)) != identity:
        raise ValueError(f"'{identity}' is declared, and is also an alias of '{heir}'. Remove one of the two.")
    for alias in aliases:
        owner = _current.get(alias, identity)
        if alias in (identity, owner):
            raise ValueError(f"'{alias}' is declared, and is also an alias of '{identity}'. Remove one of the two.")
        if owner != identity:
            raise ValueError(f"'{alias}' is an alias of both '{owner}' and '{identity}'. Remove it from one.")
    _current.update(dict.fromkeys([identity, *aliases], identity))


def current_name(identity: str) -> str:
    """What a recorded task or entrypoint is called today."""
    return _current.get(identity, identity)


def is_missing(identity: str) -> bool:
    """Whether it names a function that is not declared here. Graphs, streams, sleeps and questions are never that."""
    return identity not in _current and "." in identity.partition(":")[0] and not identity.endswith(".stream")


def register(kind: str, runnable: Runnable, options: object) -> None:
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
        for name in [name for name in list(_current) if _current[name] == function.identity]:
            callback(kind, name)


def find(kind: str, identity: str) -> Runnable | None:
    entry = _entries.get((kind, current_name(identity)))
    return entry.runnable if entry else None


def registered() -> list[tuple[str, str]]:
    """The kinds and names of the jobs that this process can run. A job may have been queued under an alias."""
    return [(kind, name) for name in list(_current) for kind in ("call", "run") if find(kind, name)]
