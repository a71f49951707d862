"""One journal's writes that wait, in order, behind an upload to the bucket. Other journals' writes go on."""

import collections
import logging
import threading
from collections.abc import Callable

logger = logging.getLogger("funcgraph_dist")


class HeldWrites:
    def __init__(self) -> None:
        self.values: dict[bytes, bytes] = {}  # These are still on their way, by reference.
        self._steps: collections.deque[Callable[[], object]] = collections.deque()
        self._is_running = False
        self._lock = threading.RLock()  # A finalizer may write while this is held.

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: Callable[[], object]) -> None:
        """Take the step on another thread, after those before it."""
        with self._lock:
            self._steps.append(step)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="funcgraph-upload", daemon=True).start()

    def _run(self) -> None:
        """A step is removed only once it is done, so a writer that finds none left overtakes nothing."""
        while True:
            try:
                self._steps[0]()
            except Exception:
                logger.exception("A write that had waited for an upload failed.")
            with self._lock:
                self._steps.popleft()
                if not self._steps:
                    self._is_running = False
                    return
