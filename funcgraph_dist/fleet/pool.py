"""The default pool: threads for sync tasks, and one event loop for async ones."""

import functools
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from celery.concurrency.base import BasePool, apply_target
from celery.worker import state

from funcgraph_dist.attempts.executors import Threads
from funcgraph_dist.attempts.job import Job
from funcgraph_dist.attempts.process import process_in
from funcgraph_dist.calls import registry
from funcgraph_dist.storage import namespace

logger = logging.getLogger("funcgraph_dist")


class Pool(BasePool):  # type: ignore[misc]
    signal_safe = False
    task_join_will_block = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._jobs = process_in(namespace.current().home).jobs
        self._threads = Threads(self.limit)
        self._ordinary_threads = Threads(self.limit)  # Redis does not count ordinary tasks, so they take no slot.
        self._unfinished: dict[object, Job | None] = {}
        self._pid = os.getpid()

    def on_apply(
        self,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        callback: Callable[..., Any],
        accept_callback: Callable[..., Any],
        **_: Any,
    ) -> None:
        # On the loop the tracer runs in a greenlet, which is suspended while the task's coroutine runs.
        trace = functools.partial(apply_target, target, args, {"app": self.app}, callback, accept_callback, self._pid)
        job = self._jobs.live.get(args[2].get("fence"))
        self._unfinished[trace] = job

        def run() -> None:
            try:
                trace()
            except BaseException as error:
                # Celery's own steps have raised, maybe before the task could start and report.
                if job:
                    job.fail(error)
                raise
            finally:
                del self._unfinished[trace]

        if job is None:
            return self._ordinary_threads.submit(run)
        if job.lane.kind == "async":
            job.loop = self._jobs.loop
        else:
            job.threads = self._threads
        self._jobs.start(job, registry.find(job.spec.kind, job.spec.task), run)

    @property
    def stuck_threads(self) -> int:
        return len(self._threads.abandoned)

    def grow(self, n: int = 1) -> None:
        if self.limit + n < 1:
            raise ValueError(f"A pool of {self.limit} cannot shrink by {-n}. Use cancel_consumer to stop taking calls.")
        self.limit += n
        self._threads.resize(self.limit)
        self._ordinary_threads.resize(self.limit)

    def shrink(self, n: int = 1) -> None:
        self.grow(-n)

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        logger.info("A thread cannot be killed, so a task that is being terminated runs until it or the worker ends.")

    def on_stop(self) -> None:
        # A cold shutdown waits for nothing, and may begin while a warm one is waiting here.
        while not state.should_terminate:
            if all(job and job.is_abandoned for job in list(self._unfinished.values())):
                return self._jobs.flush()
            time.sleep(0.02)

    def _get_info(self) -> dict[str, Any]:
        return {**super()._get_info(), "threads": threading.active_count()}
