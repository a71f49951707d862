"""Traces, metrics, log lines and Flower."""

import json
import sys

import httpx
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from funcgraph_dist import Command, entrypoint
from funcgraph_dist.observability.metrics import FleetCollector
from funcgraph_dist.operations.metrics import exposition
from funcgraph_dist.storage.redis.reader import Reader
from tests.flows import observed as flows
from tests.harness import Log, Process, free_port, new_thread, run_python, wait_for

pytestmark = pytest.mark.fleet(lease_seconds=3)

TRACED = """
    import sys
    import tests.tracing_setup
    from opentelemetry import trace
    from funcgraph_dist import Command
    from tests.flows.observed import observed
    from tests.harness import Log

    how, log = sys.argv[1:]
    config = {"configurable": {"thread_id": "traced"}}
    with trace.get_tracer("test").start_as_current_span(f"request to {how}"):
        if how == "start":
            observed.start(Log(log), config).result()
        else:
            observed.invoke(Command(resume="yes"), config)
"""


def test_a_run_is_one_trace_through_workers_children_retries_and_a_resume(fleet, log, tmp_path):
    (tmp_path / "spans").touch()
    spans, env = Log(str(tmp_path / "spans")), {"SPAN_LOG": tmp_path / "spans"}
    fleet.start_worker(include=["tests.tracing_setup", "tests.flows.observed"], env=env)
    run_python(TRACED, "start", log.path, env=env)
    run_python(TRACED, "resume", log.path, env=env)

    found = [json.loads(line) for line in spans.lines()]
    names = {span["context"]["span_id"]: span["name"] for span in found}
    ours = [span for span in found if not span["name"].startswith("request")]
    assert sorted((span["name"], names[span["parent_id"]], span["status"]["status_code"]) for span in ours) == [
        ("entrypoint observed", "entrypoint observed", "UNSET"),
        ("entrypoint observed", "request to start", "UNSET"),
        ("task above", "entrypoint observed", "UNSET"),
        ("task remembered", "entrypoint observed", "UNSET"),
        ("task shaky", "task above", "ERROR"),
        ("task shaky", "task above", "UNSET"),
    ]
    assert len({span["context"]["trace_id"] for span in ours}) == 1
    assert {span["attributes"]["funcgraph.thread_id"] for span in ours} == {"traced"}


def test_without_the_sdk_nothing_of_tracing_is_loaded(embedded):
    program = """
        import sys
        from funcgraph_dist import entrypoint, task
        entrypoint()(lambda number: task(abs)(number).result()).invoke(1)
        print([name for name in sys.modules if name.startswith("funcgraph_dist.observability")])
    """
    assert run_python(program) == "[]\n"


def metrics():
    families = text_string_to_metric_families(exposition(Reader()).decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_metrics_and_log_lines_tell_what_happened(fleet, log):
    thread = new_thread(thread_id="order\n17")
    run = flows.observed.start(log, thread)
    wait_for(lambda: metrics()["funcgraph_queue_age_seconds", "celery"] > 0)
    assert metrics()["funcgraph_queue_depth", "celery"] == 1

    (own := CollectorRegistry(auto_describe=True)).register(FleetCollector())
    assert own.get_sample_value("funcgraph_queue_depth", {"queue": "celery"}) == 1

    worker = fleet.start_worker("--loglevel", "INFO")
    run.result()
    flows.observed.invoke(Command(resume="yes"), thread)
    found, shaky = metrics(), "tests.flows.observed.shaky"
    assert (found["funcgraph_queue_depth", "celery"], found["funcgraph_queue_workers", "celery"]) == (0, 1)
    assert found["funcgraph_calls_total", "done", shaky] == found["funcgraph_retries_total", shaky] == 1
    assert found["funcgraph_call_seconds_count", shaky] == found["funcgraph_call_seconds_bucket", "60.0", shaky] == 1
    assert found["funcgraph_cache_hits_total", "tests.flows.observed.remembered"] == 1
    assert found["funcgraph_takeovers_total", shaky] == 0

    def line_with(*texts):
        return [line for line in worker.output().splitlines() if all(text in line for text in texts)]

    context = f"[thread='order\\n17' task={shaky} id={run.id}-"
    assert line_with(context, "attempt=1] hello from try 1")
    assert line_with(context, "attempt=2] hello from try 2")
    wait_for(lambda: line_with(context, "attempt=2] Task ", "succeeded"))


def test_flower_shows_calls_under_their_own_names(fleet):
    fleet.start_worker("--task-events")
    port = free_port()

    @entrypoint()
    def flow(word):
        future = flows.remembered(word)
        return future.result(), future.async_result.id

    ids = set()

    def seen_by_flower():
        ids.add(flow.invoke("a")[1])  # again and again, since Flower misses what happens before it listens
        try:
            tasks = httpx.get(f"http://127.0.0.1:{port}/api/tasks", trust_env=False).json()
        except httpx.TransportError:
            return None
        return [each for each in tasks.values() if each["state"] == "SUCCESS" and each["name"]]

    with Process() as flower:
        command = [sys.executable, "-m", "celery", "-A", "workers", "flower", "--address=127.0.0.1", f"--port={port}"]
        flower.launch(command, {"FLOWER_UNAUTHENTICATED_API": "true"})
        flower.wait_until(seen_by_flower, "Flower had seen a call")
        seen = seen_by_flower()[0]
    assert seen["name"] == "tests.flows.observed.remembered"
    assert seen["uuid"] in ids
