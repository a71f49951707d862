"""This process's part in one partition. It makes the services that authors share, once, and hands them out."""

import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar

from funcgraph_dist import async_bridge
from funcgraph_dist.attempts.jobs import Jobs
from funcgraph_dist.calls import dispatch
from funcgraph_dist.calls.inherit import Consulting
from funcgraph_dist.calls.router import Router
from funcgraph_dist.storage.redis.partition import Partition

IS_INITIALISING = ContextVar("is_initialising", default=False)  # It is true in a receiver of `worker_process_init`.


class Process:
    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.router = Router(partition)
        self.consulting = Consulting(partition, self.router.task_of)
        self.jobs = Jobs(partition, self)
        self._serve_embedded: Callable[[str], None] | None = None
        self._lock = threading.Lock()

    def local_queue(self) -> str:
        if "celery.app.base" in sys.modules:  # Otherwise there is no app, and Celery stays unloaded.
            dispatch.fleet().share_current_app()
        return self.jobs.local_queue()

    def embed(self, queue: str) -> None:
        if not self._serve_embedded and IS_INITIALISING.get():
            raise RuntimeError(
                "A receiver of worker_process_init called a task, which the embedded worker cannot run until that "
                "receiver has returned. Call a plain function there, or make the task @task(local=True)."
            )
        with self._lock:
            self._serve_embedded = self._serve_embedded or dispatch.fleet().start_embedded_worker()
        self._serve_embedded(queue)


_processes: dict[Partition, Process] = {}
_locks: dict[str, threading.Lock] = {}  # The lock is made late, since gevent may patch threading after the import.


def process_in(partition: Partition) -> Process:
    if process := _processes.get(partition):
        return process
    with _locks.setdefault("make", threading.Lock()):
        for closed in [each for each in _processes if each.outbox.closed]:
            del _processes[closed]
        if partition not in _processes:
            _processes[partition] = Process(partition)
        return _processes[partition]


async_bridge.after_fork(_processes.clear)
async_bridge.after_fork(_locks.clear)
