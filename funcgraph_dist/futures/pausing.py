"""The signal that unwinds a caller which has to wait for an answer, and reading it out of exception chains."""

import asyncio
import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextvars import Context
from typing import Any

from funcgraph_dist.storage.journal.records import Question


class Paused(BaseException):
    """Not an `Exception`, so that `except Exception` around `interrupt()` cannot swallow the pause.

    Without questions it means that a started run is giving up its worker for a long sleep.
    """

    def __init__(self, questions: Iterable[Question] = ()) -> None:
        super().__init__("The run is pausing. Let this propagate.")
        self.questions = list(questions)


def without_pauses(error: BaseException | None) -> BaseException | None:
    """What is left of the error once pauses are taken out; a TaskGroup wraps them."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(Paused)[1]
    return None if isinstance(error, Paused) else error


def is_pause(error: BaseException | None) -> bool:
    return error is not None and without_pauses(error) is None


def chain(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        if (link := stack.pop()) is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            stack += [
                link.__cause__,
                link.__context__,
                *(link.exceptions if isinstance(link, BaseExceptionGroup) else ()),
            ]


def awaiters(future: Any) -> Iterator[asyncio.Task[Any]]:
    """The asyncio tasks that await a future: directly, through each other or a TaskGroup, or by asyncio's helpers."""
    for callback, _ in future._callbacks or ():
        yield from woken_by(callback)


def woken_by(callback: Any) -> Iterator[asyncio.Task[Any]]:
    """asyncio has no public way to ask. The callback of a task or a group is its method.

    Those of `gather`, `shield` and `wait` hold a future, and that of Python 3.11's `wait_for` is a partial of one.
    """
    owner = getattr(callback, "__self__", None)
    if isinstance(task := getattr(owner, "_parent_task", owner), asyncio.Task):
        yield task
        yield from awaiters(task)
    elif isinstance(callback, functools.partial) and getattr(callback.func, "__name__", "") == "_release_waiter":
        yield from awaiters(callback.args[0])
    elif inspect.isfunction(callback) and callback.__module__ == "asyncio.tasks":
        for name, cell in zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True):
            if name in ("outer", "waiter"):
                with contextlib.suppress(ValueError, AttributeError):  # `gather` has not made it yet
                    yield from awaiters(cell.cell_contents)


def context_of(task: Any) -> Context | None:
    """Python 3.11 shows a task's context only beside the callback that will wake it."""
    if sys.version_info >= (3, 12):
        context: Context = task.get_context()
        return context
    callbacks = getattr(task._fut_waiter, "_callbacks", None) or ()
    return next((context for callback, context in callbacks if getattr(callback, "__self__", None) is task), None)
