"""The namespace that this process has joined. It opens at first use, and again after a fork or `configure()`."""

import atexit
import logging
import secrets
import threading

from funcgraph_dist import async_bridge, settings
from funcgraph_dist.storage.blobs import objects
from funcgraph_dist.storage.leased_key_spaces import LeasedKeySpaces
from funcgraph_dist.storage.redis.partition import Partition

logger = logging.getLogger("funcgraph_dist")


class Namespace:
    """It has one partition so far. Ask it for the one that holds a thread or a run, and hand that on."""

    def __init__(self, chosen: settings.Settings) -> None:
        self.settings = chosen
        self.home = Partition(chosen, process_id=secrets.token_hex(6))  # This holds all that belongs to no thread.
        try:
            objects.join(self.home)
        except BaseException:
            self.home.close()
            raise
        self.leased_key_spaces = LeasedKeySpaces(self.home)

    def partition_of(self, thread: str) -> Partition:
        return self.home

    def partition_of_run(self, run_id: str) -> Partition:
        return self.home

    @property
    def has_failed(self) -> bool:
        return self.home.has_failed

    def close(self) -> None:
        self.home.close()


_current: Namespace | None = None
_locks: dict[str, threading.Lock] = {}  # The lock is made late, since gevent may patch threading after the import.


def current() -> Namespace:
    """It is opened on a thread of its own, where Ctrl-C cannot leave it half made."""
    if (opened := _current) and not opened.has_failed:
        return opened
    return async_bridge.result(async_bridge.in_thread(_open, "funcgraph-open"))


def _open() -> Namespace:
    global _current
    with _locks.setdefault("open", threading.Lock()):
        if _current is None or _current.has_failed:
            _current = Namespace(settings.current())
            if _current.settings.embedded:
                logger.warning(
                    "funcgraph_dist is running embedded: tasks and data stay in this process. "
                    "Set FUNCGRAPH_REDIS_URL to use Redis and workers."
                )
        return _current


def close() -> None:
    global _current
    opened, _current = _current, None
    if opened:
        opened.close()


def _forget_parents() -> None:
    global _current
    _current = None
    _locks.clear()


atexit.register(close)
settings.on_change.append(close)
async_bridge.after_fork(_forget_parents)
