"""Celery's publish signals, and the headers that their listeners add, on their way from a caller to a worker."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from celery import signals

from funcgraph_dist.attempts.job import Job
from funcgraph_dist.calls.dispatch import SENTRY
from funcgraph_dist.errors import FuncgraphError
from funcgraph_dist.futures.call import Queued
from funcgraph_dist.storage.blobs.payloads import encode
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import Spec, pack

logger = logging.getLogger("funcgraph_dist")

_FIELD = "headers"


@contextlib.contextmanager
def publishing(app: Any, journal: Journal, call_id: str, call: Queued, spec: bytes) -> Iterator[bytes]:
    assert call.arguments
    # The arguments are in the body, and their repr can cost more than the call.
    headers, properties, body, _ = app.amqp.as_task_v2(
        call_id, call.identity, *call.arguments, root_id=journal.run_id, argsrepr="(...)", kwargsrepr="{...}"
    )
    stock = set(headers)
    headers.update(_sentry_headers())
    facts = {"sender": call.identity, "body": body, "headers": headers, "exchange": "", "routing_key": call.lane.queue}
    signals.before_task_publish.send(**facts, properties=properties, declare=[], retry_policy=None)
    if added := {name: value for name, value in headers.items() if name not in stock}:
        spec = _with_headers(spec, added, journal)
    yield spec
    signals.after_task_publish.send(**facts)


def _sentry_headers() -> dict[str, str]:
    """Sentry listens to no signal. It wraps `apply_async`, which a call does not pass through."""
    if SENTRY not in sys.modules:
        return {}
    sentry = sys.modules["sentry_sdk"]
    integration = sentry.get_client().get_integration("celery")
    if not (integration and integration.propagate_traces):
        return {}
    return dict(sentry.get_current_scope().iter_trace_propagation_headers())


def _with_headers(packed: bytes, headers: dict[str, object], journal: Journal) -> bytes:
    spec = Spec.unpack(packed)
    try:
        payload = journal.stow(encode(headers, f"a header of '{spec.task}'"))
    except FuncgraphError as error:  # As in Celery, a listener's fault does not fail the call.
        logger.warning("%s The call goes without its headers.", error)
        return packed
    return pack(spec._replace(extra={**(spec.extra or {}), _FIELD: payload}))


def of(job: Job) -> dict[str, object]:
    if not job.spec.extra or _FIELD not in job.spec.extra:
        return {}
    try:
        headers: dict[str, object] = job.journal.load(job.spec.extra[_FIELD], f"a header of '{job.spec.task}'")
    except FuncgraphError as error:
        logger.warning("%s The call runs without its headers.", error)
        return {}
    return headers
