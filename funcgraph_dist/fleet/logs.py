"""A worker's logging: the application's set-up stays, and a job's lines name its thread, task and attempt."""

import io
import logging
import sys
from typing import Any

import billiard.util
from celery import current_task, signals
from celery.app import log
from celery.utils.log import ColorFormatter

from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.fleet.command_line import was_typed
from funcgraph_dist.storage.redis.keys import thread_id_of

FORMAT = "[%(asctime)s: %(levelname)s/%(processName)s] %(funcgraph)s%(message)s"


class Logging(log.Logging):  # type: ignore[misc]
    """Celery's set-up fills in only what the application has left unset, and what a flag asks for."""

    def setup_logging_subsystem(self, loglevel: Any = None, logfile: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # Into a pipe, a task's `print` would otherwise show late.
        if self.already_setup or signals.setup_logging.receivers or self.app.conf.worker_hijack_root_logger:
            return super().setup_logging_subsystem(loglevel, logfile, *args, **kwargs)
        root, celery, tasks = map(logging.getLogger, ("", "celery", "celery.task"))
        handlers, task_handlers, propagates = _applications(root), _applications(tasks), tasks.propagate
        levels = {root: root.level, tasks: tasks.level or root.level, celery: celery.level or logging.WARNING}
        if logfile:  # Celery opens it only for a logger that has no handler.
            root.handlers, tasks.handlers = [], []
        receivers = super().setup_logging_subsystem(loglevel, logfile, *args, **kwargs)
        for handler in handlers:
            root.addHandler(handler)
        if handlers or task_handlers:
            tasks.handlers, tasks.propagate = task_handlers, propagates
        for logger in root, tasks:
            add_context(logger)
        if loglevel == logging.WARNING and not was_typed("loglevel"):
            for logger, level in levels.items():
                logger.setLevel(level)
        return receivers


def _applications(logger: logging.Logger) -> list[logging.Handler]:
    """The handlers that Celery has not made. A child of the prefork pool inherits some that it has."""
    made_here = logging.NullHandler, ColorFormatter
    return [each for each in logger.handlers if not isinstance(each.formatter or each, made_here)]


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
    # Celery gives billiard's logger the same format, and sends no signal for it.
    for handler in logger.handlers + billiard.util.get_logger().handlers:
        handler.addFilter(describe)
