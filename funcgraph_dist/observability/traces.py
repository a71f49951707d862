"""One OpenTelemetry trace for each run, with a span for each attempt of its body and of its calls."""

import contextlib
import weakref
from collections.abc import Iterator

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from funcgraph_dist.calls import hooks
from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.redis.keys import thread_id_of

_tracer = trace.get_tracer("funcgraph_dist")
# Not the global propagator: baggage may hold anything, and the journal keeps it for as long as the thread.
_propagator = TraceContextTextMapPropagator()
_roots: weakref.WeakKeyDictionary[Author, str] = weakref.WeakKeyDictionary()


def attach() -> None:
    if _span not in hooks.around_function:
        hooks.around_function.append(_span)
        hooks.describe_call.append(_trace_headers)


def _trace_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    _propagator.inject(headers)
    return headers


def _parent(scope: Scope, *, is_root: bool) -> Context | None:
    """None stands for the current span, as for a nested entrypoint or a run begun inside a web request."""
    headers = (scope.author.extra if is_root else scope.extra) or {}
    if is_root:
        # A later leg, in whatever process, joins the trace that the first one began.
        root = _roots.get(scope.author)
        if root is None and scope.replays:
            (stored,) = scope.journal.get([fields.TRACE])
            root = stored.decode() if stored else None
        if root:
            headers = {"traceparent": root}
    return _propagator.extract(headers) if "traceparent" in headers else None


@contextlib.contextmanager
def _span(scope: Scope) -> Iterator[None]:
    # OpenTelemetry is loaded, but was never set up.
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        yield
        return
    journal, is_root = scope.journal, not scope.is_task and not scope.surroundings.ns
    attributes: dict[str, str | int] = {
        "funcgraph.run_id": journal.run_id,
        "funcgraph.task_id": scope.task_id,
        "funcgraph.attempt": scope.attempt,
    }
    if journal.thread:
        attributes["funcgraph.thread_id"] = thread_id_of(journal.thread)
    name = f"{'task' if scope.is_task else 'entrypoint'} {scope.name}"
    kind = trace.SpanKind.CONSUMER if scope.is_task else trace.SpanKind.INTERNAL
    with _tracer.start_as_current_span(name, _parent(scope, is_root=is_root), kind, attributes):
        if is_root and scope.author not in _roots and (root := _trace_headers().get("traceparent")):
            _roots[scope.author] = root
            journal.put(fields.TRACE, root)
        yield
