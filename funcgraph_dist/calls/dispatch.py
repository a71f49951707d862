"""What calls need from `fleet/`. The package attaches it at first use, so that a coordinator need not load Celery."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from funcgraph_dist.futures.call import Queued
from funcgraph_dist.storage.journal.journal import Journal

SENTRY = "sentry_sdk.integrations.celery"


class Fleet(Protocol):
    def start_embedded_worker(self) -> Callable[[str], None]:
        """Start a Celery worker inside this process. Returns the function that has it serve one more queue."""

    def share_current_app(self) -> None:
        """Make the user's Celery app, if this thread has one, current on the threads of tasks too."""

    def async_result(self, call_id: str) -> Any:
        """Celery's `AsyncResult` for a call."""

    def publishing(self, journal: Journal, call_id: str, call: Queued, spec: bytes) -> AbstractContextManager[bytes]:
        """Send Celery's publish signals around a new call. It gives the packed `Spec` with its listeners' headers."""


fleet: Callable[[], Fleet]


def is_publishing_heard() -> bool:
    """Nothing can listen to Celery's signals without having loaded them, so this need not load them."""
    signals = sys.modules.get("celery.signals")
    if not hasattr(signals, "after_task_publish"):  # Another thread may be importing it.
        return False
    assert signals
    return bool(signals.before_task_publish.receivers or signals.after_task_publish.receivers or SENTRY in sys.modules)
