"""How a caller waits, so that it sees its calls complete in the same order on every replay.

Outcomes are released one at a time, and only as the caller waits. A sync caller releases them itself, on the thread
that waits. For an async caller a `LoopReleaser` does.
"""

import asyncio
import contextlib
import heapq
import itertools
import math
import queue
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import Context

from funcgraph_dist import async_bridge, cpython
from funcgraph_dist.futures.holds import Holds
from funcgraph_dist.futures.loop_releaser import LoopReleaser
from funcgraph_dist.futures.order import Order
from funcgraph_dist.futures.pausing import Paused, is_pause
from funcgraph_dist.futures.roles import Caller, Pending, Slot, Source
from funcgraph_dist.replay.missed_waits import MissedWaits

SEVERAL = -1  # This stands for the branch of the call, in a wait on several calls.


def never() -> bool:
    return False


class Completions:
    def __init__(self, caller: Caller, slot: Slot, source: Source, missed_waits: MissedWaits) -> None:
        self._order = order = Order(caller.name, missed_waits, self._on_wait_passed)
        self.add = order.add
        self.is_empty = order.is_empty
        self.unreleased = order.unreleased
        self.lock = order.lock
        self.loop = loop = caller.loop
        # Callbacks and nested entrypoints may make calls, so the caller cannot end while any is running.
        self.active_helpers = 0
        # A thread is releasing outcomes even while the caller is not waiting.
        self.in_background = False
        self._caller = caller
        self._slot = slot
        self._source = source
        self._missed_waits = missed_waits
        self._holds = Holds(caller, self._on_held_task_done)
        self._releaser: LoopReleaser | None = None
        if loop:
            self._releaser = LoopReleaser(loop, caller, slot, source, order, missed_waits, self.release)
        self._late_callbacks: list[tuple[int, int, Callable[[], object]]] = []
        self._tickets = itertools.count()
        self._bells: set[queue.SimpleQueue[None]] = set()  # Each blocked thread has one.

    @property
    def latest(self) -> int:
        """The order of the latest outcome that has been released."""
        return self._order.latest

    def on_own_loop(self) -> bool:
        return cpython.is_running_here(self.loop)

    def is_releasing(self) -> bool:
        """Whether what runs here was woken by an outcome, and so runs in a repeatable order."""
        return self._releaser is not None and self._releaser.busy and self.on_own_loop()

    # Releasing

    def release(self, unless: Callable[[], bool] = never) -> bool:
        """Complete the next future and run its callbacks. Says whether there was one."""
        with self.lock:
            if unless() or (future := self._order.peek()) is None:
                return False
            order = self._order.pop()
            self._source.read_outcome(future)
            if self._releaser and future.error is not None:
                self._order.failing = order
                self._missed_waits.add_failure(order, future.call.branch)
            if isinstance(future.error, Paused):
                self._holds.hand_to_callbacks(future.callbacks)
            future.settle()
            self.active_helpers += 1
        try:
            future.run_callbacks()
        finally:
            with self.lock:
                self.active_helpers -= 1
        self.wake_threads()
        return True

    def release_until(self, done: Callable[[], bool]) -> bool:
        """Release the outcomes that a sync caller has ready, but none after `done()`. Returns `done()`."""
        while not self._releaser and self.release(unless=done):
            pass
        return done()

    def release_out_of_turn(self, future: Pending) -> None:
        """For a blocking call in an async caller. The loop cannot release it, since that may be what is blocked."""
        self._block(lambda: not self._source.is_open(future.call), math.inf, is_users_wait=False)
        with self.lock:
            if not future.is_settled():
                future.call.withdrawn = True
                self._source.read_outcome(future)
                future.settle()
        self.wake()

    def release_in_background(self) -> None:
        """A sync caller that relies on callbacks may never wait, so a thread does so on its behalf."""
        if not self.in_background and not self._releaser:
            self.in_background = True
            async_bridge.in_thread(self._release_until_closed, "funcgraph-callbacks")

    def _release_until_closed(self) -> None:
        try:
            self._block(never, math.inf, is_users_wait=False)
        except BaseException as error:
            self._source.fail_unsettled(error)

    # Waiting

    def poll(self, done: Callable[[], bool], branch: int) -> bool:
        if self.release_until(done):
            return True
        if not self._releaser:
            self._caller.check()
        self.miss(branch)
        return False

    def wait(self, done: Callable[[], bool], timeout: float | None, branch: int = SEVERAL) -> bool:
        """Block this thread until `done()`. `branch` is the one that made the call that is waited for."""
        if self.release_until(done):
            return True
        if self.on_own_loop() or self._slot.would_block_loop():
            raise asyncio.InvalidStateError(
                f"'{self._caller.name}' would block the event loop by waiting for a call. "
                "Use `await future`, asyncio.wait() or `await flow.ainvoke()` there."
            )
        if branch != SEVERAL and timeout is not None and self._missed_waits.ahead and self._source.had_one_branch():
            timeout = 0  # The timeout is on record, so there is no need to wait it out again.
        if timeout is None or timeout > 0:
            with self._slot.slot_given_up():
                deadline = math.inf if timeout is None else time.monotonic() + timeout
                if self._block(done, deadline, is_users_wait=True):
                    return True
        return self.poll(done, branch)

    def drain(self, finished: Callable[[], bool]) -> None:
        """Wait, after the caller's function has ended, for the calls and branches that it left behind."""
        if self._releaser:
            self._releaser.drain(finished)
        else:
            self._order.skip_missed_waits()
            self.wait(finished, None)

    def _block(self, done: Callable[[], bool], deadline: float, *, is_users_wait: bool) -> bool:
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            while True:
                # The bell is added before looking, so that an outcome which arrives meanwhile rings it.
                self._bells.add(bell)
                if self.release_until(done):
                    return True
                if is_users_wait and deadline == math.inf and not self._releaser:
                    self._source.consider_sleeping()
                self._caller.check(notice=is_users_wait)
                left = deadline - time.monotonic()
                if left <= 0:
                    return False
                seconds = min(left, self._missed_waits.seconds_to_hold(), 3600)
                with contextlib.suppress(queue.Empty):
                    bell.get(timeout=max(0.001, seconds))
        finally:
            self._bells.discard(bell)

    def wake(self) -> None:
        """Have whatever waits look again. Any thread may call this."""
        if self._releaser:
            self._releaser.wake()
        self.wake_threads()

    def wake_threads(self) -> None:
        while self._bells:
            with contextlib.suppress(KeyError):
                self._bells.pop().put(None)

    def miss(self, branch: int) -> None:
        """The caller found a call of this branch unfinished."""
        missed_waits = self._missed_waits
        with self.lock:
            if missed_waits.ahead and missed_waits.repeat(branch):
                self._on_wait_passed()
            elif self.is_unwinding():
                missed_waits.doubt(branch, self._order.latest)
            else:
                missed_waits.record(branch, self._order.latest, self._order.failing)

    def _on_wait_passed(self) -> None:
        if not self._missed_waits.ahead:
            self._source.restart_dormant()
        self.wake()

    # Callbacks and nested entrypoints

    @contextlib.contextmanager
    def helping(self) -> Iterator[None]:
        """Keep the caller from ending or pausing meanwhile."""
        with self.lock:
            self.active_helpers += 1
        try:
            yield
        finally:
            with self.lock:
                self.active_helpers -= 1
            self.wake()

    def count_watched(self, change: int) -> None:
        """A pending future has gained its first callback (1), or lost its last (-1)."""
        if self._releaser:
            self._releaser.count_watched(change)
        elif change > 0:
            self.release_in_background()

    def call_in_order(self, order: int, callback: Callable[[], object]) -> None:
        """Schedule a callback on a finished future. `as_completed` yields as these are called, so they are sorted."""
        assert self.loop
        with self.lock:
            heapq.heappush(self._late_callbacks, (order, next(self._tickets), callback))
        self.loop.call_soon_threadsafe(self._call_earliest)

    def _call_earliest(self) -> None:
        with self.lock:
            *_, callback = heapq.heappop(self._late_callbacks)
        callback()

    # Pausing

    def begin_unwinding(self) -> None:
        if self._releaser:
            self._order.unwinding = True
            self._releaser.wake()

    def _on_held_task_done(self) -> None:
        if not self._caller.error:
            self.begin_unwinding()

    def hand_pause(self, callback: Context | None = None) -> None:
        """The branch that is running here is being given a pause, and so is the callback with that context."""
        self._holds.hand(callback)

    def is_held(self) -> bool:
        """Whether the branch that is running here has been given a pause."""
        return self._holds.applies()

    def pause_reached_main(self) -> bool:
        return self._holds.reached_main()

    def is_cancelled_by_pause(self, error: BaseException) -> bool:
        return self._order.unwinding and isinstance(error, asyncio.CancelledError)

    def is_unwinding(self) -> bool:
        """Whether a pause is passing through the caller. What it gives up because of that is no part of its path."""
        return self._order.unwinding or is_pause(sys.exception()) or self._holds.is_passing() or self._holds.applies()
