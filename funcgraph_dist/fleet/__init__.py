"""Celery: the app, its transport, pool, result backend and worker. Only this folder uses their private names."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from funcgraph_dist.fleet import headers
from funcgraph_dist.fleet.app import app
from funcgraph_dist.fleet.embedded import EmbeddedWorker
from funcgraph_dist.fleet.neighbours import share_current_app as share_current_app
from funcgraph_dist.futures.call import Queued
from funcgraph_dist.storage.journal.journal import Journal


def start_embedded_worker() -> Callable[[str], None]:
    return EmbeddedWorker().serve


def async_result(call_id: str) -> Any:
    return app.AsyncResult(call_id)


def publishing(journal: Journal, call_id: str, call: Queued, spec: bytes) -> AbstractContextManager[bytes]:
    return headers.publishing(app, journal, call_id, call, spec)
