"""This process's link to Redis: one thread that writes, one that listens, and a few connections for reads."""

import atexit
import itertools
import logging
import os
import secrets
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import redis

from funcgraph_dist import settings, waiting
from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage import connect, script
from funcgraph_dist.storage.keys import Keys
from funcgraph_dist.storage.outbox import LAST, Op, Outbox

T = TypeVar("T")
logger = logging.getLogger("funcgraph_dist")

_READ_CONNECTIONS = 8
_FORGOTTEN = {
    b"new": "Redis has forgotten this process: its lease lapsed, or Redis lost its data. Rejoining.",
    b"gap": "Redis has lost this process's latest writes, as in a crash or a failover. Checking what is left.",
}


class Link:
    def __init__(self, chosen: settings.Settings) -> None:
        self.settings = chosen
        self.id = secrets.token_hex(6)
        self.keys = Keys(chosen.namespace)
        # By kind of message; they run on the listener's thread. A mark only moves the cursor.
        self.handlers: dict[bytes, Callable[..., None]] = {b"mark": lambda *_: None}
        self.on_tick: list[Callable[[], None]] = []
        self.on_listen: list[Callable[[], None]] = []  # the listener has handled what it read, which may be nothing
        self.on_forgotten: list[Callable[[], None]] = []  # Redis reaped this process, or lost some of its writes
        self.on_close: list[Callable[[], None]] = []
        self.cursor = b"0-0"  # the last inbox entry that has been handled
        self._parts: dict[Any, Any] = {}
        self._parts_lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._pool = connect.new_pool(chosen)
        self._client = redis.Redis(connection_pool=self._pool)
        self._readers = threading.BoundedSemaphore(_READ_CONNECTIONS)
        self._patience = connect.Patience(chosen)
        if not chosen.embedded:
            connect.check_server(chosen)
        try:
            self._writer = self._pool.get_connection()
            script.run(self._writer, self.keys.prefix, self._header())
        except redis.RedisError as error:
            raise connect.unusable(chosen, error) from None
        self._period = min(1.0, chosen.lease_seconds / 5)
        self.outbox = Outbox(self._apply, self._period, lambda: _notify(self.on_tick), self._writer.disconnect)
        self.send = self.outbox.send
        threading.Thread(target=self._listen, name="funcgraph-listener", daemon=True).start()

    def part(self, kind: "Callable[[Link], T]") -> T:
        """The one `kind(link)` of this link. State kept this way starts afresh after a fork."""
        if (found := self._parts.get(kind)) is None:
            with self._parts_lock:
                if (found := self._parts.get(kind)) is None:
                    found = self._parts[kind] = kind(self)
        return found

    def request(self, *ops: Op) -> list[bytes]:
        """Apply verbs in one batch and return the first one's reply. With none, wait for what was sent before."""
        return waiting.result(self.outbox.request(*ops))

    def read(self, commands: Callable[[Any], T]) -> T:
        """Run read-only commands on a redis-py client, again and again if Redis is away."""

        def attempt() -> T:
            with self._readers:
                return commands(self._client)

        return waiting.off_loop(lambda: self._patience(attempt))

    def close(self) -> None:
        if self.outbox.closed:
            return
        _notify(self.on_close)
        waiting.wait(self.outbox.request(LAST), 2)
        self.outbox.closed = self._patience.exhausted = True
        self._pool.disconnect(inuse_connections=False)  # each of the others is closed by the thread that uses it

    def _header(self) -> list[Any]:
        time, _, sequence = self.cursor.partition(b"-")
        unread = b"%b-%d" % (time, int(sequence) + 1)
        return [self.id, next(self._numbers), int(self.settings.lease_seconds * 1000), unread]

    def _apply(self, arguments: list[Any]) -> list[Any]:
        batch = self._header() + arguments

        def attempt() -> list[Any]:
            return connect.exchange(self._writer, lambda: script.run(self._writer, self.keys.prefix, batch))

        reply = self._patience(attempt)
        if reply[1]:
            logger.warning(_FORGOTTEN[reply[1]])
            _notify(self.on_forgotten)
        return reply

    def _listen(self) -> None:
        inbox, block = self.keys("inbox", self.id), int(self._period * 1000)
        try:
            connection = self._patience(self._pool.get_connection)

            def receive() -> Any:
                connection.send_command("XREAD", "COUNT", 1000, "BLOCK", block, "STREAMS", inbox, self.cursor)
                return connection.read_response()

            while not self.outbox.closed:
                for _, entries in self._patience(lambda: connect.exchange(connection, receive)) or ():
                    self._handle(entries)
                _notify(self.on_listen)
            connection.disconnect()
        except StorageError:
            if not self.outbox.closed:
                raise

    def _handle(self, entries: list[Any]) -> None:
        for entry_id, (kind, *fields) in entries:
            try:
                self.handlers[kind](*fields)
            except Exception:
                logger.exception("Set aside a message of kind %r that could not be handled.", kind[:40])
            self.cursor = entry_id


def _notify(callbacks: list[Callable[[], None]]) -> None:
    for callback in list(callbacks):
        try:
            callback()
        except Exception:
            logger.exception("A background step failed.")


_current: Link | None = None
_lock = threading.Lock()


def current() -> Link:
    """This process's link, opened at first use."""
    return _current or waiting.off_loop(_open)


def _open() -> Link:
    global _current
    with _lock:
        if _current is None:
            _current = Link(settings.current())
            if _current.settings.embedded:
                logger.warning(
                    "funcgraph_dist is running embedded: tasks and data stay in this process. "
                    "Set FUNCGRAPH_REDIS_URL to use Redis and workers."
                )
        return _current


def close() -> None:
    global _current
    link, _current = _current, None
    if link:
        link.close()


def _forget_parents() -> None:
    global _current, _lock
    _current, _lock = None, threading.Lock()


atexit.register(close)
settings.on_change.append(close)
os.register_at_fork(after_in_child=_forget_parents)
