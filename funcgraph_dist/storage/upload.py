"""Getting a batch of any size to Redis, over a slow link or through a host that caps requests.

A batch first goes whole, which is the fastest. If that takes too long or is refused, it is staged in pieces that each
renew the sender's lease, and one small call joins and applies them.
"""

import math
import time
from collections.abc import Sequence
from typing import Any

import redis

from funcgraph_dist.settings import Settings
from funcgraph_dist.storage import connect, script
from funcgraph_dist.storage.keys import Keys
from funcgraph_dist.storage.lines import Lines

_SMALLEST_PIECE, _LARGEST_PIECE = 2**16, 2**20
_CAUTIOUS_SECONDS = 600


class Uploader:
    def __init__(self, settings: Settings, lines: Lines, patience: connect.Patience) -> None:
        self._prefix = Keys(settings.namespace).prefix
        self._lines = lines
        self._patience = patience
        self._seconds = None if settings.embedded else lines.timeout  # for a batch to go whole
        self._piece = _LARGEST_PIECE
        self._cautious_until = -math.inf
        self._in_flight = 0  # the size of the request that is on its way
        self._staged = 0  # how much of the current batch Redis has

    def send(self, header: list[Any], verbs: list[Any], size: int) -> list[Any]:
        self._staged = 0
        return self._patience(lambda: self._attempt(header, verbs, size))

    def _attempt(self, header: list[Any], verbs: list[Any], size: int) -> list[Any]:
        while True:
            self._in_flight = 0
            try:
                return self._lines.writer.exchange(lambda connection: self._send(connection, header, verbs, size))
            except redis.RedisError as error:
                # Redis itself refuses a request that is over its limits by dropping the connection.
                is_cut = isinstance(error, redis.ConnectionError | redis.TimeoutError)
                if self._in_flight <= _SMALLEST_PIECE or not (is_cut or connect.is_too_large(error)):
                    raise
                self._piece = max(_SMALLEST_PIECE, min(self._in_flight // 2, _LARGEST_PIECE))
                self._cautious_until = time.monotonic() + _CAUTIOUS_SECONDS

    def _send(self, connection: Any, header: list[Any], verbs: list[Any], size: int) -> list[Any]:
        if size <= self._piece or (time.monotonic() > self._cautious_until and not self._staged):
            self._in_flight = size
            return script.run(connection, self._prefix, header + verbs, seconds=self._seconds)
        data = _pack(verbs)
        while True:
            while self._staged < len(data):
                piece = data[self._staged : self._staged + self._piece]
                self._in_flight = len(piece)
                script.run(connection, self._prefix, [*header, self._staged, piece], function="_stage")
                self._staged += len(piece)
            self._in_flight = 0
            if reply := script.run(connection, self._prefix, [*header, "staged", len(data)]):
                return reply
            self._staged = 0  # Redis has lost pieces


def _pack(arguments: Sequence[Any]) -> bytes:
    texts = (each if isinstance(each, bytes) else str(each).encode() for each in arguments)
    return b"".join(part for text in texts for part in (len(text).to_bytes(4, "big"), text))
