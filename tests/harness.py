"""Real processes for tests: Redis servers, Celery workers and other coordinators, and ways to watch them.

Nothing here needs pytest, so workers and scripts can import it. conftest.py makes fixtures of it.
"""

import contextlib
import fcntl
import json
import os
import pickle
import pkgutil
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import redis

ROOT = Path(__file__).resolve().parent.parent
PATIENCE = 30  # seconds; only a failing test waits this long


def wait_for(condition, timeout=PATIENCE, what=None):
    """Call `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s for {what or condition}.")
        time.sleep(0.01)
    return value


def is_alive(process):
    """Whether a psutil process is there, and no zombie. It may go at any moment."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def unique():
    return secrets.token_hex(6)


def new_thread(**configurable):
    """A config that names a thread which nothing else uses."""
    return {"configurable": {"thread_id": f"thread-{unique()}", **configurable}}


def flow_modules():
    return [f"tests.flows.{module.name}" for module in pkgutil.iter_modules([str(ROOT / "tests" / "flows")])]


@dataclass(frozen=True)
class Log:
    """Lines that any process can add and read. Pass it to a task as an argument."""

    path: str

    def add(self, line):
        """Add a line, and return how often it is now there: 1 on a task's first attempt, 2 on its second."""
        with open(self.path, "a+", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(f"{line}\n")
            file.seek(0)
            return file.read().splitlines().count(str(line))

    def lines(self):
        with open(self.path, encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return file.read().splitlines()

    def count(self, line):
        return self.lines().count(str(line))

    def wait_for(self, line, times=1, timeout=PATIENCE):
        wait_for(lambda: self.count(line) >= times, timeout, f"{line!r} to be logged {times} times")


class Process:
    """A child process with a scratch folder and a log file. `close`, or leaving `with`, ends it and its children."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="funcgraph-"))
        self.log_file = self.folder / "output.log"
        self.popen = None

    def launch(self, command, env=None, cwd=None, stdout=None):
        """`env` adds to this process's environment; a value of None removes a variable."""
        merged = {**os.environ, "PYTHONPATH": ROOT, "PYTHONUNBUFFERED": "1", **(env or {})}
        with self.log_file.open("wb") as log:
            self.popen = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=stdout or log,
                stderr=log,
                env={name: str(value) for name, value in merged.items() if value is not None},
                cwd=cwd or self.folder,
                start_new_session=True,  # so that its orphans can still be found, by their group
            )

    @property
    def pid(self):
        return self.popen.pid

    @property
    def alive(self):
        return self.popen is not None and self.popen.poll() is None

    def output(self):
        return self.log_file.read_text("utf-8", "replace")

    def wait_until(self, condition, what):
        """Like `wait_for`, but it gives up when the process exits, and shows its output."""
        try:
            wait_for(lambda: not self.alive or condition(), what=what)
            assert self.alive, f"The process exited with {self.popen.returncode} before {what}."
        except AssertionError as error:
            raise AssertionError(f"{error} Its output:\n{self.output()}") from None

    def wait(self, timeout=PATIENCE):
        """Wait for it to exit, and return its exit code."""
        try:
            return self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"Still running after {timeout} s. Its output:\n{self.output()}") from None

    def signal(self, number):
        """Signal the process alone, as a crash or an operator would, and not its children."""
        self.popen.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def terminate(self, wait=True):
        """Ask it to shut down, and return its exit code unless told not to wait."""
        self.signal(signal.SIGTERM)
        return self.wait() if wait else None

    def freeze(self):
        self.signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def close(self):
        if self.popen and self.folder.exists():
            for child in psutil.Process(self.pid).children(recursive=True) if self.alive else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS, for a group of zombies
                os.killpg(self.pid, signal.SIGKILL)
            self.popen.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def closed_on_failure(self):
        try:
            yield
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def free_port():
    """A port below the ephemeral range, so that no outgoing connection takes it while its server is down."""
    while True:
        port = 10000 + secrets.randbelow(20000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


class RedisServer(Process):
    """A running Redis. It keeps nothing over a restart unless given, say, "--appendonly", "yes".

    The environment variable REDIS_SERVER names another binary, such as valkey-server.
    """

    def __init__(self, *args, password=None):
        binary = os.environ.get("REDIS_SERVER") or "redis-server"
        if not (found := shutil.which(binary)):
            raise RuntimeError(f"The tests need {binary}, which was not found. Run `make test`, or set REDIS_SERVER.")
        super().__init__()
        self.binary = os.path.abspath(found)
        self.args = [*args, *(("--requirepass", password) if password else ())]
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, protocol=2, socket_timeout=PATIENCE)
        with self.closed_on_failure():
            self.start()

    def start(self):
        self.launch([self.binary, "--bind", "127.0.0.1", "--port", self.port, "--save", "", *self.args])
        self.wait_until(lambda: "Ready to accept connections" in self.output(), "Redis was ready")
        self.client.connection_pool.disconnect()

    def stop(self):
        self.terminate()

    def restart(self):
        """Stop it cleanly if it is running, and start it on the same port and folder."""
        self.stop()
        self.start()

    def close(self):
        self.client.close()
        super().close()


