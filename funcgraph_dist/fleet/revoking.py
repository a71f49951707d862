"""Revoking through Redis, where it holds with no worker up, and where a resume can undo it."""

from typing import Any

from celery.app import control
from celery.concurrency.prefork import TaskPool as Prefork
from celery.utils.functional import maybe_list
from celery.worker import state
from celery.worker.control import control_command, ok

from funcgraph_dist import settings
from funcgraph_dist.fleet.outcomes import Subject
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import scope_of
from funcgraph_dist.storage.redis import commands


class Control(control.Control):  # type: ignore[misc]
    def broadcast(self, command: str, arguments: dict[str, Any] | None = None, *args: Any, **options: Any) -> Any:
        """`AsyncResult`, `app.control`, `celery control` and Flower all revoke through this."""
        if command not in ("revoke", "terminate") or not arguments:
            return super().broadcast(command, arguments, *args, **options)
        fences, ordinary = [], []
        for celery_id in maybe_list(arguments.get("task_id")) or ():
            if subject := self.app.backend.subject_of(celery_id):
                fences += _revoke(subject)
            else:
                ordinary.append(celery_id)
        if settings.current().embedded:
            return None
        if fences and (command == "terminate" or arguments.get("terminate")):
            super().broadcast("terminate_attempts", {"fences": fences, "signal": arguments.get("signal")})
        if not ordinary and not options.get("reply"):
            return None
        # Workers never hear the id of a call, since they would refuse it for hours.
        return super().broadcast(command, arguments | {"task_id": ordinary}, *args, **options)


def _revoke(subject: Subject) -> list[str]:
    """Returns the fences of the attempts that were running."""
    partition, run_id = subject.partition, subject.run_id
    if not subject.call:
        partition.ask(commands.cancel_run(run_id=run_id))
        return []
    journal, fences, names = Journal(partition, run_id, ""), [], [subject.call]
    while names:
        # A caller goes first, so that it can neither react to the end of its calls nor make more.
        replies = [partition.ask_later(commands.revoke_call(call_id=f"{run_id}-{name}")) for name in names]
        fences += [fence for reply in replies if (fence := reply.result())]
        scopes = [scope_of(caller) for name in names for caller in (name, f"{name}/0/")]  # a task, a nested entrypoint
        below = [record for scope in scopes for record in journal.scope(scope)[0]]
        names = [each.name for each in below if each.spec.kind != "note" and each.state.get("status") != "done"]
    return fences


@control_command(visible=False)  # type: ignore[untyped-decorator]
def terminate_attempts(panel: Any, fences: list[str], signal: str | None = None) -> Any:
    """Only prefork can end an attempt by force. A fence names one attempt, so that a later one is never hit."""
    pool = panel.consumer.pool
    if isinstance(pool, Prefork):
        for request in list(state.active_requests):
            if request.request_dict.get("fence") in fences:
                request.terminate(pool, signal)
    return ok("terminated")
