"""A Celery worker's part in the fleet: offering its slots, passing jobs to Celery's consumer, and leaving cleanly."""

import functools
import gc
import logging
import os
import threading
from concurrent.futures import Future
from importlib.metadata import version
from typing import Any

from celery import bootsteps, signals
from celery.app import trace
from celery.worker import state

from funcgraph_dist import async_bridge
from funcgraph_dist.attempts import batches
from funcgraph_dist.attempts.executors import ASYNC_SLOTS
from funcgraph_dist.attempts.job import HandedBack, Job
from funcgraph_dist.attempts.process import process_in
from funcgraph_dist.attempts.sleepers import hand_back_sleepers
from funcgraph_dist.calls import registry
from funcgraph_dist.errors import RunCancelledError
from funcgraph_dist.fleet import stopping, tracing
from funcgraph_dist.fleet.keeper import Keeper
from funcgraph_dist.fleet.pool import Pool
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.journal.records import fault_error
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Command
from funcgraph_dist.storage.redis.commands import WorkerFacts
from funcgraph_dist.storage.redis.keys import FORMAT


class WorkerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        self._worker = worker
        self._partition = namespace.current().home
        self._jobs = process_in(self._partition).jobs
        self._is_default = issubclass(worker.pool_cls, Pool)
        self._async_slots = options.get("async_concurrency") or ASYNC_SLOTS
        self._lock = threading.RLock()
        self._known: set[str] = set()
        self._runnable: set[str] = set()
        self.has_new_tasks = False
        self._offered: Command[None] | None = None
        self._in_pool: set[Job] = set()
        self._dropped: set[Job] = set()
        self._handing_back: Future[None] | None = None
        self.ready = threading.Event()
        worker.funcgraph = self
        for kind, identity in registry.registered():
            self._add_task(kind, identity)  # This must come before a prefork pool forks.
        announce_ready = worker.ready_callback

        def on_ready(consumer: Any) -> None:
            announce_ready(consumer)
            self._join()

        worker.ready_callback = on_ready
        announce_stopped = worker.blueprint.on_stopped

        def on_stopped() -> None:
            stopping.hand_back_all(self._jobs)
            announce_stopped()

        worker.blueprint.on_stopped = on_stopped

    def start(self, worker: Any) -> None:
        signals.worker_shutting_down.connect(self._drain)

    def close(self, worker: Any) -> None:
        self._drain()

    def _join(self) -> None:
        partition = self._partition
        if not partition.settings.embedded:
            keeper = Keeper(partition)
            self._jobs.vitals = keeper.vitals
            partition.on_tick.append(keeper.revive)
            partition.on_listen.append(keeper.vitals.beat)
            partition.on_failure.append(_exit)
            gc.collect()
            gc.freeze()  # Otherwise each full collection goes through all that the worker imported.
        self._jobs.deliver = self._deliver
        registry.on_register.append(self._learn)
        partition.on_close.append(lambda: registry.on_register.remove(self._learn))
        partition.on_tick.append(self._on_tick)
        partition.on_forgotten.append(self._introduce)
        self._introduce()
        self.ready.set()

    def _introduce(self) -> None:
        self._offered = None
        for kind, identity in registry.registered():
            self._learn(kind, identity)
        self._jobs.slots.send_refusals()
        self.offer()

    def offer(self) -> None:
        """Tell Redis what this worker serves, if that has changed: queues and tasks can be added while it runs."""
        worker = self._worker
        size = worker.max_concurrency or worker.pool.num_processes
        with self._lock:
            self.has_new_tasks = False
            offer = commands.offer_worker_slots(
                name=worker.hostname,
                sync_slots=size,
                async_slots=self._async_slots if self._is_default else size,
                queues=worker.app.amqp.queues.consume_from,
                tasks=self._runnable,
                facts=WorkerFacts(os.getpid(), _version(), FORMAT, worker.pool_cls.__module__),
            )
            if offer != self._offered:
                self._offered = offer
                self._partition.send(offer)

    def _add_task(self, kind: str, identity: str) -> Any:
        app = self._worker.app
        if identity not in self._known:
            self._known.add(identity)
            app.register_task(tracing.celery_task(identity))
        # A body waits for children, which other pools cannot. They can still start a run that is sent by name.
        return None if kind == "run" and not self._is_default else app.tasks[identity]

    def _learn(self, kind: str, identity: str) -> None:
        consumer = self._worker.consumer
        with self._lock:
            if (task := self._add_task(kind, identity)) is None:
                return
            if task.name not in consumer.strategies:
                # It is looked up late, since Sentry replaces it.
                task.__trace__ = trace.build_tracer(
                    task.name, task, consumer.app.loader, consumer.hostname, app=consumer.app
                )
                consumer.strategies[task.name] = task.start_strategy(consumer.app, consumer)
            # A module may define hundreds, so they are offered together: at the next tick, or embedded the next call.
            self._runnable.add(task.name)
            self.has_new_tasks = True

    def _deliver(self, job: Job) -> None:
        if job.spec.task not in self._known:  # Admission chose this worker by the lane, so the two disagree.
            job.fail(fault_error("corrupt", job.lane.task))
        elif self._jobs.slots.is_draining and job.depth < (self._jobs.slots.refusals().least_depth or 0):
            job.finish("returned")
        elif self._is_default:
            self._consume(job)
        elif job.begin():  # The stock pools may be used only from the consumer's own thread.
            self._worker.consumer.call_soon(self._consume, job)

    def _consume(self, job: Job) -> None:
        stopping.set_time_limits(job, self._worker)
        consumer = self._worker.consumer
        events = consumer.event_dispatcher
        sends_events = bool(events and events.enabled and (not events.groups or "task" in events.groups))
        message = tracing.Message(job, whole=not self._is_default, sends_events=sends_events)
        try:
            consumer.strategies[job.spec.task](
                message,
                None,
                functools.partial(_on_ack, job),
                functools.partial(_on_reject, job),
                consumer.on_task_message,
            )
        except Exception as error:
            job.fail(error)
            raise
        if not self._is_default:
            self._in_pool.add(job)

    def _on_tick(self) -> None:
        self.offer()
        pool = self._worker.pool
        has_supervisor = self._is_default and not self._partition.settings.embedded
        if has_supervisor and stopping.retire_if_clogged(pool.stuck_threads, pool.limit):
            self._drain()
        if self._jobs.slots.is_draining and (self._handing_back is None or self._handing_back.done()):
            self._handing_back = async_bridge.in_thread(lambda: hand_back_sleepers(self._jobs), "funcgraph-sleepers")
        self._in_pool -= {job for job in list(self._in_pool) if job.verdict}
        if self._in_pool:  # Prefork can miss the death of a child, and by itself looks again only after 5 s.
            self._worker.consumer.call_soon(self._worker.pool.maintain_pool)
        # A stock pool drops what is queued when the broker reconnects. Celery also forgets a job just before it
        # reports on it, so only one that is missing twice was dropped.
        earlier, self._dropped = self._dropped, {j for j in list(self._in_pool) if j.call_id not in state.requests}
        for job in earlier & self._dropped:
            job.finish("returned")

    def _drain(self, **_: Any) -> None:
        """Take no new work. Started runs may last for hours, so they move to another worker; their calls carry on."""
        if self._jobs.slots.is_draining:
            return
        self._jobs.slots.is_draining = True
        self._jobs.slots.send_refusals()
        batches.stop_gathering()
        for job in list(self._jobs.live.values()):
            if job.depth == 0:
                job.finish("returned")
                job.stop(HandedBack())


def _exit() -> None:
    """The worker can report nothing any more, so it leaves its jobs to others and itself to its supervisor."""
    logging.shutdown()
    os._exit(1)


def _on_ack(job: Job, *_: Any) -> None:
    """Celery is done with the job. Usually it has reported already, from this process or from a pool's child."""
    if not job.verdict:
        job.fail(RunCancelledError(f"Celery revoked a call of '{job.spec.task}', or stopped it at its time limit."))


def _on_reject(job: Job, *_: Any) -> None:
    """A child that dies while its worker is stopping has probably had the same signal, so its call is not blamed."""
    job.finish("returned" if job.is_draining() else "died")


@functools.cache
def _version() -> str:
    return version("funcgraph-dist")
