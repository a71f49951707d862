"""Where attempts run: threads for sync functions, and one long-lived event loop for async ones."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable

from funcgraph_dist import async_bridge

logger = logging.getLogger("funcgraph_dist")

SYNC_SLOTS, ASYNC_SLOTS = 32, 1000
_IDLE_SECONDS = 30


class Threads:
    """Runs `size` functions at once. One that waits for a child leaves its slot, and keeps only its thread.

    Only one thread is woken at a time, and it wakes the next as it takes a function. So quick functions run back to
    back on one thread, with no switching, and slow ones still spread out at once.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._lock = threading.Lock()
        self._work: deque[Callable[[], object]] = deque()
        self._idle: list[queue.SimpleQueue[None]] = []
        self._returning: deque[queue.SimpleQueue[None]] = deque()
        self._running = 0
        self._waking = False
        self.abandoned: set[Seat] = set()

    def resize(self, size: int) -> None:
        with self._lock:
            self.size = size
            while self._returning and self._running < size:
                self._running += 1
                self._returning.popleft().put(None)
            self._wake()

    def submit(self, function: Callable[[], object]) -> None:
        with self._lock:
            self._work.append(function)
            self._wake()

    def is_full(self) -> bool:
        """Whether a function that is submitted now would have to wait for another."""
        with self._lock:
            return self._running + len(self._work) >= self.size

    def leave(self) -> None:
        with self._lock:
            self._free_slot()
            self._wake()

    def enter(self, *, wait: bool = True) -> None:
        with self._lock:
            if self._running < self.size or not wait:
                self._running += 1
                return
            bell: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._returning.append(bell)
        bell.get()

    def _free_slot(self) -> None:
        if self._returning and self._running <= self.size:
            self._returning.popleft().put(None)
        else:
            self._running -= 1

    def _wake(self) -> None:
        if self._work and not self._waking and self._running < self.size:
            self._waking = True
            if self._idle:
                self._idle.pop().put(None)
            else:
                threading.Thread(target=self._serve, name="funcgraph-task", daemon=True).start()

    def _serve(self) -> None:
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        function = None
        while True:
            with self._lock:
                if function is None:
                    self._waking = False
                else:
                    self._free_slot()
                function = self._work.popleft() if self._work and self._running < self.size else None
                if function is None:
                    self._idle.append(bell)
                else:
                    self._running += 1
                    self._wake()
            if function is not None:
                _guarded(function)
            elif not self._rest(bell):
                return

    def _rest(self, bell: queue.SimpleQueue[None]) -> bool:
        try:
            bell.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with self._lock:
                if bell in self._idle:
                    self._idle.remove(bell)
                    return False
            bell.get()
        return True


class Seat:
    """A running function's slot among `Threads`, which another thread can take from it if it is stuck."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._lock = threading.Lock()
        self._is_held = True

    def abandon(self) -> None:
        with self._lock:
            if self._is_held:
                self._is_held = False
                self._threads.abandoned.add(self)
                self._threads.leave()

    def close(self) -> None:
        """The function has ended. Its thread is about to free a slot, so it must have one."""
        with self._lock:
            if self in self._threads.abandoned:
                self._threads.abandoned.remove(self)
                self._threads.enter(wait=False)
            self._is_held = False


def start_loop(name: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # An asyncio task of the user's has raised it.
                loop.run_forever()

    threading.Thread(target=serve, name=name, daemon=True).start()
    return loop


def run_on(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    """Run engine code on a loop, from any thread."""
    async_bridge.call_on(loop, lambda: async_bridge.spawn_on(loop, lambda: _guarded(function)))


def _guarded(function: Callable[[], object]) -> None:
    try:
        function()
    except BaseException:
        logger.exception("A job ended with an error outside its task.")
