"""Gathering the calls of a batched task, and calling its function once for all of them.

Each call is an ordinary attempt, with its own job, scope and report. In place of the task's function it runs a
stand-in, which puts its item into a batch and waits for that item's outcome. These attempts all run on one loop that
does nothing else, so they hold no thread. Only the batch's function takes a thread, or runs on the loop of async tasks.
"""

import asyncio
import contextlib
import contextvars
import copy
import functools
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from funcgraph_dist import async_bridge
from funcgraph_dist.attempts.executors import Seat
from funcgraph_dist.attempts.job import Job
from funcgraph_dist.calls import timeouts
from funcgraph_dist.calls.function import Function
from funcgraph_dist.types import Batch, to_seconds

_LONGEST_REFILL_SECONDS = 0.1


def stand_in(function: Function, policy: Batch, job: Job) -> Function:
    """What an attempt of a batched task runs. The timeout is the whole batch's, so the stand-in has none."""
    joiner = copy.copy(function)
    joiner.func, joiner.is_async, joiner.timeout = functools.partial(_join, function, policy, job), True, None
    return joiner


def stop_gathering() -> None:
    """The worker is stopping and is sent no more calls, so its batches start with those that they have."""
    for batch in list(_open.values()):
        async_bridge.call_on(batch.home, batch.submit)


@dataclass(eq=False, slots=True)
class _Item:
    value: object
    job: Job
    outcome: object = None  # An exception here fails the call.
    traceback: TracebackType | None = None
    is_taken: bool = False


async def _join(function: Function, policy: Batch, job: Job, value: object, /) -> object:
    # Closures may share an identity, and `with_options` may give a call a timeout of its own.
    key = function.identity, id(function.func), function.timeout, policy, job.threads or job.loop
    item, batch = _Item(value, job), None
    while batch is None or not batch.add(item):
        batch = _open.get(key) or _Batch(key, function, policy, job)
    try:
        await batch.ended.wait()
    except asyncio.CancelledError:
        if not batch.drop(item):
            await batch.ended.wait()  # The function has the item, so the call keeps its slot and its permits.
        raise
    if isinstance(item.outcome, BaseException):
        # The calls may share one exception, whose traceback would otherwise grow with each of them.
        raise item.outcome.with_traceback(item.traceback)
    return item.outcome


