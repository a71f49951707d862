"""`task_routes`, the publish signals, and the tracing integrations that are built on Celery's hooks."""

import json

import pytest
from celery import signals

from funcgraph_dist import entrypoint
from tests.flows.sent import request
from tests.harness import run_python, wait_for
from workers import app


@pytest.fixture
def route():
    def set_routes(routes):
        app.conf.task_routes = routes
        app.amqp.flush_routes()

    yield set_routes
    set_routes(None)


def queues_of(*calls):
    return entrypoint()(lambda _: [task(*args).result()[0] for task, *args in calls]).invoke(0)


def test_task_routes_choose_for_a_task_that_names_no_queue(embedded, route):
    route([lambda name, args, *_, **__: args[0] if args else None, {"tests.flows.sent.*": {"queue": "mapped"}}])
    named = request.with_options(queue="own")
    assert queues_of([request], [request, "a"], [request, "b"], [named, "a"]) == ["mapped", "a", "b", "own"]
    with pytest.raises(ValueError, match="No worker could serve"):
        queues_of([request, "a,b"])
    with pytest.raises(ValueError, match="priority"):
        queues_of([request, {"queue": "a", "priority": 1}])


def test_the_signals_fire_and_added_headers_reach_the_worker(mode):
    heard = []

    def before(sender, headers, body, **_):
        heard.append((sender, headers["id"], body[0]))
        headers["tenant"] = body[0][0] or (each for each in ())

    def after(headers, **_):
        heard.append(headers["id"])

    @entrypoint()
    def flow(value):
        call = request(value)
        return call.async_result.id, call.result()[1]

    signals.before_task_publish.connect(before)
    signals.after_task_publish.connect(after)
    try:
        call_id, headers = flow.invoke("acme")
        assert (heard, headers) == ([("tests.flows.sent.request", call_id, ("acme",)), call_id], {"tenant": "acme"})
        assert flow.invoke("x" * 20_000)[1] == {"tenant": "x" * 20_000}
        assert not flow.invoke("")[1]  # That header cannot be stored.
    finally:
        signals.before_task_publish.disconnect(before)
        signals.after_task_publish.disconnect(after)


TRACED = """
import json, os
import sentry_sdk
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport
from funcgraph_dist import task
from tests.harness import Log

class Nowhere(Transport):
    def capture_envelope(self, envelope):
        pass

class ToLog(SpanProcessor):
    def on_end(self, span):
        facts = [span.name, span.context.trace_id, span.context.span_id, span.parent and span.parent.span_id]
        Log(os.environ["SPANS"]).add(json.dumps(facts))

sentry_sdk.init(
    "http://key@127.0.0.1/1", transport=Nowhere, traces_sample_rate=1.0,
    integrations=[CeleryIntegration()], default_integrations=False,
)
provider = TracerProvider()
provider.add_span_processor(ToLog())
CeleryInstrumentor().instrument(tracer_provider=provider)

def sentry_trace():
    return sentry_sdk.get_traceparent().split("-")[0]

@task
def plain():
    return sentry_trace()

@task
async def awaited():
    return await plain()
"""
CALLER = """
    import sys
    sys.path.insert(0, ".")
    import sentry_sdk, traced
    from funcgraph_dist import entrypoint

    with sentry_sdk.start_span(name="request"), traced.provider.get_tracer("test").start_as_current_span("request"):
        print(traced.sentry_trace(), entrypoint()(lambda _: traced.awaited().result()).invoke(0))
"""


@pytest.mark.fleet(lease_seconds=10)
def test_sentry_and_opentelemetry_join_caller_and_worker(fleet, log, tmp_path):
    (tmp_path / "traced.py").write_text(TRACED)
    options = {"cwd": tmp_path, "env": {"SPANS": log.path}}
    fleet.start_worker(include=["traced"], **options)
    in_caller, on_worker = run_python(CALLER, **options).split()
    assert in_caller == on_worker

    wait_for(lambda: len(log.lines()) == 5)
    spans = {name: facts for name, *facts in map(json.loads, log.lines())}
    chain = ["request", *(f"{step}/traced.{name}" for name in ("awaited", "plain") for step in ("apply_async", "run"))]
    assert len({trace for trace, _, _ in spans.values()}) == 1
    assert [spans[name][2] for name in chain[1:]] == [spans[name][1] for name in chain[:-1]]
