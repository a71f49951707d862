"""What calls need from `fleet/`. The package attaches it at first use, so that a coordinator need not load Celery."""

from collections.abc import Callable
from typing import Any, Protocol


class Fleet(Protocol):
    def start_embedded_worker(self) -> Callable[[str], None]:
        """Start a Celery worker inside this process. Returns the function that has it serve one more queue."""

    def share_current_app(self) -> None:
        """Make the user's Celery app, if this thread has one, current on the threads of tasks too."""

    def async_result(self, call_id: str) -> Any:
        """Celery's `AsyncResult` for a call."""


fleet: Callable[[], Fleet]