class _Batch:
    """It takes items until it is full or its function starts, so it goes on filling while it waits for a thread."""

    def __init__(self, key: object, function: Function, policy: Batch, first: Job) -> None:
        self.home = asyncio.get_running_loop()  # The attempts wait on this loop.
        self.ended = asyncio.Event()
        self._key, self._function, self._size = key, function, policy.size
        self._threads, self._loop = first.threads, first.loop
        self._seat = Seat(first.threads) if first.threads else None
        self._wait = to_seconds(policy.wait, "Batch.wait", zero=True)
        self._lock = threading.Lock()
        self._items: list[_Item] = []
        self._is_submitted = self._has_started = self._has_refilled = False
        self._main: asyncio.Task[None] | None = None
        self._timer = self.home.call_later(self._wait, self.submit)
        _open[key] = self

    def add(self, item: _Item) -> bool:
        """Returns False if it is too late, because another thread has just started the function."""
        with self._lock:
            if self._has_started:
                return False
            self._items.append(item)
            if is_full := len(self._items) == self._size:
                self._close()
        if is_full or item.job.is_draining():
            self.submit()
        return True

    def drop(self, item: _Item) -> bool:
        """Take out the item of a call that was stopped. Returns False if the function has it already."""
        with self._lock:
            self._items.remove(item)
            if not self._items:
                self._close()
                self._timer.cancel()
                if self._main:  # Nobody is left to want its results.
                    async_bridge.call_on(self._main.get_loop(), self._main.cancel)
            return not item.is_taken

    def _close(self) -> None:
        if _open.get(self._key) is self:
            del _open[self._key]

    def submit(self) -> None:
        if self._is_submitted:
            return
        self._is_submitted = True
        self._timer.cancel()
        # The function belongs to no one run, so it must not see the context of the call that happened to come last.
        context = contextvars.Context()
        if self._threads:
            self._threads.submit(functools.partial(context.run, self._run, was_held_up=self._threads.is_full()))
        elif loop := self._loop:
            async_bridge.call_on(loop, lambda: setattr(self, "_main", loop.create_task(self._await(), context=context)))

    def _refill(self) -> None:
        """The slot has only just come free, so the calls that Redis kept back for lack of it are on their way.

        Without this pause, a batch of 10 would be followed by one of 54, then 10, for as long as a backlog lasts.
        """
        self._has_refilled, self._is_submitted = True, False
        is_open = _open.get(self._key) is self
        self._timer = self.home.call_later(min(self._wait, _LONGEST_REFILL_SECONDS) if is_open else 0, self.submit)

    def _take(self) -> list[_Item]:
        with self._lock:
            self._has_started = True
            self._close()
            for item in self._items:
                item.outcome = item.job.error  # A call may have been stopped, and not yet have dropped its item.
                item.is_taken = item.outcome is None
                if item.is_taken and (clock := item.job.clock):
                    clock.seat = self._seat
                    clock.resume()
            return [item for item in self._items if item.is_taken]

    def _run(self, *, was_held_up: bool) -> None:
        if was_held_up and not self._has_refilled and _open.get(self._key) is self:
            return async_bridge.call_on(self.home, self._refill)
        if not (items := self._take()):
            return
        try:
            outcomes = self._split(self._function.func([item.value for item in items]), len(items))
        except BaseException as error:
            outcomes = [self._explain(error)] * len(items)
        self._end(items, outcomes)

    async def _await(self) -> None:
        if not (items := self._take()):
            return
        timeout, main = self._function.timeout, asyncio.current_task()
        watchdog = timeout and asyncio.create_task(timeouts.until_timeout(self._function.name, timeout, lambda: 0))
        if watchdog and main:
            watchdog.add_done_callback(lambda _: main.cancel())
        try:
            outcomes = self._split(await self._function.func([item.value for item in items]), len(items))
        except BaseException as error:  # SystemExit would otherwise stop the loop, which other tasks share.
            outcomes = [self._explain(error)] * len(items)
        if watchdog and not watchdog.cancel():
            with contextlib.suppress(asyncio.CancelledError):  # The loop itself is being shut down.
                outcomes = [watchdog.result()] * len(items)
        self._end(items, outcomes)

    def _split(self, returned: Any, count: int) -> list[object]:
        name, kind = self._function.name, type(returned)
        advice = "Return a list with one result or exception for each item, in their order."
        # Arrays and tensors are not registered as sequences, so this asks for what a sequence can do.
        is_sequence = hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and getattr(returned, "ndim", 1) != 0
        if not is_sequence or isinstance(returned, str | bytes | bytearray | Mapping):
            raise TypeError(f"The batched task '{name}' returned a {kind.__name__}. {advice}")
        outcomes = list(returned)
        if len(outcomes) != count:
            raise ValueError(f"The batched task '{name}' returned {len(outcomes)} results for {count} items. {advice}")
        return outcomes

    def _explain(self, error: BaseException) -> BaseException:
        """The usual advice, to call it from a task, would be baffling here."""
        if type(error) is RuntimeError:
            what, found, _ = str(error).partition(" was called outside an entrypoint.")
            if found:
                error.args = (
                    f"{what} was called in the batched task '{self._function.name}', which serves many runs at once "
                    "and is part of none. Call it in the caller, and put what the function needs into the item.",
                )
        return error

    def _end(self, items: list[_Item], outcomes: list[object]) -> None:
        if self._seat:
            self._seat.close()
        for item, outcome in zip(items, outcomes, strict=True):
            item.outcome = outcome
            if isinstance(outcome, BaseException):
                item.traceback = outcome.__traceback__
        async_bridge.call_on(self.home, self.ended.set)


# These batches still take items. The key is what their calls must agree in.
_open: dict[object, _Batch] = {}
async_bridge.after_fork(_open.clear)
