"""Letting a worker stop without waiting for long sleeps.

An attempt that only waits for such sleeps, its own or those of the calls below it, is unwound as a started run's body
would be, and is replayed on another worker.
"""

from funcgraph_dist.attempts.jobs import Jobs
from funcgraph_dist.calls.ledger import LONG_SLEEP_MS
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import Record, scope_of
from funcgraph_dist.storage.redis.statuses import OPEN


def hand_back_sleepers(jobs: Jobs) -> None:
    """This reads Redis, so call it on a thread of its own."""
    asleep = jobs.host.router.asleep
    for job in list(jobs.live.values()):
        job.may_sleep = True
        for scope in list(job.scopes):
            for name in scope.open_calls():
                call_id = f"{job.journal.run_id}-{name}"
                if call_id not in asleep and _only_sleeps(job.journal, name):
                    # The child may end before its sleep does, so the caller must be replayed at once. Redis
                    # takes a sleep that it has no record of to be due now.
                    asleep[call_id] = ["none"]
            scope.wake()


def _only_sleeps(journal: Journal, call: str) -> bool:
    waits = [record for record in journal.scope(scope_of(call))[0] if record.state.get("status") in OPEN]
    return bool(waits) and all(_is_long_sleep(each) or _only_sleeps(journal, each.name) for each in waits)


def _is_long_sleep(record: Record) -> bool:
    """The ledger also weighs the cost of a replay. A worker that is stopping hands back whatever that costs."""
    return record.spec.kind == "sleep" and bool(record.state["due"] - record.state["made"] >= LONG_SLEEP_MS)
