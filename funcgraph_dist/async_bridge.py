"""The one crossing between threads and asyncio.

The engine is written once, as plain blocking code. An async method runs that code through `bridged`, in a greenlet on
the caller's event loop. There the functions below suspend the greenlet, so that waiting holds no thread and never
blocks the loop; anywhere else they block the thread.
"""

import asyncio
import atexit
import contextlib
import contextvars
import functools
import os
import queue
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar, cast

from greenlet import getcurrent, greenlet

from funcgraph_dist import cpython

P = ParamSpec("P")
T = TypeVar("T")


def after_fork(callback: Callable[[], object]) -> None:
    """Call this in each forked child, on a platform that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def task_or_thread() -> object:
    """The asyncio task that is running here, or else the thread."""
    loop = cpython.running_loop()
    return (loop and asyncio.current_task(loop)) or threading.current_thread()


class Promise(Future[T]):
    """A future that is safe from Ctrl-C. That can leave a stock one locked, and whoever fills it then hangs."""

    def __init__(self) -> None:
        super().__init__()
        cpython.use_bare_lock(self)

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception()

    def _wait(self, timeout: float | None) -> None:
        if self.done():
            return
        bell: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.add_done_callback(bell.put)
        with contextlib.suppress(queue.Empty):
            bell.get(timeout=None if timeout is None else max(0, timeout))
        if not self.done():
            raise TimeoutError


class _Bridge(greenlet):
    pass


def on_loop() -> bool:
    """Whether this code runs under `bridged`."""
    return isinstance(getcurrent(), _Bridge)


async def bridged(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run blocking engine code on this loop. Whatever it passes to `await_` is awaited here."""
    bridge = _Bridge(function)
    bridge.gr_context = getcurrent().gr_context
    step = _enter(bridge, lambda: bridge.switch(*args, **kwargs))
    while not bridge.dead:
        try:
            value = await step
        except BaseException as error:
            step = _enter(bridge, bridge.throw, type(error), error, error.__traceback__)
        else:
            step = _enter(bridge, bridge.switch, value)
    return cast(T, step)


_entered: set[_Bridge] = set()
_exiting = threading.Event()


def _enter(bridge: _Bridge, switch: Callable[..., Any], *args: object) -> Any:
    """Switch into the bridge. Once the process is exiting, a daemon thread stops here for good instead."""
    _entered.add(bridge)
    try:
        if _exiting.is_set() and threading.current_thread().daemon:
            _entered.discard(bridge)
            threading.Event().wait()
        return switch(*args)
    finally:
        _entered.discard(bridge)


@atexit.register
def _leave_bridges() -> None:
    """Python ends a daemon thread by unwinding its stack, which crashes the process if it is inside a greenlet."""
    _exiting.set()
    deadline = time.monotonic() + 1
    while _entered and time.monotonic() < deadline:
        time.sleep(0.001)


after_fork(_entered.clear)


def async_form(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """The async twin of a blocking function or method."""

    @functools.wraps(function)
    async def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return await bridged(function, *args, **kwargs)

    return twin


def async_iterator_form(function: Callable[P, Generator[T, None, None]]) -> Callable[P, AsyncIterator[T]]:
    """The async twin of a blocking generator."""

    @functools.wraps(function)
    async def twin(*args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        items, end = function(*args, **kwargs), object()
        try:
            while (item := await bridged(lambda: next(items, end))) is not end:
                yield cast(T, item)
        finally:
            await bridged(items.close)

    return twin


def await_(awaitable: Awaitable[T]) -> T:
    """Await from blocking code that runs under `bridged`."""
    return cast(T, cast(greenlet, getcurrent().parent).switch(awaitable))


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Schedule a callback from any thread. A closed loop has nobody left to tell."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


def wait(future: Future[Any], timeout: float | None = None) -> bool:
    """Wait until the future is done or the time is up, and say which. Being cancelled leaves the future alone."""
    if future.done():
        return True
    if not on_loop():
        with contextlib.suppress(TimeoutError):
            future.exception(timeout)
        return future.done()
    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    future.add_done_callback(lambda _: call_on(loop, wake))
    timer = None if timeout is None else loop.call_later(timeout, wake)
    try:
        await_(woken)
    finally:
        if timer:
            timer.cancel()
    return future.done()


def result(future: Future[T]) -> T:
    wait(future)
    return future.result()


def pause(seconds: float) -> None:
    if on_loop():
        await_(asyncio.sleep(seconds))
    else:
        time.sleep(seconds)


@functools.cache
def _borrowed_threads() -> queue.SimpleQueue[Callable[[], None]]:
    """They are daemon threads, since the exit of the process would wait for an executor's while Redis is away."""
    work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            work.get()()

    for _ in range(4):
        threading.Thread(target=serve, name="funcgraph-read", daemon=True).start()
    return work


after_fork(_borrowed_threads.cache_clear)


def off_loop(function: Callable[[], T]) -> T:
    """Make a short blocking call, on a borrowed thread if it would block an event loop."""
    if not on_loop():
        return function()
    future: Future[T] = Promise()
    _borrowed_threads().put(functools.partial(fill, future, function))
    return result(future)


def in_thread(function: Callable[[], T], name: str) -> Future[T]:
    """Run a function on a daemon thread of its own, so that it never delays the exit of the process."""
    future: Future[T] = Promise()
    threading.Thread(
        target=contextvars.copy_context().run, args=(fill, future, function), name=name, daemon=True
    ).start()
    return future


_tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


def spawn(function: Callable[[], T], name: str) -> Future[T]:
    """Run engine code beside the caller: as an asyncio task under `bridged`, else on a thread."""
    return spawn_on(asyncio.get_running_loop(), function) if on_loop() else in_thread(function, name)


def spawn_on(loop: asyncio.AbstractEventLoop, function: Callable[[], T]) -> Future[T]:
    """Run engine code as a task of the loop. Call it on that loop's thread."""
    future: Future[T] = Promise()
    task = loop.create_task(bridged(fill, future, function))
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return future


def fill(future: Future[T], function: Callable[[], T]) -> None:
    """Run a function here, and give the future its result or its error."""
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
