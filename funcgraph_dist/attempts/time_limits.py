"""Time limits. Python cannot kill a thread, so an attempt that passes its limit is reported as failed and left behind.

One thread watches the clocks, and only while there are any, so an attempt without a limit pays nothing.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from funcgraph_dist import async_bridge, cpython
from funcgraph_dist.attempts.executors import Seat
from funcgraph_dist.attempts.vitals import Vitals
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.errors import NodeTimeoutError

_LOOK_EVERY_SECONDS = 0.05


class Clock:
    """The time that one attempt has run for. It stands still while the attempt waits for a child or for its batch."""

    def __init__(self, scope: Scope, hard: float | None, soft: float | None, expire: Callable[[float], None]) -> None:
        self.seat: Seat | None = None
        self._scope, self._hard, self._soft, self._expire = scope, hard, soft, expire
        self._watch: Watch | None = None
        self._lock = threading.Lock()
        self._pauses = 1
        self._spent = self._since = 0.0
        self._is_over = self._awaits_loop = False

    @contextlib.contextmanager
    def watched_by(self, watch: "Watch") -> Iterator[None]:
        self._watch = watch
        watch.add(self)
        try:
            yield
        finally:
            with self._lock:
                self._is_over = True
            watch.remove(self)

    def pause(self) -> None:
        with self._lock:
            self._spent = self._elapsed()
            self._pauses += 1

    def resume(self) -> None:
        with self._lock:
            self._pauses -= 1
            self._since = time.monotonic()
        # The function may take the GIL for good before the watch next looks.
        if self._watch and (deadline := self.deadline()):
            self._watch.expect(deadline)

    def _elapsed(self) -> float:
        return self._spent + (0 if self._pauses else time.monotonic() - self._since)

    def deadline(self) -> float | None:
        """When this process must have dealt with the hard limit. An async attempt also needs its loop to respond."""
        if self._hard and (self._awaits_loop or not (self._pauses or self._is_over)):
            return self._since + self._hard - self._spent
        return None

    def look(self) -> None:
        with self._lock:
            if self._is_over or self._pauses:
                return
            elapsed = self._elapsed()
            if self._hard and elapsed >= self._hard:
                self._is_over = True
                if loop := self._scope.loop:
                    self._awaits_loop = True
                    async_bridge.call_on(loop, lambda: setattr(self, "_awaits_loop", False))
                # The report may read Redis, and other clocks must not wait for that.
                async_bridge.in_thread(lambda: self._end(self._hard or 0), "funcgraph-time-limit")
            elif self._soft and elapsed >= self._soft and raise_soft_limit(self._scope):
                self._soft = None

    def _end(self, limit: float) -> None:
        if self.seat:
            self.seat.abandon()
        self._expire(limit)


class Watch:
    """The clocks of this process. Its keeper is told the earliest deadline, and ends the process if that is missed."""

    def __init__(self, get_vitals: Callable[[], Vitals | None]) -> None:
        self._get_vitals = get_vitals
        self._lock = threading.Lock()
        self._clocks: set[Clock] = set()
        self._is_watching = False

    def add(self, clock: Clock) -> None:
        with self._lock:
            self._clocks.add(clock)
            if not self._is_watching:
                threading.Thread(target=self._watch, name="funcgraph-clocks", daemon=True).start()
                self._is_watching = True

    def remove(self, clock: Clock) -> None:
        with self._lock:
            self._clocks.discard(clock)
            if not self._clocks and (vitals := self._get_vitals()):
                vitals.set_deadline(None)

    def expect(self, deadline: float) -> None:
        if vitals := self._get_vitals():
            with self._lock:
                vitals.set_deadline(min(deadline, vitals.deadline() or deadline))

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_EVERY_SECONDS)
            for clock in list(self._clocks):
                clock.look()
            with self._lock:
                if vitals := self._get_vitals():
                    vitals.set_deadline(min(filter(None, map(Clock.deadline, self._clocks)), default=None))
                if not self._clocks:
                    self._is_watching = False
                    return


def time_limit_error(name: str, limit: float) -> NodeTimeoutError:
    error = NodeTimeoutError(name, limit, kind="run", run_timeout=limit)
    error.args = (
        f"'{name}' ran past its time limit of {limit} s. Make it quicker, or raise its time_limit= or the worker's "
        "--time-limit.",
    )
    return error


def raise_soft_limit(scope: Scope) -> bool:
    """Tell the function, from another thread. Returns False if it is inside our code, which must not be interrupted."""
    from celery.exceptions import SoftTimeLimitExceeded  # Only a worker has soft limits, and only it loads Celery.

    if scope.loop:
        scope.abort(SoftTimeLimitExceeded(f"'{scope.name}' ran past its soft time limit."), withdraw=True)
        return True
    thread = scope.main
    return isinstance(thread, threading.Thread) and cpython.raise_in(thread, SoftTimeLimitExceeded, is_users_code)


def is_users_code(frame: FrameType | None) -> bool:
    """Whether the nearest of our frames below this one is the one that calls the user's function."""
    above = None
    while frame and not frame.f_globals.get("__name__", "").startswith("funcgraph_dist."):
        above, frame = frame, frame.f_back
    if frame is None or above is None:
        return False
    # That frame also enters and leaves our hooks, through contextlib.
    return frame.f_code.co_name == "_call_function" and above.f_code.co_name not in ("__enter__", "__exit__")
