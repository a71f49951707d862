"""What this process has lately stored or read, so that it need not move the same bytes again."""

import time
import weakref
from collections.abc import Sized
from typing import Generic, TypeVar

from funcgraph_dist.storage.blobs.pieces import Children
from funcgraph_dist.storage.redis.partition import Partition

V = TypeVar("V", bound=Sized)

LARGEST = 16 * 2**20  # A larger value is not kept.
_BYTES_PER_ENTRY = 300
_SECONDS = 300


class Generations(Generic[V]):
    """A cache in two halves. When the newer one is full or old, the older one is dropped."""

    def __init__(self, most_bytes: int) -> None:
        self._half = most_bytes // 2
        self._newer: dict[tuple[str, bytes], V] = {}
        self._older: dict[tuple[str, bytes], V] = {}
        self._bytes, self._began = 0, time.monotonic()

    def get(self, owner: str, name: bytes) -> V | None:
        value = self._newer.get((owner, name))
        if value is None and (value := self._older.get((owner, name))) is not None:
            self.put(owner, name, value)
        return value

    def put(self, owner: str, name: bytes, value: V) -> None:
        size = len(value) + _BYTES_PER_ENTRY
        if self._bytes + size > self._half:
            self._age()
        self._bytes += size
        self._newer[owner, name] = value

    def expire(self) -> None:
        if time.monotonic() > self._began + _SECONDS:
            self._age()

    def _age(self) -> None:
        self._older, self._newer, self._bytes, self._began = self._newer, {}, 0, time.monotonic()


class Recent:
    """An entry says that its owner had it in Redis a moment ago. Redis checks that, so a stale one does no harm."""

    def __init__(self, partition: Partition) -> None:
        self.values = Generations[bytes](2 * LARGEST + 2**10)
        self.parts = Generations[bytes | Children](64 * 2**20)
        partition.on_tick += self.values.expire, self.parts.expire


_of_partition: "weakref.WeakKeyDictionary[Partition, Recent]" = weakref.WeakKeyDictionary()


def recent_in(partition: Partition) -> Recent:
    return _of_partition.get(partition) or _of_partition.setdefault(partition, Recent(partition))
