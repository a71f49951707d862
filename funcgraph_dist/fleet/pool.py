"""The default pool: threads for sync tasks, and one event loop for async ones."""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from celery.concurrency.base import BasePool, apply_target

from funcgraph_dist.attempts.executors import Threads
from funcgraph_dist.attempts.process import process_in
from funcgraph_dist.calls import registry
from funcgraph_dist.storage import namespace


class Pool(BasePool):  # type: ignore[misc]
    signal_safe = False
    task_join_will_block = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._jobs = process_in(namespace.current().home).jobs
        self._threads = Threads(self.limit)
        self._ordinary_threads = Threads(self.limit)  # Redis does not count ordinary tasks, so they take no slot.
        self._unfinished: set[object] = set()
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
        self._unfinished.add(trace)

        def run() -> None:
            try:
                trace()
            except BaseException as error:  # from Celery's own steps, maybe before the task could start and report
                if job:
                    job.fail(error)
                raise
            finally:
                self._unfinished.discard(trace)

        if job is None:
            return self._ordinary_threads.submit(run)
        if job.lane.kind == "async":
            job.loop = self._jobs.loop
        else:
            job.threads = self._threads
        self._jobs.start(job, registry.find(job.spec.kind, job.spec.task), run)

    def on_stop(self) -> None:
        while self._unfinished:
            time.sleep(0.02)
        self._jobs.flush()

    def _get_info(self) -> dict[str, Any]:
        return {**super()._get_info(), "threads": threading.active_count()}
