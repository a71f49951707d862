"""Django's database connections, where Celery's own care for them falls short. Django is never imported for this."""

import contextlib
import sys
import threading
from typing import Any

from celery import signals

from funcgraph_dist.calls import hooks
from funcgraph_dist.calls.scope import Scope

_check_is_queued = threading.Event()


def look_after_django(app: Any, *, embedded: bool) -> None:
    django = sys.modules.get("django.conf")
    if not (django and django.settings.configured):
        return
    if _before_async_function not in hooks.around_function:
        hooks.around_function.append(_before_async_function)
    if embedded:
        _close_around_tasks(app)


def _close_around_tasks(app: Any) -> None:
    """Celery's whole fix-up would also close the connections of the caller, which may be inside a transaction."""
    from celery.fixups.django import DjangoWorkerFixup

    fixup = DjangoWorkerFixup(app)
    for signal, receiver in (signals.task_prerun, fixup.on_task_prerun), (signals.task_postrun, fixup.on_task_postrun):
        signal.connect(receiver, weak=False, dispatch_uid=__name__)


def _before_async_function(scope: Scope) -> contextlib.AbstractContextManager[None]:
    """All async ORM calls share one thread of asgiref's, whose connections Celery never closes.

    That thread works in order, so the check precedes the function's queries though nothing waits for it.
    """
    if scope.function.is_async and not _check_is_queued.is_set():
        from asgiref.sync import SyncToAsync

        _check_is_queued.set()
        SyncToAsync.single_thread_executor.submit(_close_broken)
    return contextlib.nullcontext()


def _close_broken() -> None:
    """A sound connection stays open, since another task may be halfway through a cursor on it."""
    from django.db import connections

    _check_is_queued.clear()
    for each in connections.all(initialized_only=True):
        if each.connection is not None and not each.in_atomic_block and not each.is_usable():
            with contextlib.suppress(each.Database.Error):
                each.close()
