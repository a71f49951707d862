"""Releases an async caller's futures on its event loop, one at a time.

After each release it lets everything that it woke come to rest. So whether two outcomes arrive a minute apart or
are both read from the journal, the caller does the same between them.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from funcgraph_dist import async_bridge
from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.storage.blobs.payloads import is_reference

if TYPE_CHECKING:
    from funcgraph_dist.calls.ledger import Ledger
    from funcgraph_dist.futures.completions import Completions
    from funcgraph_dist.futures.future import SyncAsyncFuture

# Turns of the loop that one release is given at most, and always on a loop such as uvloop that hides its queue.
_MOST_TURNS = 32
_MOST_RELEASES = 500  # in one turn, so that other work on the loop is not starved


class LoopReleaser:
    def __init__(self, completions: "Completions", ledger: "Ledger", loop: asyncio.AbstractEventLoop) -> None:
        self._completions = completions
        self._ledger = ledger
        self._author = ledger.scope.author
        self._loop = loop
        self._ready: Any = getattr(loop, "_ready", None)
        self._marker: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._busy = False
        self._started = False
        self._watched = 0
        self._vacated = False
        self._seated: Future[None] | None = None
        self._draining: tuple[Callable[[], bool], asyncio.Future[None]] | None = None

    @property
    def busy(self) -> bool:
        return self._busy

    def ring(self) -> None:
        if not self._busy:
            self._busy = True
            async_bridge.call_on(self._loop, self._start)

    def watch(self, change: int) -> None:
        self._watched += change
        if self._watched == (change > 0) and (self._author.has_slot or self._completions.barriers):
            self.ring()

    def drain(self, finished: Callable[[], bool]) -> None:
        self._draining = finished, (drained := self._loop.create_future())
        self.ring()
        async_bridge.await_(drained)

    def _start(self, turns: int = 0) -> None:
        # Recorded outcomes are there at once, so first let the caller's branches get as far as they can without them.
        # The first outcome waits likewise, however quick it was, and so does the end of a pause.
        astir = not self._started or self._ledger.path.replay.replaying or self._completions.unwinding
        if astir and turns < _MOST_TURNS and (self._ready is None or self._ready):
            self._loop.call_soon(self._start, turns + 1)
        else:
            self._started = True
            self._mark()
            self._step(_MOST_TURNS)

    def _mark(self) -> None:
        # The loop is first in, first out. So what a release schedules, and what that schedules in its turn, lies
        # between this marker and `_step`; when nothing does, the caller is at rest, however busy the loop is.
        self._marker = self._loop.call_soon(self._mark)

    def _step(self, turns: int) -> None:
        for _ in range(_MOST_RELEASES):
            if turns < _MOST_TURNS and not (self._ready and self._ready[-1] is self._marker):
                break
            turns, self._completions.unwinding, self._completions.failing = 0, False, 0
            with self._completions.lock:
                future = self._completions.next()
            if future is None or self._ledger.scope.error:
                return self._rest()
            if blocker := self._prepare(future):
                return self._wait_for(blocker)
            self._completions.release()
        self._loop.call_soon(self._step, turns + 1)

    def _prepare(self, future: "SyncAsyncFuture[Any]") -> Future[None] | None:
        """What has to finish before the future can be released, if anything."""
        self._set_vacated(False)
        if self._seated and not self._seated.done():
            return self._seated
        if is_reference(future.payload):
            return async_bridge.spawn_on(self._loop, lambda: self._ledger.fetch_payload(future))
        return None

    def _wait_for(self, blocker: Future[None]) -> None:
        assert self._marker
        self._marker.cancel()
        blocker.add_done_callback(lambda _: async_bridge.call_on(self._loop, self._start))

    def _set_vacated(self, vacated: bool) -> None:
        if vacated != self._vacated:
            self._vacated = vacated
            if vacated:
                self._author.give_up_slot()
            else:
                self._seated = self._author.take_slot_back()

    def _rest(self) -> None:
        assert self._marker
        self._marker.cancel()
        self._busy = False
        if self._timer:
            self._timer.cancel()
        stopped = self._ledger.scope.error is not None
        if self._draining and not self._watched:
            self._completions.pass_barriers()
        if self._draining and (stopped or self._draining[0]()):
            drained, self._draining = self._draining[1], None
            if not drained.done():
                drained.set_result(None)
        self._set_vacated(not stopped and (self._watched > 0 or self._draining is not None))
        with self._completions.lock:
            if stopped:
                return
            if self._completions.next():  # it arrived while the releaser still counted as busy
                self.ring()
            elif self._completions.barriers:
                self._timer = self._loop.call_later(self._completions.barriers.held_for(), self.ring)
            elif self._watched and self._ledger.only_long_sleeps() and not self._has_other_work():
                self._ledger.consider_sleeping()

    def _has_other_work(self) -> bool:
        """Whether the caller has a branch about to run, a timeout or an asyncio.sleep(), which unwinding would lose."""
        timers = getattr(self._loop, "_scheduled", None)
        scope = self._ledger.scope
        if timers is not None and not any(
            not each.cancelled() and each._context.get(CURRENT) is scope for each in [*self._ready, *timers]
        ):
            return False
        self._timer = self._loop.call_later(1, self.ring, context=contextvars.Context())
        return True
