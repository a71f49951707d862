"""These tests have a worker of their own, so that no other worker has to import LangChain."""

import asyncio

import pytest

from tests.conftest import own_fleet, point_at, show


@pytest.fixture(scope="session")
def bridge_fleet():
    with own_fleet(lease_seconds=10) as fleet:
        fleet.start_worker(include=["tests.harness", "tests.langgraph.flows"])
        yield fleet


@pytest.fixture
def worker(bridge_fleet, monkeypatch):
    point_at(bridge_fleet.settings, monkeypatch)
    (worker,) = bridge_fleet.workers
    seen = len(worker.output())
    yield worker
    show(worker, seen)


class Way:
    """Drives a graph or an entrypoint through its sync methods, or through its async ones."""

    def __init__(self, is_async):
        self.is_async = is_async

    def invoke(self, graph, *args, **options):
        return asyncio.run(graph.ainvoke(*args, **options)) if self.is_async else graph.invoke(*args, **options)

    def stream(self, graph, *args, each=lambda chunk: None, **options):
        async def collect():
            return [each(chunk) or chunk async for chunk in graph.astream(*args, **options)]

        return asyncio.run(collect()) if self.is_async else [each(c) or c for c in graph.stream(*args, **options)]

    def node(self, steps):
        """A node from a generator function, which yields a future to wait for it."""

        def blocking(state):
            running, reply = steps(state), (None, None)
            while not isinstance(step := _advance(running, *reply), dict):
                reply = (None, error) if (error := step.exception()) else (step.result(), None)
            return step

        async def awaiting(state):
            running, reply = steps(state), (None, None)
            while not isinstance(step := _advance(running, *reply), dict):
                try:
                    reply = await step, None
                except Exception as error:
                    reply = None, error
            return step

        return awaiting if self.is_async else blocking


def _advance(running, value, error):
    try:
        return running.throw(error) if error else running.send(value)
    except StopIteration as stop:
        return stop.value


@pytest.fixture(params=["sync", "async"])
def way(request, worker):
    return Way(request.param == "async")
