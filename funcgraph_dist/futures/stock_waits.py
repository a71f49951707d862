"""Makes `concurrent.futures.wait()` and `as_completed()` wait through the caller's `Completions`."""

from collections.abc import Callable

from funcgraph_dist import cpython
from funcgraph_dist.futures.completions import SEVERAL, Completions, never


class PollingLock:
    """`wait()` and `as_completed()` begin by acquiring this for each future, and then see which are done.

    With outcomes released in the background that is a matter of timing, so it is recorded, as one miss.
    """

    def __init__(self, completions: Completions, on_acquired: Callable[[], None]) -> None:
        self._on_acquired = on_acquired
        self._completions = completions
        self._lock = completions.lock

    def acquire(self) -> None:
        is_first = not cpython.is_held_here(self._lock)
        self._lock.acquire()
        if is_first:
            self._completions.release_until(never)
            self._completions.miss(SEVERAL)
        self._on_acquired()

    def __enter__(self) -> None:
        self._lock.acquire()

    def release(self, *_: object) -> None:
        self._lock.release()

    __exit__ = release


class _ReleasingEvent:
    """An event that releases a caller's outcomes while it is waited for."""

    def __init__(self, completions: Completions) -> None:
        self.completions = completions
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        self.completions.wake_threads()

    def is_set(self) -> bool:
        return self._is_set

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        in_time = self.completions.wait(self.is_set, timeout)
        self._is_set = True
        return in_time


def adopt_event(completions: Completions, event: cpython.Event) -> cpython.Event:
    """The event for a wait that includes a future of this caller."""
    if not isinstance(event, _ReleasingEvent):
        return _ReleasingEvent(completions)
    if event.completions is not completions:  # The wait releases another caller's outcomes, and not this one's.
        completions.release_in_background()
    return event
