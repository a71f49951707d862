"""Fixtures. A test that reaches Redis takes `mode`, `embedded`, `distributed` or `fleet` to say which one.

Each points both this process and the processes that it starts. Under xdist, every test process has its own servers.
"""

import contextlib
import os
import sys

import pytest

from funcgraph_dist.settings import configure
from tests.harness import Fleet, Log, Python, environment, new_thread

EMBEDDED = {"redis_url": "memory://", "namespace": "funcgraph", "lease_seconds": 10}

# No test may reach the Redis that a developer's shell points at.
for name in [name for name in os.environ if name.startswith(("FUNCGRAPH_", "CELERY_"))]:
    del os.environ[name]

# Many container images set this. Each of the hundreds of processes that tests start would then compile the package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_itemcollected(item):
    if {"fleet", "spawn"} & set(item.fixturenames):
        item.add_marker("slow")


def point_at(settings, monkeypatch):
    configure(**settings)
    for name, value in environment(settings).items():
        monkeypatch.setenv(name, value)


@contextlib.contextmanager
def own_fleet(*redis_args, **options):
    with Fleet(*redis_args, **options) as fleet:
        try:
            yield fleet
        finally:
            configure(**EMBEDDED)  # while Redis is still there to take the goodbye


@pytest.fixture(scope="session")
def shared_fleet():
    with own_fleet(lease_seconds=10) as fleet:
        fleet.start_workers(2, mingle=True)
        yield fleet


@pytest.fixture
def distributed(shared_fleet, monkeypatch):
    """The `Fleet` that tests share: one Redis and two default workers. To harm either, use `fleet`."""
    point_at(shared_fleet.settings, monkeypatch)
    seen = {worker: len(worker.output()) for worker in shared_fleet.workers}
    yield shared_fleet
    for worker, length in seen.items():
        show(worker, length)
    if dead := [worker for worker in seen if not worker.alive]:
        shared_fleet.workers = [worker for worker in seen if worker not in dead]
        shared_fleet.start_workers(len(dead))
        pytest.fail("A shared worker died during this test.")


@pytest.fixture
def embedded(monkeypatch):
    point_at(EMBEDDED, monkeypatch)


@pytest.fixture(params=["embedded", "distributed"])
def mode(request):
    """Runs the test in both modes, and names the current one."""
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def fleet(request, monkeypatch):
    """A `Fleet` for this test alone, with a lease of one second and no workers yet.

    `@pytest.mark.fleet("--appendonly", "yes", lease_seconds=2)` gives it arguments.
    """
    mark = request.node.get_closest_marker("fleet") or pytest.mark.fleet
    with own_fleet(*mark.args, **mark.kwargs) as fleet:
        point_at(fleet.settings, monkeypatch)
        yield fleet
        for worker in fleet.workers:
            show(worker)


def show(worker, start=0):
    """pytest reports this only for a test that failed."""
    if worker.log_file.exists() and (text := worker.output()[start:]):
        print(f"Worker {worker.name}, pid {worker.pid}:\n{text}")


@pytest.fixture
def spawn():
    """Starts a `Python` in the background, and ends it with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Python(*args, **options))


@pytest.fixture
def log(tmp_path):
    """An empty `Log`. No two are equal, so as an argument it also keeps the cache keys of tests apart."""
    (tmp_path / "log").touch()
    return Log(str(tmp_path / "log"))


@pytest.fixture
def thread():
    return new_thread()
