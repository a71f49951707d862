"""Puts the thread, the task and the attempt on each line that a worker logs for a job."""

import logging
from typing import Any

from celery import current_task

from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.storage.redis.keys import thread_id_of

FORMAT = "[%(asctime)s: %(levelname)s/%(processName)s] %(funcgraph)s%(message)s"


def describe(record: logging.LogRecord) -> bool:
    """A filter for handlers. It sets `record.funcgraph`, which is empty outside a job."""
    if scope := CURRENT.get():
        facts = scope.journal.thread, scope.function.identity, scope.task_id, scope.attempt
    elif current_task and (thread := (request := current_task.request).get("thread")) is not None:  # Celery's own lines
        facts = thread, current_task.name, request.id, request.retries + 1
    else:
        record.funcgraph = ""
        return True
    thread_id = thread_id_of(facts[0]) if facts[0] else None
    record.funcgraph = f"[thread={thread_id!r} task={facts[1]} id={facts[2]} attempt={facts[3]}] "
    return True


def add_context(logger: logging.Logger, **_: Any) -> None:
    for handler in logger.handlers:
        handler.addFilter(describe)
