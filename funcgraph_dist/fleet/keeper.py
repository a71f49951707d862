"""The side process that renews a worker's lease, since a task that holds the GIL would starve a thread that did.

It renews only while its parent is alive and not stopped, and ends the lease at once when its parent dies.
"""

import contextlib
import dataclasses
import json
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


def start(link: Link) -> "subprocess.Popen[bytes]":
    keeper = subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, env=os.environ | {"PYTHONSAFEPATH": "1"}
    )
    assert keeper.stdin
    # Through a pipe, since a command line would show the password to other users.
    keeper.stdin.write(
        json.dumps([os.getpid(), link.id, dataclasses.asdict(link.settings)], default=os.fspath).encode() + b"\n"
    )
    keeper.stdin.flush()
    return keeper


def _keep() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # sent to the whole group, yet the worker still has tasks to finish
    pid, process_id, fields = json.loads(sys.stdin.readline())
    chosen = Settings(**fields)
    period = chosen.lease_seconds / 5
    pool = connect.new_pool(chosen, socket_timeout=max(1, period), socket_connect_timeout=max(1, period))

    def send(verb: str) -> None:
        with contextlib.suppress(redis.RedisError):
            connection = pool.get_connection()
            try:
                script.run(connection, Keys(chosen.namespace).prefix, [process_id, 0, 0, "", verb, 0])
            except redis.RedisError:
                connection.disconnect()
            finally:
                pool.release(connection)

    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        # The pipe closes when the parent dies, unless children that it forked still hold it.
        while os.getppid() == pid and not select.select([sys.stdin], [], [], period)[0]:
            if parent.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                send("renew")
    send("lapse")


if __name__ == "__main__":
    _keep()
