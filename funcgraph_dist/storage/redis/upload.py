"""Getting a batch of any size to Redis, over a slow partition or through a host that caps requests.

A batch first goes whole, which is the fastest. If that takes too long or is refused, it is staged in pieces that each
renew the sender's lease, and one small call joins and applies them.
"""

import math
import time
from collections.abc import Sequence
from typing import Any

import redis

from funcgraph_dist.settings import Settings
from funcgraph_dist.storage.redis import connect, library
from funcgraph_dist.storage.redis.connections import Connections
from funcgraph_dist.storage.redis.keys import Keys

_SMALLEST_PIECE, _LARGEST_PIECE = 2**16, 2**20
_CAUTIOUS_SECONDS = 600
_BYTES_PER_ARGUMENT = 8  # The protocol adds about this much.


class Uploader:
    def __init__(self, settings: Settings, connections: Connections, patience: connect.Patience) -> None:
        self._prefix = Keys(settings.namespace).prefix
        self._connections = connections
        self._patience = patience
        self._seconds = None if settings.embedded else connections.timeout  # A whole batch gets this long.
        self._piece = _LARGEST_PIECE
        self._cautious_until = -math.inf
        self._in_flight = 0  # This is the size of the request that is on its way.
        self._staged = 0  # Redis has this much of the current batch.

    def send(self, header: list[Any], commands: list[Any], size: int) -> list[Any]:
        self._staged = 0
        size += _BYTES_PER_ARGUMENT * len(commands)
        return self._patience(lambda: self._attempt(header, commands, size))

    def _attempt(self, header: list[Any], commands: list[Any], size: int) -> list[Any]:
        while True:
            self._in_flight = 0
            try:
                return self._connections.writer.exchange(
                    lambda connection: self._send(connection, header, commands, size)
                )
            except redis.RedisError as error:
                # Redis itself refuses a request that is over its limits by dropping the connection.
                is_cut = isinstance(error, redis.ConnectionError | redis.TimeoutError)
                if self._in_flight <= _SMALLEST_PIECE or not (is_cut or connect.is_too_large(error)):
                    raise
                self._piece = max(_SMALLEST_PIECE, min(self._in_flight // 2, _LARGEST_PIECE))
                self._cautious_until = time.monotonic() + _CAUTIOUS_SECONDS

    def _send(self, connection: Any, header: list[Any], commands: list[Any], size: int) -> list[Any]:
        if size <= self._piece or (time.monotonic() > self._cautious_until and not self._staged):
            self._in_flight = size
            return library.run(connection, self._prefix, header + commands, seconds=self._seconds)
        data = _pack(commands)
        while True:
            while self._staged < len(data):
                piece = data[self._staged : self._staged + self._piece]
                self._in_flight = len(piece)
                library.run(connection, self._prefix, [*header, self._staged, piece], function="_stage")
                self._staged += len(piece)
            self._in_flight = 0
            if reply := library.run(connection, self._prefix, [*header, "staged", len(data)]):
                return reply
            self._staged = 0  # Redis has lost pieces


def _pack(arguments: Sequence[Any]) -> bytes:
    texts = (each if isinstance(each, bytes) else str(each).encode() for each in arguments)
    return b"".join(part for text in texts for part in (len(text).to_bytes(4, "big"), text))
