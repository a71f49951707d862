"""Running one attempt of a task, and reporting how it ended."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.attempts import batches
from funcgraph_dist.attempts.executors import Seat
from funcgraph_dist.attempts.job import Job
from funcgraph_dist.attempts.time_limits import Clock, time_limit_error
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.calls.task import Task
from funcgraph_dist.errors import FuncgraphError, RunCancelledError, ThreadBusyError
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.storage.blobs.payloads import encode
from funcgraph_dist.storage.journal import records
from funcgraph_dist.transient import retry_after


def run_attempt(task: Task[..., Any], job: Job) -> object:
    """Returns or raises what the function did, once that has been reported."""
    task, scope = _prepare(task, job)
    if not (job.time_limit or job.soft_time_limit):
        return _run(task, job, scope)
    with _timed(task, job, scope):
        return _run(task, job, scope)


def report_time_limit(task: Task[..., Any], job: Job, limit: float) -> None:
    """Report for an attempt whose process has been killed at its time limit."""
    task, scope = _prepare(task, job)
    _expire(task, job, scope, limit)


def _prepare(task: Task[..., Any], job: Job) -> tuple[Task[..., Any], Scope]:
    spec, granted = job.spec, job.granted
    task = task.as_called(granted.overrides, job)
    function = batches.stand_in(task.function, task.batch, job) if task.batch else task.function
    scope = Scope(job, records.scope_of(job.name), job.call_id, function, job.surroundings)
    scope.is_task, scope.retrying, scope.extra = True, granted.is_retry, spec.extra
    scope.attempt, scope.first_time = granted.failures + 1, granted.first_started / 1000
    return task, scope


@contextlib.contextmanager
def _timed(task: Task[..., Any], job: Job, scope: Scope) -> Iterator[None]:
    expire = functools.partial(_expire, task, job, scope)
    clock = job.clock = Clock(scope, job.time_limit, job.soft_time_limit, expire)
    with clock.watched_by(job.watch), contextlib.ExitStack() as stack:
        if not task.batch:  # A batch starts the clocks of its calls when its function starts.
            if job.threads:
                clock.seat = stack.enter_context(contextlib.closing(Seat(job.threads)))
            clock.resume()
        yield


def _expire(task: Task[..., Any], job: Job, scope: Scope, limit: float) -> None:
    """The report ends the attempt's fence, so nothing that its function does afterwards is recorded."""
    error = time_limit_error(task.__name__, limit)
    scope.abort(error, withdraw=True, noticed=True)
    _report_error(task, job, scope, error, may_retry=True)
    job.is_abandoned = True
    job.stop(error, withdraw=True)


def _run(task: Task[..., Any], job: Job, scope: Scope) -> object:
    spec, journal = job.spec, job.journal
    may_retry = False  # Another attempt would not mend a value that cannot be decoded or encoded.
    try:
        what = f"an argument of '{task.__name__}'"
        args = [journal.load(payload, what) for payload in spec.args]
        kwargs = {name: journal.load(payload, what) for name, payload in spec.kwargs.items()}
        may_retry = True
        value = scope.run(args, kwargs, replay=job.attempt > 1)
        may_retry = False
        job.finish("done", journal.stow(encode(value, f"the result of '{task.__name__}'")))
    except Paused as pause:
        _report_pause(job, pause)
        raise
    except BaseException as error:
        _report_error(task, job, scope, error, may_retry=may_retry)
        raise
    return value


def _report_pause(job: Job, pause: Paused) -> None:
    if not pause.is_for_sleep:
        return job.finish("paused", records.pack(pause.questions))
    # Its worker is stopping, and it has nothing to do until a sleep ends.
    job.finish("slept", " ".join(job.sleeps).encode())
    job.router.asleep[job.call_id] = job.sleeps


def _report_error(task: Task[..., Any], job: Job, scope: Scope, error: BaseException, *, may_retry: bool) -> None:
    hold = retry_after(error)  # Other calls need to know, whatever becomes of this one.
    if isinstance(job.error, RunCancelledError | ThreadBusyError):
        return job.finish("cancelled", hold=hold)
    if not may_retry:
        scope.give_up_queued()
    elif (delay := scope.retry_or_give_up(error, task.retry_policy)) is not None:
        return job.finish("retry", job.journal.stow(codec.dumps_error(error)), delay, hold)
    if isinstance(error, Exception):
        return job.fail(error, hold)
    # Raised as it is, it would stop or cancel the caller.
    wrapped = FuncgraphError(f"'{task.__name__}' raised {error!r}. Raise an Exception to fail a task.")
    wrapped.__cause__ = error
    job.fail(wrapped)
