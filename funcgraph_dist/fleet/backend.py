"""The journal as Celery's result backend. Results of ordinary Celery tasks are kept the stock way."""

import math
import re
import time
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend
from celery.exceptions import TimeoutError as ResultTimeout

from funcgraph_dist import async_bridge, codec, settings
from funcgraph_dist.fleet.transport import key_prefix
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.journal import records
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.redis import commands, connect
from funcgraph_dist.storage.run_index import time_of

_CALL_ID = re.compile(r"([0-9a-f]{25})-([0-9a-f]{16}\.\d+)")
_STATES = {
    "running": states.STARTED,
    "delayed": states.RETRY,
    "paused": "PAUSED",
    "done": states.SUCCESS,
    "failed": states.FAILURE,
    "cancelled": states.REVOKED,
}


class JournalBackend(RedisBackend):  # type: ignore[misc]
    supports_native_join = False  # It would look for calls under the stock keys.

    def _add_global_keyprefix(self) -> None:
        for name in ("task_keyprefix", "group_keyprefix", "chord_keyprefix"):
            setattr(self, name, key_prefix() + getattr(self, name))

    def _get_pool(self, **_: Any) -> Any:
        return connect.new_pool(settings.current())

    def as_uri(self, include_password: bool = False) -> str:
        return connect.address(settings.current())

    def _get_task_meta_for(self, task_id: str) -> Any:
        found = _CALL_ID.fullmatch(task_id)
        if not found:
            return super()._get_task_meta_for(task_id)
        journal = Journal(namespace.current().partition_of_run(found[1]), found[1], "")
        run, calls = journal.run(), journal.records([found[2]])
        if not run or not calls:
            return {"task_id": task_id, "status": states.PENDING, "result": None}
        journal = Journal(journal.partition, journal.run_id, run.get("thread", ""))  # The thread owns large values.
        _, spec, state, outcome = calls[0]
        status, result = state.get("status"), None
        if status == "cancelled" or "fault" in state:
            result = records.fault_error(state.get("fault", "cancelled"), spec.task)
        elif status in ("done", "failed") and outcome:
            result = journal.load(outcome, f"the outcome of '{spec.task}'")
        return {
            "task_id": task_id,
            "name": spec.task,
            "status": _STATES.get(str(status), states.PENDING),
            "result": result,
            "traceback": codec.remote_traceback(result) if isinstance(result, BaseException) else None,
            "worker": state.get("host"),
            "retries": state.get("failures", 0),
            "date_done": time_of(state["ended"]) if "ended" in state else None,
        }

    def add_pending_result(self, result: Any, *args: Any, **kwargs: Any) -> Any:
        return result if _CALL_ID.fullmatch(result.id) else super().add_pending_result(result, *args, **kwargs)

    def remove_pending_result(self, result: Any) -> Any:
        return result if _CALL_ID.fullmatch(result.id) else super().remove_pending_result(result)

    def wait_for_pending(self, result: Any, callback: Any = None, propagate: bool = True, **options: Any) -> Any:
        found = _CALL_ID.fullmatch(result.id)
        if not found:
            return super().wait_for_pending(result, callback, propagate, **options)
        partition, timeout = namespace.current().partition_of_run(found[1]), options.get("timeout")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            with partition.news.expect(found[1]) as news:
                # This comes before the read, so that no outcome slips in between.
                partition.ask(commands.follow_events(run_id=found[1], seen=None))
                if result.ready():
                    return result.maybe_throw(callback=callback, propagate=propagate)
                if Journal(partition, found[1], "").run() is None:
                    raise LookupError(f"The call {result.id} is unknown: its run was deleted, or has expired.")
                if (left := deadline - time.monotonic()) <= 0:
                    raise ResultTimeout(f"The call {result.id} is still {result.state} after {timeout} s.")
                async_bridge.wait(news, min(left, 2))
