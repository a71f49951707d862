"""Looking at Redis without taking part in the fleet.

A `Reader` writes nothing and holds no lease, and it fails at once when Redis is away, where a partition would wait.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import redis

from funcgraph_dist import settings
from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage.encryption import NO_KEYS, Cipher, cipher_for
from funcgraph_dist.storage.redis import connect
from funcgraph_dist.storage.redis.connections import Read
from funcgraph_dist.storage.redis.keys import Keys

_PAGE = 2000
_CIPHER_SECONDS = 5


class Reader:
    """One is enough for a process: threads may share it."""

    def __init__(self) -> None:
        self.settings = settings.current()
        if self.settings.embedded:
            raise StorageError(
                "There is no Redis to look at: embedded data never leaves its process. "
                "Set FUNCGRAPH_REDIS_URL, as in redis://localhost:6379/0, or start one with `funcgraph dev`."
            )
        self.keys = Keys(self.settings.namespace)
        self._cipher, self._cipher_until = NO_KEYS, -math.inf
        self._client = redis.Redis.from_pool(connect.new_pool(self.settings, socket_timeout=5))

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        try:
            yield self._client
        except redis.RedisError as error:
            raise connect.unusable(self.settings, error) from None

    def ask(self, *commands: Read) -> list[Any]:
        """The replies to the commands, from one round trip."""
        with self.client() as client:
            server, *replies = _ask(client, commands)
            # A primary that was demoted keeps its connections. If a new one also finds a replica, the URL names it.
            if isinstance(server, dict) and server.get("role") == "slave":
                client.connection_pool.disconnect(inuse_connections=False)
                _, *replies = _ask(client, commands)
            if errors := [each for each in replies if isinstance(each, redis.RedisError)]:
                raise errors[0]
        return replies

    def fields(self, key: str, names: Sequence[str]) -> list[bytes | None]:
        """Fields of a hash, a page at a time, so that a large run never holds Redis up for long."""
        pages = (names[at : at + _PAGE] for at in range(0, len(names), _PAGE))
        return [value for page in pages for value in self.ask(("HMGET", key, *page))[0]]

    def cipher(self) -> Cipher:
        """Without keys, a reader still sees names, times and whatever was stored before the namespace had any."""
        # It is looked up again now and then, since a dashboard outlives a Redis that loses its data.
        if (keys := self.settings.encryption_keys) and time.monotonic() > self._cipher_until:
            (stored_key,) = self.ask(("GET", self.keys("digest_key")))
            if stored_key:
                self._cipher = cipher_for(keys, self.settings.namespace, stored_key)
                self._cipher_until = time.monotonic() + _CIPHER_SECONDS
        return self._cipher

    def close(self) -> None:
        self._client.close()


def _ask(client: Any, commands: Sequence[Read]) -> list[Any]:
    """The server's role comes first. It is an error for a login that may not use INFO, which need stop nothing."""
    pipeline = client.pipeline(transaction=False)
    for command in (("INFO", "replication"), *commands):
        pipeline.execute_command(*command)
    replies: list[Any] = pipeline.execute(raise_on_error=False)
    return replies
