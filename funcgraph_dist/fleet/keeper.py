"""The side process that renews a worker's lease, since a task that holds the GIL would starve a thread that did.

It renews only while its parent is alive and not stopped, and ends the lease at once when its parent dies.
"""

import contextlib
import json
import logging
import os
import select
import signal
import subprocess
import sys

import psutil
import redis

from funcgraph_dist.settings import Settings
from funcgraph_dist.storage import connect, script
from funcgraph_dist.storage.keys import Keys
from funcgraph_dist.storage.link import Link

logger = logging.getLogger("funcgraph_dist")


class Keeper:
    def __init__(self, link: Link) -> None:
        self._orders = f"{json.dumps([os.getpid(), link.id])}\n{describe(link.settings)}\n".encode()
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, env=os.environ | {"PYTHONSAFEPATH": "1"}
        )
        assert self._process.stdin
        self._process.stdin.write(self._orders)  # a command line would show the password to other users
        self._process.stdin.flush()

    def revive(self) -> None:
        if (code := self._process.poll()) is not None:
            logger.warning("The process that renews this worker's lease ended with %s. Starting another.", code)
            self._start()


def describe(settings: Settings) -> str:
    try:
        return json.dumps(vars(settings), default=os.fspath)
    except TypeError:
        raise ValueError(
            "A worker shares its redis_options with the process that renews its lease, so they cannot hold objects. "
            "Give configure() only strings, numbers, booleans and paths."
        ) from None


def _keep() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # sent to the whole group, yet the worker still has tasks to finish
    pid, process_id = json.loads(sys.stdin.readline())
    chosen = Settings(**json.loads(sys.stdin.readline()))
    period, prefix = chosen.lease_seconds / 5, Keys(chosen.namespace).prefix
    pool = connect.new_pool(chosen, socket_timeout=max(1, period), socket_connect_timeout=max(1, period))

    def send(verb: str) -> None:
        with contextlib.suppress(redis.RedisError):
            connection = pool.get_connection()
            try:
                connect.exchange(connection, lambda: script.run(connection, prefix, [process_id, 0, 0, "", verb, 0]))
            finally:
                pool.release(connection)

    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        # The pipe closes when the parent dies, unless children that it forked still hold it.
        while os.getppid() == pid:
            if parent.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                send("renew")
            if select.select([sys.stdin], [], [], period)[0]:
                break
    send("lapse")


if __name__ == "__main__":
    _keep()
