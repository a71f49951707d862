"""Ending a job or a worker early: Celery's time limits, a prefork child's signals, and shutdowns that do not wait."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from celery import current_task
from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded
from celery.worker import state
from celery.worker.request import Request

from funcgraph_dist.attempts.attempt import report_time_limit
from funcgraph_dist.attempts.job import HandedBack, Job
from funcgraph_dist.attempts.jobs import Jobs
from funcgraph_dist.attempts.process import process_in
from funcgraph_dist.attempts.time_limits import is_users_code, raise_soft_limit
from funcgraph_dist.calls import registry
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.calls.task import Task
from funcgraph_dist.storage import namespace

logger = logging.getLogger("funcgraph_dist")

_FEWEST_STUCK_THREADS = 8


def set_time_limits(job: Job, worker: Any) -> None:
    """`control.time_limit` comes first, then the task's own option, then the worker's flag."""
    if isinstance(task := registry.find(job.spec.kind, job.spec.task), Task):
        # The control command sets these on the instance. Its class has the app's defaults, as the worker does.
        ordered = vars(worker.app.tasks[job.spec.task])
        job.time_limit = ordered.get("time_limit") or task.time_limit or worker.time_limit
        job.soft_time_limit = ordered.get("soft_time_limit") or worker.soft_time_limit
        if job.time_limit and job.soft_time_limit:  # Prefork starts to wait for the hard limit only after the soft one.
            job.soft_time_limit = min(job.soft_time_limit, job.time_limit)


class TimedRequest(Request):  # type: ignore[misc]
    """The prefork pool kills a child at its time limit, so the parent has to report for it."""

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> Any:
        if exc_info.type is TimeLimitExceeded:
            job = process_in(namespace.current().home).jobs.live.get(self.request_dict.get("fence"))
            if job and job.time_limit and isinstance(task := registry.find(job.spec.kind, job.spec.task), Task):
                report_time_limit(task, job, job.time_limit)
        return super().on_failure(exc_info, *args, **options)


@contextlib.contextmanager
def signals_of_child(job: Job) -> Iterator[None]:
    """Celery's handlers in a prefork child raise wherever it is, and SystemExit would be recorded as the outcome."""

    def on_soft_limit(_: int, frame: FrameType | None) -> None:
        if is_users_code(frame):
            raise SoftTimeLimitExceeded
        timer = threading.Timer(0.05, try_again)
        timer.daemon = True
        timer.start()

    def try_again() -> None:
        if awaiting := [scope for scope in list(job.scopes) if isinstance(scope, Scope) and scope.loop]:
            raise_soft_limit(awaiting[0])
        elif not job.verdict:
            os.kill(os.getpid(), signal.SIGUSR1)

    hard, soft = current_task.request.timelimit or (None, None)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN if soft == hard else on_soft_limit)
    on_term = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, on_term)


def retire_if_clogged(stuck_threads: int, slots: int) -> bool:
    """Only a new process gets rid of stuck threads, and of the memory and sockets that they hold."""
    if stuck_threads < max(slots, _FEWEST_STUCK_THREADS) or state.should_stop is not None:
        return False
    logger.error(
        "%s threads are stuck past their time limits. This worker will finish its other tasks and exit with 1, "
        "for its supervisor to restart it.",
        stuck_threads,
    )
    state.should_stop = 1
    return True


def hand_back_all(jobs: Jobs) -> None:
    """The pool has stopped without these, so they move to another worker, and are not blamed for it."""
    for job in list(jobs.live.values()):
        if not job.lane.is_local:
            job.finish("returned")
            job.stop(HandedBack())
