"""What a Celery id stands for, a call or a run that was sent by name, and how it looks to an `AsyncResult`."""

import re
from dataclasses import dataclass
from typing import Any, Self

from celery import states

from funcgraph_dist import codec
from funcgraph_dist.runs.handle import Run
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.journal import records
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.redis.partition import Partition
from funcgraph_dist.storage.run_index import time_of
from funcgraph_dist.storage.saver import Thread

PAUSED = "PAUSED"

_CALL_ID = re.compile(r"([0-9a-f]{25})-([0-9a-f]{16}\.\d+)")
_ENDS = {"paused": PAUSED, "done": states.SUCCESS, "failed": states.FAILURE, "cancelled": states.REVOKED}
_CALL_STATES = {"running": states.STARTED, "delayed": states.RETRY, **_ENDS}


@dataclass(frozen=True)
class Subject:
    run_id: str
    call: str = ""  # This is the call's name in the journal, or "" for the run itself.

    @classmethod
    def of_call(cls, celery_id: str) -> Self | None:
        found = _CALL_ID.fullmatch(str(celery_id))
        return cls(found[1], found[2]) if found else None

    @property
    def partition(self) -> Partition:
        return namespace.current().partition_of_run(self.run_id)

    def meta(self) -> dict[str, Any] | None:
        """Celery's record of a result. It is None if the run is not in Redis."""
        partition = self.partition
        if (run := Journal(partition, self.run_id, "").run()) is None:
            return None
        thread = Thread(partition, run.get("thread", ""))  # The thread owns large values.
        meta = self._of_call(thread.journal(self.run_id)) if self.call else self._of_run(thread, run)
        result = meta["result"]
        return meta | {"traceback": codec.remote_traceback(result) if isinstance(result, BaseException) else None}

    def _of_call(self, journal: Journal) -> dict[str, Any]:
        if not (calls := journal.records([self.call])):
            return {"status": states.PENDING, "result": None}
        _, spec, state, outcome = calls[0]
        status, result = state.get("status", ""), None
        if status == "cancelled" or "fault" in state:
            result = records.fault_error(state.get("fault", "cancelled"), spec.task)
        elif status in ("done", "failed") and outcome:
            result = journal.load(outcome, f"the outcome of '{spec.task}'")
        return {
            "name": spec.task,
            "status": states.REVOKED if state.get("fault") == "revoked" else _CALL_STATES.get(status, states.PENDING),
            "result": result,
            "worker": state.get("host"),
            "retries": state.get("failures", 0),
            "date_done": time_of(state["ended"]) if "ended" in state else None,
        }

    def _of_run(self, thread: Thread, run: records.RunRecord) -> dict[str, Any]:
        status = _ENDS.get(run["status"], states.STARTED)
        meta = {"name": run["flow"], "status": status, "result": None}
        if status not in states.READY_STATES:
            return meta
        try:
            meta["result"] = Run(thread, self.run_id).result(timeout=0)
        except Exception as error:
            # An error in reading the outcome is not the run's, and neither is one from a leg that began meanwhile.
            if status == states.SUCCESS:
                raise
            meta["result"] = error
        if (latest := thread.journal(self.run_id).run()) and latest["leg"] != run["leg"]:
            return self._of_run(thread, latest)
        return meta | {"date_done": time_of(run["ended"])}
