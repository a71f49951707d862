"""The side process that renews a worker's lease, since a task that holds the GIL would starve a thread that did.

It renews only while its parent is alive and not stopped, and ends the lease at once when its parent dies. It also
tells Redis what the parent cannot while the GIL is held: that it is stuck, and that it has been told to stop.
It kills a parent that is too stuck to enforce a time limit.
"""

import contextlib
import json
import logging
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time

import psutil
import redis

from funcgraph_dist.attempts import vitals
from funcgraph_dist.attempts.vitals import STUCK_LEASES
from funcgraph_dist.settings import Settings
from funcgraph_dist.storage.redis import commands, connect, library
from funcgraph_dist.storage.redis.command import Command
from funcgraph_dist.storage.redis.keys import Keys
from funcgraph_dist.storage.redis.partition import Partition

logger = logging.getLogger("funcgraph_dist")

_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGQUIT", "SIGHUP")]


class Keeper:
    """Make it on the main thread."""

    def __init__(self, partition: Partition) -> None:
        with tempfile.TemporaryFile() as file:
            file.truncate(vitals.SIZE)
            memory = os.dup(file.fileno())
        self.vitals = vitals.Vitals(memory)
        self.vitals.beat()
        # Python writes each signal's number to this pipe at once, even while a task holds the GIL.
        signals, written = os.pipe()
        os.set_blocking(written, False)
        signal.set_wakeup_fd(written, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        self._shared = memory, signals
        facts = json.dumps([os.getpid(), partition.process_id, *self._shared])
        self._orders = f"{facts}\n{describe(partition.settings)}\n".encode()
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            pass_fds=self._shared,
            env=os.environ | {"PYTHONSAFEPATH": "1"},
        )
        assert self._process.stdin
        with self._process.stdin as pipe:
            pipe.write(self._orders)  # A command line would show the password to other users.

    def revive(self) -> None:
        if (code := self._process.poll()) is not None:
            logger.warning("The process that renews this worker's lease ended with %s. Starting another.", code)
            self._start()


def describe(settings: Settings) -> str:
    try:
        return json.dumps(vars(settings) | {"encryption_keys": ()}, default=os.fspath)
    except TypeError:
        raise ValueError(
            "A worker shares its redis_options with the process that renews its lease, so they cannot hold objects. "
            "Give configure() only strings, numbers, booleans and paths."
        ) from None


class _Keeping:
    """The keeper's own side."""

    def __init__(self) -> None:
        self._pid, self._process_id, memory, self._signals = json.loads(sys.stdin.readline())
        chosen = Settings(**json.loads(sys.stdin.readline()))
        self._lease, self._keys = chosen.lease_seconds, Keys(chosen.namespace)
        self._vitals = vitals.Vitals(memory)
        timeout = max(1, self._lease / 5)
        self._pool = connect.new_pool(chosen, socket_timeout=timeout, socket_connect_timeout=timeout)
        self._is_stopping = False
        self._late_since: float | None = None

    def run(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self._pid)
            # The pipe closes when the parent dies, unless children that it forked still hold it.
            while os.getppid() == self._pid:
                if parent.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    self._late_since = None
                elif self._has_missed_time_limit():
                    logger.error("This worker is stuck past a task's time limit, so it is being killed.")
                    parent.kill()
                    break
                else:
                    self._renew()
                if select.select([self._signals], [], [], self._lease / 5)[0]:
                    if not (numbers := os.read(self._signals, 4096)):
                        break
                    self._is_stopping |= any(number in _STOP_SIGNALS for number in numbers)
        self._send(commands.report_death())

    def _has_missed_time_limit(self) -> bool:
        """The worker has a lease's grace, counted from when it is seen to be late, since both may have been frozen."""
        now, deadline = time.monotonic(), self._vitals.deadline()
        self._late_since = (self._late_since or now) if deadline and now > deadline else None
        return self._late_since is not None and now - self._late_since > self._lease

    def _renew(self) -> None:
        is_stuck = self._vitals.silent_for() > STUCK_LEASES * self._lease
        self._send(commands.keep_alive(is_stuck=is_stuck, unbegun=self._claim_unbegun() if is_stuck else ()))

    def _claim_unbegun(self) -> list[str]:
        held: dict[bytes, bytes] = {}
        with contextlib.suppress(redis.RedisError):
            held = redis.Redis(connection_pool=self._pool).hgetall(self._keys("held", self._process_id))  # type: ignore[assignment]
        fences = {
            int(found[1]): fence.decode() for fence, entry in held.items() if (found := re.match(rb"r(\d+)", entry))
        }
        return [fences[grant] for grant in self._vitals.claim(fences)]

    def _send(self, command: Command[None]) -> None:
        both = [commands.mark_stopping(), command] if self._is_stopping else [command]
        batch = [self._process_id, 0, 0, "", *library.flatten(both)]
        with contextlib.suppress(redis.RedisError):
            connection = self._pool.get_connection()
            try:
                connect.exchange(connection, lambda: library.run(connection, self._keys.prefix, batch))
            finally:
                self._pool.release(connection)


if __name__ == "__main__":
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)  # The whole group gets it, yet the worker still has tasks to finish.
    _Keeping().run()
