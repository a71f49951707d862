"""This process's connection to one partition of a namespace: a whole copy of the keys, on one Redis primary.

One thread writes, one listens to the process's inbox, and a few connections read. A partition knows nothing of those
who use it: they subscribe to its messages and its moments.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import redis

from funcgraph_dist import async_bridge
from funcgraph_dist.errors import SerializationError, StorageError
from funcgraph_dist.settings import Settings
from funcgraph_dist.storage.encryption import NO_KEYS, cipher_for
from funcgraph_dist.storage.redis import connect, library, messages
from funcgraph_dist.storage.redis.command import Argument, Command, Reply
from funcgraph_dist.storage.redis.connections import Connections, Read
from funcgraph_dist.storage.redis.keys import Keys
from funcgraph_dist.storage.redis.news import NewsWaiters
from funcgraph_dist.storage.redis.outbox import LAST, BatchReply, Outbox
from funcgraph_dist.storage.redis.upload import Uploader

T = TypeVar("T")
M = TypeVar("M", bound=messages.Message)
logger = logging.getLogger("funcgraph_dist")

_FORGOTTEN = {
    b"new": "Redis has forgotten this process: its lease lapsed, or Redis lost its data. Rejoining.",
    b"gap": "Redis has lost this process's latest writes, as in a crash or a failover. Checking what is left.",
}


class Partition:
    def __init__(self, settings: Settings, process_id: str) -> None:
        self.settings = settings
        self.process_id = process_id
        self.keys = Keys(settings.namespace)
        self.news = NewsWaiters()
        self.cursor = b"0-0"  # This is the last entry of the inbox that has been handled.
        self.has_failed = False
        self.cipher = NO_KEYS
        # These are called about once a second, on the writing thread.
        self.on_tick: list[Callable[[], None]] = []
        # These are called when the listener has handled what it read, which may be nothing.
        self.on_listen: list[Callable[[], None]] = []
        # These are called when Redis has reaped this process, or has lost some of its writes.
        self.on_forgotten: list[Callable[[], None]] = [self.news.wake_all]
        # These are called with the fence of an author whose write Redis will never take, and give what to send for it.
        self.on_refused: list[Callable[[str, SerializationError], Command[object]]] = []
        # The first are called as the partition is closed, and the second after that if one of its threads has died.
        self.on_close: list[Callable[[], None]] = []
        self.on_failure: list[Callable[[], None]] = []
        self._handlers: dict[type, Callable[[Any], None]] = {}
        self._last_batch_was_refused = False
        self._batch_numbers = itertools.count(1)
        self._period = min(1.0, settings.lease_seconds / 5)
        self._connections = Connections(settings, self._period)
        self._patience = connect.Patience(settings)
        self._uploader = Uploader(settings, self._connections, self._patience)
        self.subscribe(messages.News, lambda news: self.news.wake(news.run_id))
        self.subscribe(messages.Mark, lambda _: None)
        if settings.embedded:
            self.on_tick.append(self._free_expired_keys)
        else:
            connect.check_server(settings)
        self._register()
        self.outbox = Outbox(self, self._period)
        self.send = self.outbox.send
        threading.Thread(target=self._write, name="funcgraph-outbox", daemon=True).start()
        threading.Thread(target=self._listen, name="funcgraph-listener", daemon=True).start()

    def subscribe(self, kind: type[M], handler: Callable[[M], None]) -> None:
        """The handler runs on the listener's thread, so it must neither wait nor run the user's code."""
        self._handlers[kind] = handler

    def ask(self, command: Command[T], *more: Command[object]) -> T:
        """Apply the commands in one batch, and return the reply of the first."""
        return command.parse(async_bridge.result(self.outbox.request(command, *more)))

    def ask_later(self, command: Command[T], *more: Command[object]) -> Future[T]:
        parsed: Future[T] = async_bridge.Promise()

        def parse(reply: Future[Reply]) -> None:
            async_bridge.fill(parsed, lambda: command.parse(reply.result()))

        self.outbox.request(command, *more).add_done_callback(parse)
        return parsed

    def flush(self) -> None:
        """Wait until Redis has all that this process has sent."""
        async_bridge.result(self.outbox.request())

    def read(self, *reads: Read) -> list[Any]:
        """The primary's raw replies to read-only Redis commands, from one round trip. It waits while Redis is away."""
        if self.has_failed:
            raise StorageError(self.outbox.why_closed)
        return async_bridge.off_loop(lambda: self._patience(lambda: self._connections.read(reads)))

    def close(self) -> None:
        if self.outbox.closed:
            return
        _notify(self.on_close)
        async_bridge.wait(self.outbox.request(LAST), 2)
        self._shut()

    # The outbox calls the next three, on its own thread.

    def apply(self, batch: Sequence[Command[object]], size: int) -> BatchReply:
        follows_refusal = self._last_batch_was_refused
        self._last_batch_was_refused = True
        timer_ms, forgotten, *replies = self._uploader.send(
            self._header(next(self._batch_numbers)), library.flatten(batch), size
        )
        self._last_batch_was_refused = False
        if forgotten:
            # The gap after a refused batch has been reported already, and is no loss of Redis's.
            if not (follows_refusal and forgotten == b"gap"):
                logger.warning(_FORGOTTEN[forgotten])
            _notify(self.on_forgotten)
        return BatchReply(library.split_replies(replies), None if timer_ms == b"" else int(timer_ms) / 1000)

    def before_tick(self) -> None:
        _notify(self.on_tick)

    def give_up(self, refused: Sequence[Command[object]], cause: str) -> list[Command[object]]:
        # This is the error for any value that cannot be stored. A `StorageError` would stop the callers above it too.
        error = SerializationError(f"A value could not be stored. {cause}")
        fences = {command.fence for command in refused if command.fence}
        return [ending(fence, error) for fence in fences for ending in self.on_refused]

    def _register(self) -> None:
        """The first batch. It upgrades what an older release stored, once that release's processes have gone."""
        number = next(self._batch_numbers)

        def join(connection: Any) -> None:
            connection.send_command("GET", self.keys("digest_key"))
            self.cipher = cipher_for(self.settings.encryption_keys, self.settings.namespace, connection.read_response())
            library.run(connection, self.keys.prefix, self._header(number))

        for tries in itertools.count():
            try:
                return self._connections.writer.exchange(join)
            except redis.RedisError as error:
                if connect.is_turned_away(error):  # Another process has just made the digest key.
                    continue
                if not str(error).startswith("OLDER"):
                    raise connect.unusable(self.settings, error) from None
                older = str(error).removeprefix("OLDER ")
            if tries % 150 == 0:
                logger.warning(
                    "Processes of an older funcgraph_dist are using the namespace %r, and cannot share it with this "
                    "version. Waiting for them to stop: %s.",
                    self.settings.namespace,
                    older,
                )
            time.sleep(0.1)

    def _header(self, number: int) -> list[Argument]:
        ms, _, sequence = self.cursor.partition(b"-")
        unread = b"%b-%d" % (ms, int(sequence) + 1)
        terms = b"%d %b" % (self.settings.lease_seconds * 1000, self.cipher.stored_key)
        return [self.process_id, number, terms, unread]

    def _free_expired_keys(self) -> None:
        """fakeredis frees a key only when a command looks at it, and this one looks at all that have expired."""
        self.read(("DBSIZE",))

    def _write(self) -> None:
        try:
            self.outbox.run()
        except BaseException as error:
            self._fail(error, self._close_unsent)
        finally:
            self.outbox.end()
            self._connections.writer.close()

    def _listen(self) -> None:
        inbox = self.keys("inbox", self.process_id)
        xread = "XREAD", "COUNT", 1000, "BLOCK", int(self._period * 1000), "STREAMS", inbox
        try:
            while not self.outbox.closed:
                (streams,) = self._patience(lambda: self._connections.listener.ask((*xread, self.cursor)))
                for _, entries in streams or ():
                    self._handle(entries)
                _notify(self.on_listen)
        except BaseException as error:
            self._fail(error, self.close)
        finally:
            self._connections.listener.close()

    def _handle(self, entries: list[tuple[bytes, list[bytes]]]) -> None:
        for entry_id, fields in entries:
            try:
                message = messages.parse(*fields)
                self._handlers[type(message)](message)
            except Exception:
                logger.exception("Set aside a message of kind %r that could not be handled.", fields[0][:40])
            self.cursor = entry_id

    def _fail(self, error: BaseException, close: Callable[[], None]) -> None:
        """Without either of its threads a partition would leave its callers waiting for ever, so they are all told."""
        if self.outbox.closed or self.has_failed:
            return
        name = threading.current_thread().name
        self.outbox.why_closed = (
            f"The connection to Redis was closed, because its thread {name} died of {error!r}. "
            "The next use opens a new one: invoke the thread with None to carry on."
        )
        if isinstance(error, connect.TurnedAwayError):
            self.outbox.why_closed = str(error)
        logger.error("%s", self.outbox.why_closed, exc_info=error)
        self.has_failed = True
        close()
        _notify(self.on_failure)

    def _close_unsent(self) -> None:
        _notify(self.on_close)
        self._shut()
        self.outbox.end()

    def _shut(self) -> None:
        self.outbox.closed = self._patience.exhausted = True
        self._connections.close()


def _notify(callbacks: list[Callable[[], None]]) -> None:
    for callback in list(callbacks):
        try:
            callback()
        except Exception:
            logger.exception("A background step failed.")
