"""A partition's connections. When one fails, all are replaced, since the others are likely to be as bad."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import hiredis
import redis

from funcgraph_dist.settings import Settings
from funcgraph_dist.storage.redis import connect
from funcgraph_dist.storage.redis.keys import Keys

T = TypeVar("T")
Read: TypeAlias = Sequence[Any]

_READERS = 8


class Connections:
    def __init__(self, settings: Settings, block_seconds: float) -> None:
        self.pool = connect.new_pool(settings)
        self.failures = 0
        self.closed = False
        self.timeout = max(1.0, settings.lease_seconds / 2)
        self.timeout = min(self.timeout, self.pool.connection_kwargs.get("socket_timeout") or self.timeout)
        # This write changes nothing. A full primary takes it, and one that has been demoted refuses it.
        self._probes = [] if settings.embedded else [("DEL", Keys(settings.namespace)("probe"))]
        self.writer = Connection(self, self.timeout)
        # It needs the probe only once: after a demotion the writer's next tick fails, and so replaces it.
        self.listener = Connection(self, self.timeout + block_seconds, self._probes)
        self._readers = [Connection(self, self.timeout) for _ in range(_READERS)]
        self._turns = itertools.cycle(self._readers)

    def read(self, commands: Sequence[Read]) -> list[Any]:
        """The replies of a server that was the primary when it gave them."""
        line = next((each for each in self._readers if not each.lock.locked()), None) or next(self._turns)
        return line.ask(*self._probes, *commands)[len(self._probes) :]

    def close(self) -> None:
        self.closed = True
        for line in (self.writer, self.listener, *self._readers):
            if not line.lock.locked():  # Each of the others is closed by the thread that uses it.
                line.close()


class Connection:
    """One connection, opened when it is needed, and never used again after an exchange that did not end well."""

    def __init__(self, connections: Connections, timeout: float, greeting: Sequence[Read] = ()) -> None:
        self.lock = threading.Lock()  # Ctrl-C can leave a semaphore or a condition held, but not a plain lock
        self._connections = connections
        self._greeting = greeting
        self._usual = self._timeout = timeout
        self._connection: Any = None
        self._opened_with = (0, timeout)

    def ask(self, *commands: Read) -> list[Any]:
        return self.exchange(lambda connection: _ask(connection, commands))

    def exchange(self, action: Callable[[Any], T]) -> T:
        with self.lock:
            # It is put back only at the end, so whatever breaks in, no later caller can get this one's reply.
            connection, self._connection = self._connection, None
            try:
                if connection and self._opened_with != (self._connections.failures, self._timeout):
                    connection.disconnect()
                    connection = None
                greeting = () if connection else self._greeting
                connection = connection or self._new_connection()
                result = connect.exchange(connection, lambda: self._timed(connection, greeting, action))
            except redis.RedisError:
                self._connections.failures += 1
                raise
            self._connection = connection
        if self._connections.closed:
            self.close()
        return result

    def close(self) -> None:
        with self.lock:
            connection, self._connection = self._connection, None
        if connection:
            connection.disconnect()

    def _new_connection(self) -> Any:
        pool, self._opened_with = self._connections.pool, (self._connections.failures, self._timeout)
        return pool.connection_class(**pool.connection_kwargs | {"socket_timeout": self._timeout})

    def _timed(self, connection: Any, greeting: Sequence[Read], action: Callable[[Any], T]) -> T:
        """A server that lets us in and then is late may only be slow, so it gets twice as long each time."""
        start = time.monotonic()
        try:
            if greeting:
                _ask(connection, greeting)
            result = action(connection)
        except redis.TimeoutError:
            self._timeout *= 2
            raise
        if time.monotonic() - start < self._usual:
            self._timeout = self._usual
        return result


def _ask(connection: Any, commands: Sequence[Read]) -> list[Any]:
    connection.send_packed_command([b"".join(hiredis.pack_command(tuple(command)) for command in commands)])
    return [connection.read_response() for _ in commands]
