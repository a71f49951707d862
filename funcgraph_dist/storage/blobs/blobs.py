"""Writing and reading the blobs that references stand for."""

import threading
import weakref
from collections.abc import Mapping

from funcgraph_dist import async_bridge
from funcgraph_dist.storage.blobs import pieces
from funcgraph_dist.storage.blobs.reading import assemble
from funcgraph_dist.storage.blobs.recent import LARGEST, recent_in
from funcgraph_dist.storage.redis.partition import Partition

_reading: "weakref.WeakValueDictionary[tuple[str, bytes], threading.Semaphore]" = weakref.WeakValueDictionary()
async_bridge.after_fork(_reading.clear)


class Blobs:
    """The blobs of one owner: a thread, a run that has none, or a thread of LangGraph's."""

    __slots__ = ("_owner", "_partition")

    def __init__(self, partition: Partition, owner: str) -> None:
        self._partition = partition
        self._owner = owner

    def upload(self, reference: bytes, data: bytes, *, in_full: bool = False) -> bytes:
        """The argument with which a command stores a value: its reference, its root, and each part after its digest.

        Unless `in_full`, it leaves out what Redis had a moment ago. Redis asks for it in full if any of that has gone.
        """
        recent, owner = recent_in(self._partition), self._owner
        if not in_full and recent.values.get(owner, reference):
            return reference
        tree = pieces.cut(data, self._partition.cipher)
        known = {digest for digest in tree.parts if not in_full and recent.parts.get(owner, digest)}
        recorder = pieces.Recorder(tree, self._partition.cipher)
        upload = [reference, *pieces.with_length(recorder.record(tree.root, len(data)))]
        for digest, part in tree.parts.items():
            if digest not in known:
                upload += digest, *pieces.with_length(recorder.record(part))
        self._remember(reference, data, {digest: part for digest, part in tree.parts.items() if digest not in known})
        return b"".join(upload)

    def fetch(self, reference: bytes) -> bytes | None:
        """The encoded value, or None if Redis no longer has it whole."""
        data = recent_in(self._partition).values.get(self._owner, reference)
        return data or async_bridge.off_loop(lambda: self._fetch_once(reference))

    def _fetch_once(self, reference: bytes) -> bytes | None:
        """The attempts of a fan-out all ask at the same moment, and only the first need download."""
        turn = _reading.setdefault((self._owner, reference), threading.Semaphore())
        with turn:
            if data := recent_in(self._partition).values.get(self._owner, reference) or self._read(reference):
                return data
        self._partition.flush()  # It may be this process's own write, which is still on its way.
        return self._read(reference)

    def _read(self, reference: bytes) -> bytes | None:
        partition, owner = self._partition, self._owner
        key, parts = partition.keys("blobs", owner), recent_in(partition).parts
        (root,) = partition.read(("HGET", key, reference))
        found = root and assemble(
            partition.read, key, reference, root, partition.cipher, lambda digest: parts.get(owner, digest)
        )
        if not found:
            return None
        data: bytes = found[0]
        self._remember(reference, data, found[1])
        return data

    def _remember(self, reference: bytes, data: bytes, parts: Mapping[bytes, pieces.Part]) -> None:
        if len(data) <= LARGEST:
            recent = recent_in(self._partition)
            recent.values.put(self._owner, reference, data)
            for digest, part in parts.items():
                # A view would keep the whole value alive.
                recent.parts.put(self._owner, digest, bytes(part) if isinstance(part, memoryview) else part)