def worker_record(client, namespace, pid):
    records = map(json.loads, client.hvals(f"{{{namespace}}}:processes"))
    return next((each for each in records if (each.get("worker") or {}).get("pid") == pid), None)


class Worker(Process):
    """`celery -A workers worker` with `args`, on `server`. It loads `include`, or else all of tests/flows.

    Unless told to `mingle`, it skips the second in which Celery listens for other workers.
    """

    def __init__(self, server, *args, namespace="funcgraph", include=None, env=None, cwd=None, wait=True, mingle=False):
        super().__init__()
        self.server, self.namespace = server, namespace
        self.name = f"{unique()}@test"
        modules = ",".join(["tests.harness", *flow_modules()] if include is None else include)
        command = [sys.executable, "-m", "celery", "-A", "workers", "worker", "--include", modules, "-n", self.name]
        if not mingle:
            command.append("--without-mingle")
        settings = {"FUNCGRAPH_REDIS_URL": server.url, "FUNCGRAPH_NAMESPACE": namespace}
        with self.closed_on_failure():
            self.launch([*command, *args], settings | (env or {}), cwd)
            if wait:
                self.wait_until_ready()

    def record(self):
        """What Redis holds on this worker, or None before it has joined and after it has left or been reaped."""
        return worker_record(self.server.client, self.namespace, self.pid)

    def wait_until_ready(self):
        self.wait_until(self.record, "the worker was ready")


class Fleet(contextlib.ExitStack):
    """A Redis of its own, and the workers started on it. Leaving `with` ends them all."""

    def __init__(self, *redis_args, namespace="funcgraph", lease_seconds=1.0):
        super().__init__()
        self.redis = self.enter_context(RedisServer(*redis_args))
        self.namespace, self.lease_seconds = namespace, lease_seconds
        self.workers = []

    @property
    def settings(self):
        """The arguments of `configure` for this fleet."""
        return {"redis_url": self.redis.url, "namespace": self.namespace, "lease_seconds": self.lease_seconds}

    @property
    def env(self):
        return environment(self.settings)

    def start_worker(self, *args, env=None, **options):
        """Takes the arguments of `Worker`."""
        worker = Worker(self.redis, *args, namespace=self.namespace, env=self.env | (env or {}), **options)
        self.workers.append(self.enter_context(worker))
        return worker

    def start_workers(self, count, *args, **options):
        """Start several side by side, which is quicker than one after another."""
        workers = [self.start_worker(*args, wait=False, **options) for _ in range(count)]
        for worker in workers:
            worker.wait_until_ready()
        return workers


def environment(settings):
    return {f"FUNCGRAPH_{name.upper()}": str(value) for name, value in settings.items()}


class Python(Process):
    """Another interpreter, running a snippet or a module-level function. It inherits the FUNCGRAPH_* variables.

    A snippet is saved as snippet.py and gets `args` in sys.argv. A function's arguments and result are pickled.
    """

    def __init__(self, target, *args, env=None, cwd=None):
        super().__init__()
        self._is_function = callable(target)
        with self.closed_on_failure(), (self.folder / "stdout").open("wb") as stdout:
            if self._is_function:
                (self.folder / "call").write_bytes(pickle.dumps((target, args)))
                target, args = "from tests.harness import _call; _call()", [self.folder]
            (self.folder / "snippet.py").write_text(textwrap.dedent(target), "utf-8")
            self.launch([sys.executable, self.folder / "snippet.py", *args], env, cwd, stdout)

    def stdout(self):
        """What it has printed so far. `output` has its standard error."""
        return (self.folder / "stdout").read_text("utf-8")

    def result(self, timeout=PATIENCE):
        """What the function returned, or the snippet printed. It fails the test unless the process exits with 0."""
        code = self.wait(timeout)
        assert code == 0, f"The process exited with {code}:\n{self.stdout()}{self.output()}"
        return pickle.loads((self.folder / "result").read_bytes()) if self._is_function else self.stdout()


def _call():
    folder = Path(sys.argv[1])
    function, args = pickle.loads((folder / "call").read_bytes())
    (folder / "result").write_bytes(pickle.dumps(function(*args)))


def run_python(target, *args, **options):
    """Run a `Python` to its end, and return its result."""
    with Python(target, *args, **options) as process:
        return process.result()
