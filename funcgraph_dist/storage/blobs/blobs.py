"""Writing and reading the blobs that references stand for."""

import threading
import weakref
from collections.abc import Mapping

from funcgraph_dist import async_bridge
from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage.blobs import objects, pieces
from funcgraph_dist.storage.blobs.reading import assemble
from funcgraph_dist.storage.blobs.recent import LARGEST, recent_in
from funcgraph_dist.storage.redis.partition import Partition

_reading: "weakref.WeakValueDictionary[tuple[str, bytes], threading.Semaphore]" = weakref.WeakValueDictionary()
async_bridge.after_fork(_reading.clear)


class Blobs:
    """The blobs of one owner: a thread, a run that has none, or a thread of LangGraph's."""

    __slots__ = ("_partition", "owner")

    def __init__(self, partition: Partition, owner: str) -> None:
        self._partition = partition
        self.owner = owner

    def upload(self, reference: bytes, data: bytes, *, in_full: bool = False) -> bytes:
        """The argument with which a command stores a value: its reference, its root, and each part after its digest.

        Unless `in_full`, it leaves out what Redis had a moment ago. Redis asks for it in full if any of that has gone.
        """
        recent, owner = recent_in(self._partition), self.owner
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

    def upload_of_object(self, reference: bytes, data: bytes, record: bytes) -> bytes:
        """The same argument, for a value that is in the bucket."""
        self._remember(reference, data, {})
        return b"".join((reference, *pieces.with_length(record)))

    def fetch(self, reference: bytes) -> bytes | None:
        """The encoded value, or None if Redis no longer has it whole."""
        data = recent_in(self._partition).values.get(self.owner, reference)
        wait_for = objects.aside if self._partition.settings.blob_url else async_bridge.off_loop
        return data or wait_for(lambda: self._fetch_once(reference))

    def _fetch_once(self, reference: bytes) -> bytes | None:
        """The attempts of a fan-out all ask at the same moment, and only the first need download."""
        turn = _reading.setdefault((self.owner, reference), threading.Semaphore())
        with turn:
            if data := recent_in(self._partition).values.get(self.owner, reference) or self._read(reference):
                return data
        self._partition.flush()  # It may be this process's own write, which is still on its way.
        return self._read(reference)

    def _read(self, reference: bytes) -> bytes | None:
        partition, owner = self._partition, self.owner
        key, parts = partition.keys("blobs", owner), recent_in(partition).parts
        (root,) = partition.read(("HGET", key, reference))
        if root and pieces.is_object(root):
            return self._download(key, reference, root)
        found = root and assemble(
            partition.read, key, reference, root, partition.cipher, lambda digest: parts.get(owner, digest)
        )
        if not found:
            return None
        data: bytes = found[0]
        self._remember(reference, data, found[1])
        return data

    def _download(self, key: str, reference: bytes, root: bytes) -> bytes | None:
        try:
            data = objects.objects_in(self._partition).download(root, reference)
        except objects.LostObjectError as error:
            if self._partition.read(("HGET", key, reference)) == [root]:
                raise StorageError(str(error)) from None
            return None
        self._remember(reference, data, {})
        return data

    def _remember(self, reference: bytes, data: bytes, parts: Mapping[bytes, pieces.Part]) -> None:
        if len(data) <= LARGEST:
            recent = recent_in(self._partition)
            recent.values.put(self.owner, reference, data)
            for digest, part in parts.items():
                # A view would keep the whole value alive.
                recent.parts.put(self.owner, digest, bytes(part) if isinstance(part, memoryview) else part)
