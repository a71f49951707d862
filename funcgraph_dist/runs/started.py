"""Runs that outlive their caller: handing one to the workers, and coordinating it there as its body job."""

import contextlib
from typing import Any

from funcgraph_dist.attempts.job import Job
from funcgraph_dist.attempts.process import process_in
from funcgraph_dist.calls import hooks, secrets
from funcgraph_dist.calls.log import Log
from funcgraph_dist.calls.stopping import stop_error
from funcgraph_dist.pregel.checkpoint import Checkpoint
from funcgraph_dist.pregel.definition import Graph
from funcgraph_dist.pregel.supersteps import Supersteps
from funcgraph_dist.runs import ending
from funcgraph_dist.runs.config import merge
from funcgraph_dist.runs.handle import Run, attach, started_with
from funcgraph_dist.runs.opening import Leg, Plan
from funcgraph_dist.settings import DEFAULT_QUEUE
from funcgraph_dist.storage.journal import records
from funcgraph_dist.storage.journal.records import Spec
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.lanes import Lane
from funcgraph_dist.storage.saver import Thread

_SECRETS = "start"


def start(thread: Thread, plan: Plan, *, flow: str, is_async: bool, idempotency_key: str | None = None) -> Run:
    """Open a leg and hand it to the workers. No user code is needed here."""
    if plan.finished:
        first = started_with(thread, idempotency_key) if idempotency_key else None
        return first or attach(thread)
    assert plan.given is not None
    facts = {"answered": list(plan.answers), "is_new": not plan.is_resume}
    spec = Spec("run", flow, extra=facts | hooks.call_extra())
    lane = Lane("async" if is_async else "sync", DEFAULT_QUEUE, flow, depth=0)
    sealed = thread.partition.cipher.seal(secrets.seal(plan.given.config, plan.given.context))
    hand_over = [
        commands.put_secret(field=_SECRETS, value=sealed),
        commands.hand_over(spec=records.pack(spec), lane=lane),
    ]
    if thread.partition.settings.embedded:
        process_in(thread.partition).embed(DEFAULT_QUEUE)
    with contextlib.closing(Leg(thread, plan)) as leg:
        leg.open(flow=flow, is_async=is_async, logs_events=True, idempotency_key=idempotency_key, hand_over=hand_over)
    if leg.first:
        return Run(thread, leg.first.run_id, leg.first.events)
    return Run(thread, plan.run_id, leg.events)


def coordinate(graph: Graph, job: Job) -> Any:
    """Coordinate a started run, as one attempt of its job."""
    journal = job.journal
    job.may_sleep, job.extra = True, job.spec.extra
    try:
        record, (sealed,) = journal.run(), journal.get([_SECRETS], "secrets")
        if record is None or sealed is None:
            raise stop_error("gone", journal.run_id)
        count, base = Thread(journal.partition, journal.thread).get(["count", record.get("base", "none")])
        config, context = secrets.unseal(journal.cipher.open(sealed, "The context"))
        steps = Supersteps.of(graph, job, merge(graph.config, config), context, Log())
        steps.count = int(count or 0)
        if base:
            steps.current = Checkpoint.unpack(journal, base)
    except Exception as error:
        ending.fail(job, error)
        job.finish("failed")
        raise
    facts = job.spec.extra or {}

    def begin() -> None:
        ending.restore(steps)
        # The first attempt of a new run has nothing to look for in the journal.
        steps.replay = job.attempt > 1 or not facts["is_new"]

    try:
        return ending.drive(steps, begin, facts["answered"]).shaped()
    finally:
        # If the leg was closed, that has settled the job, and this only frees its slot.
        job.finish("returned")
