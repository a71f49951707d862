"""Celery: the app, its transport, pool, result backend and worker. Only this folder uses their private names."""

from typing import Any

from funcgraph_dist.fleet.app import app
from funcgraph_dist.fleet.embedded import EmbeddedWorker
from funcgraph_dist.storage.link import Link


def embed(link: Link, queue: str) -> None:
    link.part(EmbeddedWorker).serve(queue)


def async_result(call_id: str) -> Any:
    return app.AsyncResult(call_id)
