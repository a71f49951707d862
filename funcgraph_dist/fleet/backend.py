"""The journal as Celery's result backend. Results of ordinary Celery tasks are kept the stock way."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend
from celery.exceptions import ImproperlyConfigured
from celery.exceptions import TimeoutError as ResultTimeout

from funcgraph_dist import async_bridge, settings
from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.errors import StorageError
from funcgraph_dist.fleet.outcomes import PAUSED, Subject
from funcgraph_dist.fleet.transport import key_prefix
from funcgraph_dist.storage.redis import commands, connect

# The stock record of a job that started a run has this state, and the run's id for its result.
_HAS_RUN = "FUNCGRAPH_RUN"
_LOOK_SECONDS = 2


class JournalBackend(RedisBackend):  # type: ignore[misc]
    supports_native_join = False  # It would look for calls under the stock keys.

    def _add_global_keyprefix(self) -> None:
        for name in ("task_keyprefix", "group_keyprefix", "chord_keyprefix"):
            setattr(self, name, key_prefix() + getattr(self, name))

    def _get_pool(self, **_: Any) -> Any:
        return connect.new_pool(settings.current())

    def as_uri(self, include_password: bool = False) -> str:
        return connect.address(settings.current())

    def on_task_call(self, producer: Any, task_id: str) -> None:
        if settings.current().embedded:
            raise StorageError(
                "No worker could receive a Celery message in embedded mode. "
                "Set FUNCGRAPH_REDIS_URL, or call the entrypoint's start()."
            )
        super().on_task_call(producer, task_id)

    def point_at_run(self, task_id: str, run_id: str) -> None:
        """From now on the run's state and result are those of this id."""
        self.store_result(task_id, run_id, _HAS_RUN)

    def subject_of(self, task_id: str) -> Subject | None:
        """It is None for an ordinary job, and for one that has yet to start its run."""
        if call := Subject.of_call(task_id):
            return call
        return _run_in(self._ensure_retryable(super()._get_task_meta_for, task_id))

    def _get_task_meta_for(self, task_id: str) -> Any:
        if (subject := Subject.of_call(task_id)) is None:
            stock = super()._get_task_meta_for(task_id)
            if (subject := _run_in(stock)) is None:
                return stock
        return {"task_id": task_id, "status": states.PENDING, "result": None} | (subject.meta() or {})

    def task_result_exists(self, task_id: str) -> Any:
        if call := Subject.of_call(task_id):
            return "name" in (call.meta() or {})
        return super().task_result_exists(task_id)

    def forget(self, task_id: str) -> None:
        if not Subject.of_call(task_id):  # A replay needs the record of a call, so that goes only with its run.
            super().forget(task_id)

    def add_pending_result(self, result: Any, *args: Any, **kwargs: Any) -> Any:
        return result if Subject.of_call(result.id) else super().add_pending_result(result, *args, **kwargs)

    def remove_pending_result(self, result: Any) -> Any:
        return result if Subject.of_call(result.id) else super().remove_pending_result(result)

    def iter_native(self, result: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A native join would never hear of a call or a run. Use get() or join().")

    def wait_for_pending(self, result: Any, callback: Any = None, propagate: bool = True, **options: Any) -> Any:
        timeout, caller = options.get("timeout"), CURRENT.get()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        if Subject.of_call(result.id):
            if options.get("on_message"):
                raise ImproperlyConfigured("A call sends nothing for on_message. Stream its run to follow it.")
            if result.ready():
                return result.maybe_throw(callback=callback, propagate=propagate)
        with _slot_given_up(caller):
            subject = self.subject_of(result.id) or self._wait_for_job(result, options)
            if subject and not _wait_for(subject, result, caller, deadline, options.get("on_interval")):
                raise ResultTimeout(f"{result.id} is still {result.state} after {timeout} s.")
        return result.maybe_throw(callback=callback, propagate=propagate)

    def _wait_for_job(self, result: Any, options: dict[str, Any]) -> Subject | None:
        """Wait the stock way, until the job has ended or has turned out to start a run."""
        with contextlib.closing(self._wait_for_pending(result, **options)) as turns:
            for _ in turns:
                if not result.on_ready.ready and (run := self.subject_of(result.id)):
                    return run
        return None


def _run_in(stock: dict[str, Any]) -> Subject | None:
    return Subject(stock["result"]) if stock["status"] == _HAS_RUN else None


def _slot_given_up(caller: Scope | None) -> contextlib.AbstractContextManager[None]:
    if caller is None:
        return contextlib.nullcontext()
    if caller.author.would_block_loop():
        raise asyncio.InvalidStateError(
            f"'{caller.name}' would block the event loop with AsyncResult.get(). "
            "Use `await future` or `await asyncio.to_thread(result.get)` there."
        )
    return caller.author.slot_given_up()


def _wait_for(
    subject: Subject, result: Any, caller: Scope | None, deadline: float, on_interval: Callable[[], object] | None
) -> bool:
    """Returns whether the result was ready in time."""
    partition, run_id = subject.partition, subject.run_id
    while True:
        with partition.news.expect(run_id) as news:
            # This comes before the read, so that no outcome slips in between.
            partition.ask(commands.follow_events(run_id=run_id, seen=None))
            if caller:
                caller.check()
            if (meta := subject.meta()) is None:
                raise LookupError(f"{result.id} is unknown: its run was deleted, or has expired.")
            if meta["status"] in states.READY_STATES:
                result._maybe_set_cache(meta | {"task_id": result.id})
                return True
            if caller and caller.journal.run_id != run_id:
                caller.journal.write(commands.need_run(run_id=run_id))
            elif caller and meta["status"] == PAUSED:
                raise RuntimeError(
                    f"'{meta['name']}' has asked a question, and the run cannot pause while '{caller.name}' is in "
                    "AsyncResult.get(). Wait with the future's result() there."
                )
            if (left := deadline - time.monotonic()) <= 0:
                return False
            async_bridge.wait(news, min(left, _LOOK_SECONDS))
        if on_interval:
            on_interval()
