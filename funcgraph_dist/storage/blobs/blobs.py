"""Writing and reading the blobs that references stand for."""

from collections.abc import Callable

from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage.blobs.payloads import is_reference
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Fenced
from funcgraph_dist.storage.redis.partition import Partition


class Blobs:
    """The blobs that one run uses. They belong to its thread, or to the run itself if it has no thread."""

    __slots__ = ("_owner", "_partition", "_run_id", "_stored")

    def __init__(self, partition: Partition, run_id: str, thread: str) -> None:
        self._partition = partition
        self._run_id = run_id
        self._owner = thread or run_id
        self._stored: set[bytes] = set()  # Redis is known to have these, so they are not sent again.

    def store(self, reference: bytes, data: bytes, write: Callable[[Fenced[object]], None]) -> None:
        """The blob goes by the author's own `write`, so it arrives before the record that refers to it."""
        if reference not in self._stored:
            write(commands.put_blob(reference=reference, data=data))
            self._stored.add(reference)

    def fetch(self, payload: bytes) -> bytes:
        """The encoded value that a payload is, or refers to."""
        if not is_reference(payload):
            return payload
        data = self._read(payload)
        if data is None:
            self._partition.flush()  # It may be this process's own write, which is still on its way.
            data = self._read(payload)
        if data is None:
            raise StorageError(f"A value of run {self._run_id} is gone from Redis: it was deleted, expired or lost.")
        self._stored.add(payload)
        return data

    def _read(self, reference: bytes) -> bytes | None:
        key = self._partition.keys("blobs", self._owner)
        data: bytes | None = self._partition.read(("HGET", key, reference))[0]
        return data
