"""What calls need from `fleet/`. The package attaches it at first use, so that a coordinator need not load Celery."""

from collections.abc import Callable
from typing import Any, Protocol

from funcgraph_dist.storage.link import Link


class Fleet(Protocol):
    def embed(self, link: Link, queue: str) -> None:
        """Have a worker inside this process serve the queue."""

    def async_result(self, call_id: str) -> Any:
        """Celery's `AsyncResult` for a call."""


fleet: Callable[[], Fleet]
