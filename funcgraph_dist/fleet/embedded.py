"""The Celery worker of embedded mode. It runs on daemon threads and opens no socket, so no other user can reach it."""

import threading

from celery.worker import WorkController

from funcgraph_dist.attempts.executors import SYNC_SLOTS
from funcgraph_dist.errors import FuncgraphError
from funcgraph_dist.fleet import databases
from funcgraph_dist.fleet.app import new_app
from funcgraph_dist.fleet.neighbours import share_current_app
from funcgraph_dist.fleet.pool import Pool


class EmbeddedWorker:
    def __init__(self) -> None:
        self._app = new_app("memory", fixups=[])
        databases.look_after_django(self._app, embedded=True)
        # Imported later, while Ctrl-C cancels a task, the backend would make Python forget the signal and exit with 1.
        self._app.backend  # noqa: B018
        self._app.conf.worker_enable_remote_control = False
        self._worker = WorkController(
            app=self._app,
            hostname="embedded@localhost",
            pool_cls=Pool,
            concurrency=SYNC_SLOTS,
            without_heartbeat=True,
            without_mingle=True,
            without_gossip=True,
        )
        thread = threading.Thread(target=self._worker.start, name="funcgraph-worker", daemon=True)
        thread.start()
        while not self._worker.funcgraph.ready.wait(1):  # A receiver of `worker_process_init` may take minutes.
            if not thread.is_alive():
                raise FuncgraphError("The embedded worker did not start. The log of the logger 'celery' says why.")

    def serve(self, queue: str) -> None:
        share_current_app()
        if self._worker.funcgraph.has_new_tasks or queue not in self._app.amqp.queues.consume_from:
            self._app.amqp.queues.select_add(queue)
            self._worker.funcgraph.offer()
