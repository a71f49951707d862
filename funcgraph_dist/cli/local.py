"""The processes of `funcgraph dev`."""

import contextlib
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import watchfiles
from kombu.exceptions import OperationalError

from funcgraph_dist import settings
from funcgraph_dist.cli.terminal import say
from funcgraph_dist.errors import StorageError
from funcgraph_dist.fleet.app import app
from funcgraph_dist.operations.actions import RefusedError
from funcgraph_dist.operations.fleet_view import read_fleet
from funcgraph_dist.operations.ordinary_queues import unserved
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.redis.reader import Reader

_WORKER_GRACE, _REDIS_GRACE = 5, 30  # Each gets this many seconds to stop.


@contextlib.contextmanager
def _child(command: Sequence[Any], grace: float, **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    # In a session of its own, so that Ctrl-C reaches only this process, which stops the worker before its Redis.
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True, **options)
    try:
        yield process
    finally:
        try:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(grace)
        finally:  # This must also happen when Ctrl-C comes during the wait.
            process.kill()
            process.wait()


@contextlib.contextmanager
def redis_server(folder: Path) -> Iterator[tuple["subprocess.Popen[bytes]", str]]:
    """A Redis that only this user can reach, since it listens on a private socket and on no port."""
    if not (binary := shutil.which("redis-server") or shutil.which("valkey-server")):
        raise StorageError("There is no redis-server on PATH. Install Redis 7 or later, or Valkey.")
    if not folder.exists():
        folder.mkdir(0o700, parents=True)
        (folder / ".gitignore").write_text("*\n", "utf-8")
    path, log = folder / "redis.sock", folder / "redis.log"
    if len(os.fsencode(path)) > 100:
        raise ValueError(f"{path} is too long for a socket. Choose a folder with a shorter path, with --data.")
    options = {"port": 0, "unixsocket": path, "unixsocketperm": 600, "appendonly": "yes", "save": "", "logfile": log}
    command = [binary, *(str(part) for name, value in options.items() for part in (f"--{name}", value))]
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RefusedError(
                f"Another `funcgraph dev`, or its Redis, is using {folder}. Stop it, or choose another --data."
            ) from None
        # Redis holds the lock too, so that no second one writes its files even if this process is killed.
        with _child(command, _REDIS_GRACE, cwd=folder, pass_fds=[lock.fileno()]) as process:
            settings.configure(redis_url=(url := f"unix://{quote(str(path))}"))
            while not _answers():
                if process.poll() is not None:
                    raise StorageError(f"Redis stopped as it started. See {log}.")
                time.sleep(0.05)
            try:
                yield process, url
            finally:
                namespace.close()


def _answers() -> bool:
    with contextlib.closing(Reader()) as reader, contextlib.suppress(StorageError):
        return bool(reader.ask(["PING"]))
    return False


def _serve_waiting_queues(reader: Reader, pid: int) -> None:
    """A call can name any queue as it is made, so the worker is given each one once something waits there."""
    with contextlib.suppress(StorageError, OperationalError):  # The caller notices if Redis has stopped.
        fleet = read_fleet(reader)
        if names := [worker.name for worker in fleet.workers if worker.live and worker.pid == pid]:
            for queue in {*(each.name for each in fleet.queues if not each.workers), *unserved(reader, fleet)}:
                app.control.add_consumer(queue, destination=names)


def keep_worker(redis: "subprocess.Popen[bytes]", url: str, modules: Sequence[str], queues: str | None) -> None:
    # The app goes by its full name, since the user may have a `workers.py` too.
    command = [sys.executable, "-m", "celery", "--quiet", "-A", "funcgraph_dist.fleet", "worker"]
    command += ["-Q", queues or settings.DEFAULT_QUEUE, "-n", f"dev@{socket.gethostname()}"]
    command += ["--include", ",".join(modules)] if modules else []
    # Bytecode is checked by size and whole seconds, so a cached copy could hide a quick second edit.
    env = os.environ | {"FUNCGRAPH_REDIS_URL": url, "PYTHONDONTWRITEBYTECODE": "1"}
    edits = watchfiles.watch(".", watch_filter=watchfiles.PythonFilter(), rust_timeout=300, yield_on_timeout=True)
    next(edits)  # This starts the watch, so that no edit after the worker's imports is missed.
    while True:
        with _child(command, _WORKER_GRACE, env=env) as worker, contextlib.closing(Reader()) as reader:
            is_up = True
            while not (changed := next(edits)):
                if redis.poll() is not None:
                    raise StorageError("The local Redis has stopped. See redis.log in the --data folder.")
                if is_up and worker.poll() is not None:
                    is_up = False
                    say("The worker has stopped. It starts again at the next edit.", err=True)
                if is_up and not queues:
                    _serve_waiting_queues(reader, worker.pid)
            say(f"{os.path.relpath(min(path for _, path in changed))} changed: restarting the worker.", err=True)
