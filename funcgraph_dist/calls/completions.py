"""The order in which a caller sees its calls complete: the same on every replay as it was the first time.

Outcomes are released one at a time, in the order that Redis numbered them, and only as the caller waits. Each time the
caller finds a call unfinished (a timeout, a poll, a cancel) that is a miss. On replay recorded misses are barriers:
nothing later is released until the caller has missed as often again.
"""

import asyncio
import contextlib
import heapq
import logging
import math
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from funcgraph_dist import waiting
from funcgraph_dist.calls.futures import Call, SyncAsyncFuture
from funcgraph_dist.calls.pausing import is_pause
from funcgraph_dist.calls.pump import Pump

if TYPE_CHECKING:
    from funcgraph_dist.calls.ledger import Ledger

logger = logging.getLogger("funcgraph_dist")

_Entry = tuple[int, int, Call, SyncAsyncFuture[Any]]  # the outcome's order, then something that breaks ties


@dataclass(slots=True)
class Barrier:
    after: int  # the order of the latest outcome that had been released
    misses: int
    elapsed: float  # seconds into the caller; no timeout that it is waiting out again can be longer


class Completions:
    def __init__(self, ledger: "Ledger", loop: asyncio.AbstractEventLoop | None, barriers: list[Barrier]) -> None:
        self.lock = threading.RLock()
        self.loop = loop
        self.barriers = deque(barriers)
        self.new_barriers: list[Barrier] = []
        self.latest = 0  # the order of the latest outcome released
        self.missed: int | None = None  # the number of the barrier that the latest miss belongs to
        self.unwinding = False  # from a pause until the caller's loop has come to rest
        self.in_callbacks = 0
        self._ledger = ledger
        self._scope = ledger.scope
        self._pump = None if loop is None else Pump(self, ledger, loop)
        self._thread = threading.get_ident()
        self._arrivals: deque[_Entry] = deque()  # the listener appends without the lock
        self._heap: list[_Entry] = []
        self._bells: set[queue.SimpleQueue[None]] = set()
        self._barriers_behind = 0
        self._began = time.monotonic()
        self._held_since: float | None = None
        self._background = False

    def on_own_loop(self) -> bool:
        return self.loop is not None and threading.get_ident() == self._thread

    def add(self, future: SyncAsyncFuture[Any]) -> None:
        call = future.call
        self._arrivals.append((call.order, id(call), call, future))

    def wake(self) -> None:
        if self._pump:
            self._pump.ring()
        self.wake_threads()

    def wake_threads(self) -> None:
        while self._bells:
            with contextlib.suppress(KeyError):
                self._bells.pop().put(None)

    def unreleased(self) -> list[SyncAsyncFuture[Any]]:
        with self.lock:
            self.next()
            return [future for *_, future in self._heap]

    def is_empty(self) -> bool:
        return not (self._heap or self._arrivals)

    def next(self) -> SyncAsyncFuture[Any] | None:
        """The future to release now, if any. Call it under the lock."""
        heap = self._heap
        while self._arrivals:
            heapq.heappush(heap, self._arrivals.popleft())
        while heap and heap[0][2].withdrawn:
            heapq.heappop(heap)
        if self.barriers and not (heap and heap[0][0] <= self.barriers[0].after):
            if self.held_for() > 0:
                return None
            logger.warning("'%s' no longer gives up a wait that it gave up before. Going on.", self._scope.name)
            self._pass_barrier()
            return self.next()
        return heap[0][3] if heap else None

    def held_for(self) -> float:
        """How much longer a barrier may hold. It cannot hold for ever: a deploy may have removed the timeout."""
        if not self.barriers:
            return math.inf
        self._held_since = self._held_since or time.monotonic()
        return self._held_since + self.barriers[0].elapsed + 1 - time.monotonic()

    def release(self, unless: Callable[[], bool] = bool) -> bool:
        with self.lock:
            if unless() or (future := self.next()) is None:
                return False
            order = heapq.heappop(self._heap)[0]
            self.latest, self._held_since = max(self.latest, order), None
            self._ledger.read_outcome(future)
            future.settle()
            self.in_callbacks += 1  # a callback may make a call, which the caller's end has to wait for
        try:
            future.run_callbacks()
        finally:
            with self.lock:
                self.in_callbacks -= 1
        self.wake_threads()
        return True

    def miss(self) -> None:
        with self.lock:
            if self.is_unwinding():
                return
            if self.barriers and self.next():  # the replay has not got as far as the barrier, so this is another miss
                return
            if self.barriers:
                self.missed = self._barriers_behind
                self.barriers[0].misses -= 1
                if self.barriers[0].misses <= 0:
                    self._pass_barrier()
                return
            if not self.new_barriers or self.new_barriers[-1].after != self.latest:
                self.new_barriers.append(Barrier(self.latest, 0, 0))
                self._barriers_behind += 1
            self.missed = self._barriers_behind - 1
            self.new_barriers[-1].misses += 1
            self.new_barriers[-1].elapsed = time.monotonic() - self._began

    def begin_unwinding(self) -> None:
        if self._pump:
            self.unwinding = True
            self._pump.ring()

    def is_unwinding(self) -> bool:
        """What the caller gives up because a pause is passing through it is no part of its path."""
        return self.unwinding or is_pause(sys.exception())

    def pass_barriers(self) -> None:
        """The caller has ended, and nothing is left of it that could miss."""
        with self.lock:
            while self.barriers:
                self._pass_barrier()

    def _pass_barrier(self) -> None:
        self.barriers.popleft()
        self._barriers_behind += 1
        self._held_since = None
        if not self.barriers:
            self._ledger.restart_dormant()
        self.wake()

    def _advance(self, done: Callable[[], bool]) -> bool:
        while not self._pump and self.release(unless=done):
            pass
        return done()

    def poll(self, done: Callable[[], bool]) -> bool:
        if self._advance(done):
            return True
        if not self._pump:
            self._scope.check()
        self.miss()
        return False

    def wait(self, done: Callable[[], bool], timeout: float | None, *, shortcut: bool = False) -> bool:
        """Block this thread until `done()`. With `shortcut`, a timeout that is on record is not waited out again."""
        if self._advance(done):
            return True
        if self.on_own_loop() or self._scope.holder.would_block_loop():
            raise asyncio.InvalidStateError(
                f"'{self._scope.name}' would block the event loop by waiting for a call. "
                "Use `await future`, asyncio.wait() or `await flow.ainvoke()` there."
            )
        if shortcut and timeout is not None and self.barriers and self._ledger.path.replay.single_branch:
            timeout = 0
        if timeout is None or timeout > 0:
            with self._scope.holder.vacated():
                if self._block(done, math.inf if timeout is None else time.monotonic() + timeout, may_idle=True):
                    return True
        return self.poll(done)

    def _block(self, done: Callable[[], bool], deadline: float, *, may_idle: bool) -> bool:
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            while True:
                self._bells.add(bell)  # before looking, so that an outcome which arrives meanwhile rings it
                if self._advance(done):
                    return True
                if may_idle and deadline == math.inf and not self._pump:
                    self._ledger.consider_sleeping()
                self._scope.check(notice=may_idle)
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                with contextlib.suppress(queue.Empty):
                    bell.get(timeout=max(0.001, min(left, self.held_for(), 3600)))
        finally:
            self._bells.discard(bell)

    def drain(self, finished: Callable[[], bool]) -> None:
        """Wait, after the caller's function has ended, for the calls and branches that it left behind."""
        if self._pump:
            self._pump.drain(finished)
        else:
            self.pass_barriers()
            self.wait(finished, None)

    def watch(self, change: int) -> None:
        """A pending future has gained its first callback, or lost its last."""
        if self._pump:
            self._pump.watch(change)
        elif change > 0:
            self.release_in_background()

    def release_in_background(self) -> None:
        """A caller that relies on callbacks may never wait here, so a thread does so on its behalf."""
        if not self._background and not self._pump:
            self._background = True
            waiting.in_thread(self._release_until_closed, "funcgraph-callbacks")

    def _release_until_closed(self) -> None:
        try:
            self._block(bool, math.inf, may_idle=False)
        except BaseException as error:
            self._ledger.fail_unsettled(error)
