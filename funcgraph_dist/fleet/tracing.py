"""Each task as a Celery task of its own name, so that a job passes through Celery's `Request` and tracer."""

import contextlib
import logging
import time
from typing import Any

from celery import Task, signals
from celery.app import trace
from celery.exceptions import Ignore, Retry

from funcgraph_dist.attempts.attempt import run_attempt
from funcgraph_dist.attempts.job import HandedBack, Job
from funcgraph_dist.attempts.process import process_in
from funcgraph_dist.calls import registry
from funcgraph_dist.calls.task import Task as OurTask
from funcgraph_dist.errors import FuncgraphError, RunCancelledError, StorageError
from funcgraph_dist.fleet import by_name, headers, stopping
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.runs import started
from funcgraph_dist.runs.graph import Pregel
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.journal.records import fault_error
from funcgraph_dist.storage.redis.messages import parse_job
from funcgraph_dist.storage.redis.partition import Partition

logger = logging.getLogger("funcgraph_dist")


class Message:
    """As much of a kombu message as Celery reads. The arguments stay encoded until the task decodes them."""

    content_type = content_encoding = None
    properties: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, job: Job, *, whole: bool, sends_events: bool) -> None:
        run_id = job.journal.run_id
        custom = headers.of(job)
        self.headers = {
            **custom,
            "task": job.spec.task,
            "id": job.call_id,
            "root_id": run_id,
            "retries": job.granted.failures,
            "fence": job.fence,
            "thread": job.journal.thread,
            "sends_events": sends_events,
            "headers": custom,  # Without this, Celery sifts the others for custom ones in each attempt.
        }
        if whole:
            self.headers["timelimit"] = [job.time_limit, job.soft_time_limit]
        self.delivery_info = {"exchange": "", "routing_key": job.lane.queue}
        self.payload: tuple[list[Any], dict[str, Any], dict[str, Any]]
        self.body = self.payload = (
            [job.fence, job.journal.partition.process_id, *job.granted.fields] if whole else [job.fence],
            {},
            {},
        )


def celery_task(identity: str) -> Any:
    """It ignores its result because the job has already recorded that, in the journal which is the app's backend."""
    options = {
        "name": identity,
        "ignore_result": True,
        "acks_late": True,
        "reject_on_worker_lost": True,
        "typing": False,
        "Request": stopping.TimedRequest,
    }
    return type(identity, (Task,), options | {"run": _receive, "__module__": __name__})()


def _partition() -> Partition:
    """A child of the prefork pool connects at its first job, and Redis may be away just then."""
    while True:
        try:
            return namespace.current().home
        except StorageError as error:
            logger.warning("%s Waiting for it to come back.", error)
            time.sleep(1)


def _receive(task: Any, /, *args: Any, **kwargs: Any) -> Any:
    request = task.request
    if request.get("fence") is None:
        return by_name.receive(task, args, kwargs)
    return _run(request.sends_events, *args)


def _run_task(task: OurTask[..., Any], job: Job, *, sends_events: bool) -> object:
    if task.batch and job.is_leaf:
        raise FuncgraphError(
            f"'{task.__name__}' is batched, and Celery's stock pools cannot gather calls. "
            "Run it on the default pool: start its worker without -P."
        )
    result = run_attempt(task, job)
    # A batch exists to be fast, so its results stay out of the log and the events.
    return _for_celery(result, is_shown=not task.batch and _shows_results(sends_events))


def _shows_results(sends_events: bool) -> bool:
    return sends_events or trace.logger.isEnabledFor(logging.INFO)


def _for_celery(result: object, *, is_shown: bool) -> object:
    """Celery takes the repr of every result, read or not. That of a vector costs more than the whole call."""
    is_wanted = is_shown or signals.task_success.receivers or signals.task_postrun.receivers
    return result if is_wanted else f"<{type(result).__name__}>"


def _run(sends_events: bool, fence: str, worker_id: str = "", *message: bytes) -> Any:
    partition = _partition()
    jobs = process_in(partition).jobs
    job = jobs.live.get(fence)
    if not message and (job is None or not job.begin()):
        raise Ignore
    if is_child := job is None:  # This is a child of the prefork pool.
        job = Job(jobs, parse_job(*message), worker_id)
    assert job
    job.is_leaf = bool(message)
    try:
        runnable = registry.find(job.spec.kind, job.spec.task)
        if isinstance(runnable, OurTask):
            with stopping.signals_of_child(job) if is_child else contextlib.nullcontext():
                return _run_task(runnable, job, sends_events=sends_events)
        if isinstance(runnable, Pregel):
            return _for_celery(started.coordinate(runnable, job), is_shown=_shows_results(sends_events))
        raise fault_error("unknown", job.spec.task)
    except (Paused, HandedBack):
        raise Ignore from None
    except BaseException as error:
        if job.verdict == "retry":
            raise Retry(exc=error) from error
        job.fail(error)
        # Cancelled or replaced: no failure of the task. It can find its run gone before word of that arrives.
        if isinstance(error, RunCancelledError) or (job.error and not isinstance(job.error, StorageError)):
            raise Ignore from None
        if isinstance(error, Exception) and not isinstance(error, MemoryError):
            raise
        # Celery would take SystemExit or MemoryError as its own cue to stop.
        raise FuncgraphError(f"'{job.spec.task}' raised {error!r}.") from error
    finally:
        if message:
            job.journal.flush()  # A child may be ended as soon as it returns.
