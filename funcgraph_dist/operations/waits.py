"""Why a run and its calls wait. Each reason completes "waiting for", and follows the checks of admission.lua."""

import functools
import shlex
from collections import Counter

from funcgraph_dist.operations.fleet_view import FleetView, read_workers
from funcgraph_dist.operations.limit_waits import LimitWaits
from funcgraph_dist.operations.run_view import Call, RunView
from funcgraph_dist.storage.journal.records import short_name
from funcgraph_dist.storage.redis.lanes import parse_lane
from funcgraph_dist.storage.redis.reader import Reader
from funcgraph_dist.storage.redis.statuses import ACTIVE, OPEN


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def no_taker(fleet: FleetView, queue: str, task: str) -> str | None:
    """What is missing, and the fix, if no live worker could ever take a job of this task."""
    if not fleet.takers(queue):
        return f"a worker on the queue {queue!r}, which has none: start one with -Q {shlex.quote(queue)}"
    if not fleet.takers(queue, task):
        return f"a worker on the queue {queue!r} that has {task!r}: add its module to --include or FUNCGRAPH_IMPORTS"
    return None


def add_waits(reader: Reader, run: RunView) -> None:
    fleet = read_workers(reader)
    run.now = fleet.now
    open_children = Counter(call.parent for call in run.calls if call.status in OPEN)
    stuck = {worker.id for worker in fleet.workers if worker.stuck}
    in_lane = functools.cache(functools.partial(_in_lane, LimitWaits(reader, fleet), fleet))

    def reason(call: Call) -> str | None:
        state = run.stored[call.id].state
        if call.status == "paused":
            return None if run.record.get("over") else "an answer"
        if call.status not in OPEN:
            return None
        if run.record.get("over"):
            return "its cancellation"
        if call.status == "queued":
            return in_lane(state["lane"], state.get("rank", 0), tuple(state.get("costs", ())), crowd=state.get("crowd"))
        if call.status == "delayed":
            return "its next attempt" if call.kind == "call" else "the end of a sleep"
        if call.status == "joined":
            return "an identical call that is computing its cache entry"
        if "worker" in state and state["worker"] not in fleet.live:
            return f"another worker to take over from {state.get('host')!r}, which has missed its lease"
        if state.get("worker") in stuck:
            return f"the worker {state.get('host')!r}, which is stuck: a task holds the GIL or blocks the event loop"
        return count_of(open_children[call.id], "call") + " that it made" if open_children[call.id] else None

    for call in [*run.calls, *filter(None, [run.body_job])]:
        call.waiting_for = reason(call)
    run.waiting_for = _of_run(run, fleet, open_children)


def _of_run(run: RunView, fleet: FleetView, open_children: Counter[str | None]) -> list[str]:
    if run.status == "paused":
        return [f"an answer to {count_of(len(run.record.get('pending', '').split()), 'question')}"]
    if run.status == "abandoned":
        return ["a retry: the process that invoked it is gone"]
    if "owner" in run.record and run.record["owner"] not in fleet.live:  # It may only be starved of the GIL.
        return ["the process that invoked it, which has missed its lease: if that is gone, retry the run"]
    if run.status not in ACTIVE:
        return []
    reasons = (
        [run.body_job.waiting_for] if run.body_job and run.body_job.waiting_for and run.status == "running" else []
    )
    leaves = Counter(
        (call.kind, call.task, call.waiting_for)
        for call in run.calls
        if call.status in OPEN and not open_children[call.id]
    )
    for (kind, task, reason), number in leaves.most_common():
        calls = f"{count_of(number, 'call')} of {short_name(task)}"
        if kind == "sleep":
            reasons.append(f"the end of {count_of(number, 'sleep')}")
        else:
            reasons.append(f"{calls}, waiting for {reason}" if reason else f"{calls}, running")
    return reasons or ["its own body, which is running and has no call open"]


def _in_lane(
    limits: LimitWaits, fleet: FleetView, text: str, rank: int, costs: tuple[int, ...], *, crowd: int | None
) -> str:
    lane = parse_lane(text)
    queue, task, kind = lane.queue, lane.task, lane.kind
    is_local = kind.startswith("local")
    if not is_local and (missing := no_taker(fleet, queue, task)):
        return missing
    for limit, cost in zip(lane.limits, costs or [1] * len(lane.limits), strict=True):
        if closed := limits.reason(limit, cost):
            return closed
    if is_local:
        return "a free slot in the process that made it"
    takers = [worker for worker in fleet.takers(queue, task) if not worker.draining]
    if not takers:
        return f"a new worker on the queue {queue!r}: those that have {task!r} are shutting down"
    if all(f"{lane.depth} {rank} {task}" in worker.full for worker in takers):
        return f"room on a worker: too many attempts of {short_name(task)} are waiting already. Add workers"
    if all(worker.stuck for worker in takers):
        return f"a worker on the queue {queue!r} that is not stuck: restart {takers[0].name!r}, or add one"
    if crowd:
        return f"a worker that runs at most {count_of(crowd - 1, 'other call')}, since workers died while it ran"
    busy, slots = sum(each.busy[kind] for each in takers), sum(each.slots[kind] for each in takers)
    return f"a free slot on the queue {queue!r} ({busy:,} of {slots:,} busy)"
