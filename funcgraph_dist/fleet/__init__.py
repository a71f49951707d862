"""Celery: the app, its transport, pool, result backend and worker. Only this folder uses their private names."""

from collections.abc import Callable
from typing import Any

from funcgraph_dist.fleet.app import app
from funcgraph_dist.fleet.embedded import EmbeddedWorker
from funcgraph_dist.fleet.neighbours import share_current_app as share_current_app


def start_embedded_worker() -> Callable[[str], None]:
    return EmbeddedWorker().serve


def async_result(call_id: str) -> Any:
    return app.AsyncResult(call_id)
