"""The order in which a caller sees its calls complete: the same on every replay as it was the first time.

Outcomes are released one at a time, in the order that Redis numbered them, and only as the caller waits.
"""

import asyncio
import contextlib
import heapq
import itertools
import logging
import math
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from funcgraph_dist import async_bridge
from funcgraph_dist.futures.future import Call, SyncAsyncFuture
from funcgraph_dist.futures.holds import Holds
from funcgraph_dist.futures.loop_releaser import LoopReleaser
from funcgraph_dist.futures.pausing import Paused, is_pause
from funcgraph_dist.replay.missed_waits import Barriers

if TYPE_CHECKING:
    from funcgraph_dist.calls.ledger import Ledger

logger = logging.getLogger("funcgraph_dist")

_Entry = tuple[int, int, Call, SyncAsyncFuture[Any]]  # the outcome's order, then something that breaks ties


class Completions:
    def __init__(self, ledger: "Ledger", loop: asyncio.AbstractEventLoop | None, barriers: Barriers) -> None:
        self.lock = threading.RLock()
        self.loop = loop
        self.barriers = barriers
        self.latest = 0  # the order of the latest outcome released
        self.unwinding = False  # from a pause until the caller's loop has come to rest
        self.failing = 0  # likewise, the order of a failure
        self.in_callbacks = 0  # or nested entrypoints. Either may make a call, which the caller's end has to wait for
        self.in_background = False  # whether a thread releases outcomes while the caller is not waiting
        self._ledger = ledger
        self._scope = ledger.scope
        self._releaser = None if loop is None else LoopReleaser(self, ledger, loop)
        self._arrivals: deque[_Entry] = deque()  # the listener appends without the lock
        self._heap: list[_Entry] = []
        self._late: list[tuple[int, int, Callable[[], object]]] = []
        self._tickets = itertools.count()
        self._bells: set[queue.SimpleQueue[None]] = set()
        self.holds = Holds(ledger.scope, self._on_carrier_done)

    def on_own_loop(self) -> bool:
        return self.loop is not None and asyncio._get_running_loop() is self.loop

    def is_releasing(self) -> bool:
        """Whether what runs here was woken by an outcome, and so runs in a repeatable order."""
        return self._releaser is not None and self._releaser.busy and self.on_own_loop()

    def add(self, future: SyncAsyncFuture[Any]) -> None:
        call = future.call
        self._arrivals.append((call.order, id(call), call, future))

    def wake(self) -> None:
        if self._releaser:
            self._releaser.ring()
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
        while not self.barriers.allow(heap[0][0] if heap else sys.maxsize):
            if self.barriers.held_for() > 0:
                return None
            logger.warning("'%s' no longer gives up a wait that it gave up before. Going on.", self._scope.name)
            self.barriers.skip()
            self._on_barrier_passed()
        return heap[0][3] if heap else None

    def release(self, unless: Callable[[], bool] = bool) -> bool:
        with self.lock:
            if unless() or (future := self.next()) is None:
                return False
            order = heapq.heappop(self._heap)[0]
            self.latest = max(self.latest, order)
            self._ledger.read_outcome(future)
            if self._releaser and future.error is not None:
                self.failing, self.barriers.failed_in[order] = order, future.call.branch
            if isinstance(future.error, Paused):
                self.holds.hand_to_callbacks(future)
            future.settle()
            self.in_callbacks += 1
        try:
            future.run_callbacks()
        finally:
            with self.lock:
                self.in_callbacks -= 1
        self.wake_threads()
        return True

    def release_out_of_turn(self, future: SyncAsyncFuture[Any]) -> None:
        """For a blocking call in an async caller. The loop cannot release it, since that may be what is blocked."""
        self._block(lambda: future.call.n not in self._ledger.open, math.inf, may_idle=False)
        with self.lock:
            if not future.is_settled():
                future.call.withdrawn = True
                self._ledger.read_outcome(future)
                future.settle()
        self.wake()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Keep the caller from ending or pausing meanwhile."""
        with self.lock:
            self.in_callbacks += 1
        try:
            yield
        finally:
            with self.lock:
                self.in_callbacks -= 1
            self.wake()

    def miss(self, branch: int) -> None:
        """The caller found a call of this branch unfinished; -1 stands for a wait on several."""
        with self.lock:
            if self.barriers and self.barriers.repeat(branch):
                self._on_barrier_passed()
            elif self.is_unwinding():
                self.barriers.doubt(branch, self.latest)
            else:
                self.barriers.record(branch, self.latest, self.failing)

    def begin_unwinding(self) -> None:
        if self._releaser:
            self.unwinding = True
            self._releaser.ring()

    def hand_pause(self) -> None:
        """The branch that is running here is being given a pause."""
        self.holds.hand()

    def _on_carrier_done(self) -> None:
        if not self._scope.error:
            self.begin_unwinding()

    def is_unwinding(self) -> bool:
        """What the caller gives up because a pause is passing through it is no part of its path."""
        return self.unwinding or is_pause(sys.exception()) or self.holds.is_passing() or self.holds.applies()

    def pass_barriers(self) -> None:
        """The caller has ended, and nothing is left of it that could miss."""
        with self.lock:
            while self.barriers:
                self.barriers.skip()
                self._on_barrier_passed()

    def _on_barrier_passed(self) -> None:
        if not self.barriers:
            self._ledger.restart_dormant()
        self.wake()

    def advance(self, done: Callable[[], bool]) -> bool:
        while not self._releaser and self.release(unless=done):
            pass
        return done()

    def poll(self, done: Callable[[], bool], branch: int) -> bool:
        if self.advance(done):
            return True
        if not self._releaser:
            self._scope.check()
        self.miss(branch)
        return False

    def wait(self, done: Callable[[], bool], timeout: float | None, branch: int = -1) -> bool:
        """Block this thread until `done()`. `branch` is that of the call, when it waits for just one."""
        if self.advance(done):
            return True
        if self.on_own_loop() or self._scope.author.would_block_loop():
            raise asyncio.InvalidStateError(
                f"'{self._scope.name}' would block the event loop by waiting for a call. "
                "Use `await future`, asyncio.wait() or `await flow.ainvoke()` there."
            )
        if branch >= 0 and timeout is not None and self.barriers and self._ledger.path.replay.single_branch:
            timeout = 0  # it is on record, so there is no need to wait it out again
        if timeout is None or timeout > 0:
            with self._scope.author.slot_given_up():
                if self._block(done, math.inf if timeout is None else time.monotonic() + timeout, may_idle=True):
                    return True
        return self.poll(done, branch)

    def _block(self, done: Callable[[], bool], deadline: float, *, may_idle: bool) -> bool:
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            while True:
                self._bells.add(bell)  # before looking, so that an outcome which arrives meanwhile rings it
                if self.advance(done):
                    return True
                if may_idle and deadline == math.inf and not self._releaser:
                    self._ledger.consider_sleeping()
                self._scope.check(notice=may_idle)
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                with contextlib.suppress(queue.Empty):
                    bell.get(timeout=max(0.001, min(left, self.barriers.held_for(), 3600)))
        finally:
            self._bells.discard(bell)

    def drain(self, finished: Callable[[], bool]) -> None:
        """Wait, after the caller's function has ended, for the calls and branches that it left behind."""
        if self._releaser:
            self._releaser.drain(finished)
        else:
            self.pass_barriers()
            self.wait(finished, None)

    def call_in_order(self, order: int, callback: Callable[[], object]) -> None:
        """Schedule a callback on a finished future. `as_completed` yields as these are called, so they are sorted."""
        assert self.loop
        with self.lock:
            heapq.heappush(self._late, (order, next(self._tickets), callback))
        self.loop.call_soon_threadsafe(self._call_earliest)

    def _call_earliest(self) -> None:
        with self.lock:
            callback = heapq.heappop(self._late)[2]
        callback()

    def watch(self, change: int) -> None:
        """A pending future has gained its first callback, or lost its last."""
        if self._releaser:
            self._releaser.watch(change)
        elif change > 0:
            self.release_in_background()

    def release_in_background(self) -> None:
        """A caller that relies on callbacks may never wait here, so a thread does so on its behalf."""
        if not self.in_background and not self._releaser:
            self.in_background = True
            async_bridge.in_thread(self._release_until_closed, "funcgraph-callbacks")

    def _release_until_closed(self) -> None:
        try:
            self._block(bool, math.inf, may_idle=False)
        except BaseException as error:
            self._ledger.fail_unsettled(error)
