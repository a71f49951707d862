"""kombu's Redis transport, on our connections and inside our namespace.

It carries control messages, events and ordinary Celery tasks. Jobs of ours do not wait in its lists: the admission
script appends each to the stream of the worker that it has chosen.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from queue import Empty
from typing import Any

import redis
from kombu.transport import redis as stock

from funcgraph_dist import settings
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.redis import commands, connect
from funcgraph_dist.storage.redis.keys import Keys

logger = logging.getLogger("funcgraph_dist")

_REPLY_MS = 60_000


def key_prefix() -> str:
    return Keys(settings.current().namespace)("celery", "")


@contextlib.contextmanager
def _pausing_if_full() -> Iterator[None]:
    """A worker writes as it joins. Since the connection works, Celery would try again at once and flood the log."""
    try:
        yield
    except redis.OutOfMemoryError:
        time.sleep(1)
        raise


class Channel(stock.Channel):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.global_keyprefix = key_prefix()
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _get_pool(self, asynchronous: bool = False) -> redis.ConnectionPool:
        pool = connect.new_pool(settings.current(), health_check_interval=self.health_check_interval)
        self.keyprefix_fanout: str = self.keyprefix_fanout.format(db=pool.connection_kwargs.get("db", 0))
        if asynchronous:  # The event loop must stop polling a socket before it is closed.
            channel, base = self, pool.connection_class

            class Connection(base):  # type: ignore[misc, valid-type]
                def disconnect(self, *args: Any, **kwargs: Any) -> None:
                    super().disconnect(*args, **kwargs)
                    if channel._registered:
                        channel._on_connection_disconnect(self)  # type: ignore[no-untyped-call]

            pool.connection_class = Connection
        return pool

    def _brpop_read(self, **options: Any) -> Any:
        try:
            return super()._brpop_read(**options)  # type: ignore[no-untyped-call]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            logger.error("Dropped a queue entry that is not a Celery message: %r", error)
            raise Empty from None

    def _queue_bind(self, *args: Any) -> None:
        with _pausing_if_full():
            super()._queue_bind(*args)  # type: ignore[no-untyped-call]

    def _put(self, queue: str, message: Any, **options: Any) -> None:
        super()._put(queue, message, **options)  # type: ignore[no-untyped-call]
        if queue.endswith(".reply.celery.pidbox"):  # whoever asked may have died, and only it knows the queue's expiry
            with self.conn_or_acquire() as client:
                client.execute_command("PEXPIRE", queue, _REPLY_MS)

    def _delete(self, *args: Any, **kwargs: Any) -> None:
        try:
            super()._delete(*args, **kwargs)  # type: ignore[no-untyped-call]
        except redis.ConnectionError:
            if not self._closing:  # A channel that is closed because Redis is away must still close its sockets.
                raise

    def _purge(self, queue: str) -> int:
        total = int(super()._purge(queue))  # type: ignore[no-untyped-call]
        page: int | None = 0
        while page is not None:
            purged = namespace.current().home.ask(commands.purge_queue(queue=queue, page=page))
            total, page = total + purged.count, purged.next_page
        return total


class Transport(stock.Transport):
    Channel = Channel
    connection_errors = (*stock.Transport.connection_errors, redis.ReadOnlyError)  # A demoted primary raises it.
    can_parse_url = True  # This makes Celery's banner and logs ask `as_uri` where the broker is.

    def register_with_event_loop(self, *args: Any) -> None:
        with _pausing_if_full():
            super().register_with_event_loop(*args)  # type: ignore[no-untyped-call]

    def as_uri(self, *_: Any, **__: Any) -> str:
        return connect.address(settings.current())
