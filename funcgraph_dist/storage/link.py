"""This process's link to Redis: one thread that writes, one that listens, and a few connections for reads."""

import atexit
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import redis

from funcgraph_dist import settings, waiting
from funcgraph_dist.errors import SerializationError, StorageError
from funcgraph_dist.storage import connect, refusals, script
from funcgraph_dist.storage.keys import Keys
from funcgraph_dist.storage.lines import Command, Lines
from funcgraph_dist.storage.outbox import LAST, Op, Outbox
from funcgraph_dist.storage.upload import Uploader

T = TypeVar("T")
logger = logging.getLogger("funcgraph_dist")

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
        self.on_close: list[Callable[[], None]] = []  # `outbox.why_closed` says why
        self.on_failure: list[Callable[[], None]] = []  # one of its threads died, and it has been closed
        self.on_refused: list[Callable[[str, Exception], None]] = []  # a write under this fence can never be made
        self._has_failed = False
        self._refused = False  # whether the latest batch was
        self.cursor = b"0-0"  # the last inbox entry that has been handled
        self._parts: dict[Any, Any] = {}
        self._parts_lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._period = min(1.0, chosen.lease_seconds / 5)
        self._lines = Lines(chosen, self._period)
        self._patience = connect.Patience(chosen)
        self._uploader = Uploader(chosen, self._lines, self._patience)
        if chosen.embedded:
            self.on_tick.append(self._free_expired_keys)
        else:
            connect.check_server(chosen)
        self._register()
        self.outbox = Outbox(self._apply, self._period, lambda: _notify(self.on_tick), self._give_up)
        self.send = self.outbox.send
        threading.Thread(target=self._write, name="funcgraph-outbox", daemon=True).start()
        threading.Thread(target=self._listen, name="funcgraph-listener", daemon=True).start()

    def _register(self) -> None:
        """The first batch. It upgrades what an older release stored, once that release's processes have gone."""
        header = self._header()
        for tries in itertools.count():
            try:
                self._lines.writer.exchange(lambda connection: script.run(connection, self.keys.prefix, header))
                return
            except redis.RedisError as error:
                if not str(error).startswith("OLDER"):
                    raise connect.unusable(self.settings, error) from None
            if tries % 150 == 0:
                logger.warning(
                    "Processes of an older funcgraph_dist are using the namespace %r, and cannot share it with this "
                    "version. Waiting for them to stop.",
                    self.settings.namespace,
                )
            time.sleep(0.1)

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

    def read(self, *commands: Command) -> list[Any]:
        """The primary's raw replies to read-only commands, from one round trip. It waits while Redis is away."""
        if self._has_failed:
            raise StorageError(self.outbox.why_closed)
        return waiting.off_loop(lambda: self._patience(lambda: self._lines.read(commands)))

    def close(self) -> None:
        if self.outbox.closed:
            return
        _notify(self.on_close)
        waiting.wait(self.outbox.request(LAST), 2)
        self._shut()

    def _shut(self) -> None:
        self.outbox.closed = self._patience.exhausted = True
        self._lines.close()

    def _fail(self, error: BaseException, close: Callable[[], None]) -> None:
        """Without either of its threads a link would leave its callers waiting for ever, so they are all told."""
        global _current
        if self.outbox.closed or self._has_failed:
            return
        name = threading.current_thread().name
        self.outbox.why_closed = (
            f"The connection to Redis was closed, because its thread {name} died of {error!r}. "
            "The next use opens a new one: invoke the thread with None to carry on."
        )
        logger.error("%s", self.outbox.why_closed, exc_info=error)
        self._has_failed = True
        if _current is self:
            _current = None
        close()
        _notify(self.on_failure)

    def _close_unsent(self) -> None:
        _notify(self.on_close)
        self._shut()
        self.outbox.end()

    def _free_expired_keys(self) -> None:
        """fakeredis frees a key only when a command looks at it, and this one looks at all that have expired."""
        self.read(("DBSIZE",))

    def _header(self) -> list[Any]:
        ms, _, sequence = self.cursor.partition(b"-")
        unread = b"%b-%d" % (ms, int(sequence) + 1)
        return [self.id, next(self._numbers), int(self.settings.lease_seconds * 1000), unread]

    def _write(self) -> None:
        try:
            self.outbox.run()
        except BaseException as error:
            self._fail(error, self._close_unsent)
        finally:
            self.outbox.end()
            self._lines.writer.close()

    def _apply(self, verbs: list[Any], size: int) -> list[Any]:
        was_refused, self._refused = self._refused, True
        reply = self._uploader.send(self._header(), verbs, size)
        self._refused = False
        if reply[1]:
            if not (was_refused and reply[1] == b"gap"):  # that gap has been reported, and is no loss of Redis's
                logger.warning(_FORGOTTEN[reply[1]])
            _notify(self.on_forgotten)
        return reply

    def _give_up(self, ops: list[Op], cause: str) -> list[Op]:
        # As for any value that cannot be stored. A `StorageError` would also stop the callers above it.
        error = SerializationError(f"A value could not be stored. {cause}")
        fences = {fence for op in ops if (fence := refusals.fence_of(op))}
        for fence in fences:
            _notify(self.on_refused, fence, error)
        return [refusals.give_up(fence, self.id, error) for fence in fences]

    def _listen(self) -> None:
        command = "XREAD", "COUNT", 1000, "BLOCK", int(self._period * 1000), "STREAMS", self.keys("inbox", self.id)
        try:
            while not self.outbox.closed:
                (streams,) = self._patience(lambda: self._lines.listener.ask((*command, self.cursor)))
                for _, entries in streams or ():
                    self._handle(entries)
                _notify(self.on_listen)
        except BaseException as error:
            self._fail(error, self.close)
        finally:
            self._lines.listener.close()

    def _handle(self, entries: list[Any]) -> None:
        for entry_id, (kind, *fields) in entries:
            try:
                self.handlers[kind](*fields)
            except Exception:
                logger.exception("Set aside a message of kind %r that could not be handled.", kind[:40])
            self.cursor = entry_id


def _notify(callbacks: list[Callable[..., None]], *arguments: object) -> None:
    for callback in list(callbacks):
        try:
            callback(*arguments)
        except Exception:
            logger.exception("A background step failed.")


_current: Link | None = None
_locks: dict[str, threading.Lock] = {}  # made at first use, since gevent may patch threading after the import


def current() -> Link:
    """This process's link, opened at first use, on a thread where Ctrl-C cannot leave it half made."""
    return _current or waiting.result(waiting.in_thread(_open, "funcgraph-open"))


def _open() -> Link:
    global _current
    with _locks.setdefault("open", threading.Lock()):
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
    global _current
    _current = None
    _locks.clear()


atexit.register(close)
settings.on_change.append(close)
waiting.after_fork(_forget_parents)
