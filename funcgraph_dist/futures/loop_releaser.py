"""Releases an async caller's futures on its event loop, one at a time.

After each release it lets everything that it woke come to rest. So whether two outcomes arrive a minute apart or
are both read from the journal, the caller does the same between them.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Future

from funcgraph_dist import async_bridge, cpython
from funcgraph_dist.futures import loop_survey
from funcgraph_dist.futures.order import Order
from funcgraph_dist.futures.roles import Caller, Pending, Slot, Source
from funcgraph_dist.replay.missed_waits import MissedWaits
from funcgraph_dist.storage.blobs.payloads import is_reference

# One release is given at most this many turns of the loop, and always this many on a loop that hides its queue.
_MOST_TURNS = 32
# At most this many futures are released in one turn, so that other work on the loop is not starved.
_MOST_RELEASES = 500


class LoopReleaser:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        caller: Caller,
        slot: Slot,
        source: Source,
        order: Order,
        missed_waits: MissedWaits,
        release: Callable[[], object],
    ) -> None:
        self.busy = False  # It has been woken, and has not come to rest since.
        self._loop = loop
        self._caller = caller
        self._slot = slot
        self._source = source
        self._order = order
        self._missed_waits = missed_waits
        self._release = release
        self._ready = cpython.ready_queue(loop)
        self._marker: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._has_started = False
        self._watched = 0  # This counts the pending futures that have callbacks, as one that is awaited has.
        self._slot_is_given_up = False
        self._slot_back: Future[None] | None = None
        self._draining: tuple[Callable[[], bool], asyncio.Future[None]] | None = None

    def wake(self) -> None:
        if not self.busy:
            self.busy = True
            async_bridge.call_on(self._loop, self._start)

    def count_watched(self, change: int) -> None:
        self._watched += change
        began_or_ceased_to_wait = self._watched == (1 if change > 0 else 0)
        if began_or_ceased_to_wait and (self._slot.has_slot or self._missed_waits.ahead):
            self.wake()

    def drain(self, finished: Callable[[], bool]) -> None:
        """Go on releasing until `finished()`, and return then."""
        drained = self._loop.create_future()
        self._draining = finished, drained
        self.wake()
        async_bridge.await_(drained)

    def _start(self, turns: int = 0) -> None:
        # Recorded outcomes are there at once, so first let the caller's branches get as far as they can without them.
        # The first outcome waits likewise, however quick it was, and so does the end of a pause.
        must_let_run = not self._has_started or self._order.unwinding or self._source.is_replaying()
        if must_let_run and turns < _MOST_TURNS and (self._ready is None or self._ready):
            self._loop.call_soon(self._start, turns + 1)
        else:
            self._has_started = True
            self._mark()
            self._step(_MOST_TURNS)

    def _mark(self) -> None:
        # The loop is first in, first out. So what a release schedules, and what that schedules in its turn, lies
        # between this marker and `_step`; when nothing does, the caller is at rest, however busy the loop is.
        self._marker = self._loop.call_soon(self._mark)

    def _stop_marking(self) -> None:
        assert self._marker
        self._marker.cancel()

    def _step(self, turns: int) -> None:
        order = self._order
        for _ in range(_MOST_RELEASES):
            is_at_rest = turns >= _MOST_TURNS or (self._ready and self._ready[-1] is self._marker)
            if not is_at_rest:
                break
            turns = 0
            order.unwinding = False
            order.failing = 0
            with order.lock:
                future = order.peek()
            if future is None or self._caller.error:
                return self._rest()
            if blocker := self._prepare(future):
                return self._wait_for(blocker)
            self._release()
        self._loop.call_soon(self._step, turns + 1)

    def _prepare(self, future: Pending) -> Future[None] | None:
        """What has to finish before the future can be released, if anything."""
        self._set_slot(given_up=False)
        if self._slot_back and not self._slot_back.done():
            return self._slot_back
        if is_reference(future.payload) and not future.call.fetched:
            return async_bridge.spawn_on(self._loop, lambda: self._source.fetch_payload(future))
        return None

    def _wait_for(self, blocker: Future[None]) -> None:
        self._stop_marking()
        blocker.add_done_callback(lambda _: async_bridge.call_on(self._loop, self._start))

    def _set_slot(self, *, given_up: bool) -> None:
        if given_up == self._slot_is_given_up:
            return
        self._slot_is_given_up = given_up
        if given_up:
            self._slot.give_up_slot()
        else:
            self._slot_back = self._slot.take_slot_back()

    def _rest(self) -> None:
        """There is nothing to release for now."""
        self._stop_marking()
        self.busy = False
        if self._timer:
            self._timer.cancel()
        stopped = self._caller.error is not None
        self._end_drain(stopped=stopped)
        is_waiting = self._watched > 0 or self._draining is not None
        self._set_slot(given_up=is_waiting and not stopped)
        if stopped:
            return
        with self._order.lock:
            if self._order.peek():  # It arrived while the releaser still counted as busy.
                self.wake()
            elif self._missed_waits.ahead:
                self._timer = self._loop.call_later(self._missed_waits.seconds_to_hold(), self.wake)
            elif self._only_sleeps():
                loop_survey.ask(self._loop, self._caller, self._on_surveyed)

    def _end_drain(self, *, stopped: bool) -> None:
        if self._draining is None:
            return
        finished, drained = self._draining
        if not self._watched:
            self._order.skip_missed_waits()
        if stopped or finished():
            self._draining = None
            if not drained.done():
                drained.set_result(None)

    def _only_sleeps(self) -> bool:
        return bool(self._watched) and self._source.only_long_sleeps()

    def _on_surveyed(self, has_other_work: bool) -> None:
        """Unwinding for a sleep would lose a branch that is about to run, a timeout or an `asyncio.sleep()`."""
        with self._order.lock:
            if self.busy or self._caller.error or not self._only_sleeps():
                return
            if has_other_work:
                self._timer = self._loop.call_later(1, self.wake, context=contextvars.Context())
            else:
                self._source.consider_sleeping()
