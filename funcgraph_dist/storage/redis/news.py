"""Waiting for something to happen in a run, without holding a connection."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError

from funcgraph_dist import async_bridge

_CHECKS_PER_SECOND = 10


class NewsWaiters:
    """Wakes those in this process who wait for something to happen in a run."""

    def __init__(self) -> None:
        self._waiting: dict[str, set[Future[None]]] = {}
        self._lock = threading.RLock()  # The garbage collector may close a stream while this thread has it.

    def wake(self, run_id: str) -> None:
        for future in list(self._waiting.get(run_id, ())):
            with contextlib.suppress(InvalidStateError):
                future.set_result(None)

    def wake_all(self) -> None:
        for run_id in list(self._waiting):
            self.wake(run_id)

    def patience(self, seconds: float) -> float:
        """How long to wait before looking anyway. It grows with the runs awaited, so that Redis's load does not."""
        return max(seconds, len(self._waiting) / _CHECKS_PER_SECOND)

    @contextlib.contextmanager
    def expect(self, run_id: str) -> Iterator[Future[None]]:
        """Enter this before asking for news, so that none is missed. Wait with a timeout: Redis may lose any."""
        future: Future[None] = async_bridge.Promise()
        with self._lock:  # Otherwise one who is leaving could drop the set that this is about to join.
            self._waiting.setdefault(run_id, set()).add(future)
        try:
            yield future
        finally:
            with self._lock:
                self._waiting[run_id].discard(future)
                if not self._waiting[run_id]:
                    del self._waiting[run_id]
