"""Looking at Redis without taking part in the fleet.

A `Reader` writes nothing and holds no lease, and it fails at once when Redis is away, where a link would wait.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import redis

from funcgraph_dist import settings
from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage import connect
from funcgraph_dist.storage.keys import Keys

Command = Sequence[Any]
_PAGE = 2000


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
        self._client = redis.Redis.from_pool(connect.new_pool(self.settings, socket_timeout=5))

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        try:
            yield self._client
        except redis.RedisError as error:
            raise connect.unusable(self.settings, error) from None

    def ask(self, *commands: Command) -> list[Any]:
        """The replies to the commands, from one round trip."""
        with self.client() as client:
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            replies: list[Any] = pipeline.execute()
        return replies

    def fields(self, key: str, names: Sequence[str]) -> list[bytes | None]:
        """Fields of a hash, a page at a time, so that a large run never holds Redis up for long."""
        with self.client() as client:
            return [value for at in range(0, len(names), _PAGE) for value in client.hmget(key, names[at : at + _PAGE])]

    def close(self) -> None:
        self._client.close()
