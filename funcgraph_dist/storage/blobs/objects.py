"""Values that are kept in the bucket. `lua/objects.lua` counts what names each of them.

An object is one upload of one value, under a name that is never used again. It lies in the bucket as segments, each
of them one record of `pieces.py`, so that it streams and an outage costs only the segment that was on its way.
"""

import contextlib
import functools
import hashlib
import io
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

from funcgraph_dist import async_bridge
from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage.blobs import payloads, pieces
from funcgraph_dist.storage.blobs.bucket import open_bucket
from funcgraph_dist.storage.encryption import Cipher
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Command
from funcgraph_dist.storage.redis.partition import Partition

T = TypeVar("T")
logger = logging.getLogger("funcgraph_dist")

_SEGMENT = 8 * 2**20
_LARGEST_IN_PIECES = 32 * 2**20
_SAMPLE, _LIKENESS = 32, 4  # These are numbers of pieces.
_DELETED_AT_ONCE = 20
_SECONDS_AFTER_REFUSAL = 60


Upload: TypeAlias = Callable[[bytes, bytes], bytes | None]


class Uploaded(NamedTuple):
    record: bytes
    release: Command[None]  # The object is safe from sweeping until this is sent, after the write that names it.


class Objects:
    """One partition's objects."""

    def __init__(self, partition: Partition, url: str) -> None:
        self._partition = partition
        self._bucket = open_bucket(url, lambda: partition.outbox.closed or self._is_closing)
        self._is_closing = False
        self.address = self._bucket.address

    def upload(self, owner: str, reference: bytes, data: bytes) -> Uploaded | None:
        """Put a value in the bucket, unless its owner has it there. None says that it is cheaper kept in pieces.

        It blocks for as long as that takes. An owner of "" keeps no pieces.
        """
        partition, sample = self._partition, _sample_of(data, self._partition.cipher) if owner else []
        # Values that are mostly the same mostly have the same lowest digests, so their names begin alike.
        likeness = hashlib.sha256(b"".join(sample[:_LIKENESS])).hexdigest()[:8] if sample else secrets.token_hex(4)
        ticket = secrets.token_hex(10)
        new = f"{likeness}{ticket}{math.ceil(len(data) / _SEGMENT):04x}"
        answer, name = partition.ask(
            commands.begin_upload(
                address=self.address, ticket=ticket, name=new, owner=owner, reference=reference, sample=sample
            )
        )
        if answer == "elsewhere":
            raise _other_bucket(partition, name, self.address)
        if answer == "pieces":
            return None
        release = commands.end_upload(ticket=ticket, name=name)
        try:
            if name == new:
                self._put(name, data)
        except BaseException:
            partition.send(release)
            raise
        return Uploaded(pieces.object_record(name, len(data)), release)

    def _put(self, name: str, data: bytes) -> None:
        view = memoryview(data)
        recorder = pieces.Recorder(pieces.uncut(data), self._partition.cipher)
        for number, path in enumerate(self._paths(name)):
            self._bucket.put(path, recorder.record(view[number * _SEGMENT : (number + 1) * _SEGMENT]))

    def download(self, record: bytes, reference: bytes) -> bytes:
        parser, paths = pieces.Parser(self._partition.cipher), self._paths(pieces.object_name(record))
        value = io.BytesIO()  # Unlike a join, this never holds the value twice.
        for path in paths:
            if (segment := self._bucket.get(path)) is None:
                raise self._lost(path, "is missing")
            try:
                part = parser.parse(segment)
            except ValueError:
                raise self._lost(path, "is corrupt") from None
            value.write(part if isinstance(part, bytes) else b"")
        if not payloads.is_reference_to(reference, data := value.getvalue(), self._partition.cipher):
            raise self._lost(paths[0] + (" or one after it" if paths[1:] else ""), "does not match its digest")
        return data

    def _lost(self, path: str, fault: str) -> "LostObjectError":
        return LostObjectError(
            f"The object {self.address}/{path} {fault}. Restore it from a backup, or delete the thread, the cache "
            "entry or the item that it belongs to."
        )

    def _paths(self, name: str) -> list[str]:
        """A name ends with the number of its segments."""
        return [f"{self._partition.settings.namespace}-{name}.{number}" for number in range(int(name[-4:], 16))]

    def sweep(self) -> None:
        """Delete the objects that nothing names, for as long as the partition is open. Every process does this."""
        partition = self._partition
        while not partition.outbox.closed:
            try:
                pause = 0 if self._sweep_page() else min(1, partition.settings.lease_seconds / 5)
            except StorageError as error:
                pause = _SECONDS_AFTER_REFUSAL
                if not (partition.outbox.closed or self._is_closing):
                    logger.warning("Objects that are no longer needed could not be deleted. %s", error)
            time.sleep(pause)

    def _sweep_page(self) -> bool:
        partition, keys = self._partition, self._partition.keys
        address, found = partition.read(("GET", keys("bucket")), ("SRANDMEMBER", keys("unnamed"), _DELETED_AT_ONCE))
        if not found or os.getpid() in _not_sweeping or address != self.address.encode():
            return False
        self._delete(found)
        partition.ask(commands.forget_objects(names=found))
        return True

    def _delete(self, names: list[bytes]) -> None:
        self._bucket.delete([path for name in names for path in self._paths(name.decode())])

    def delete_all(self) -> None:
        """Embedded data ends with its process, and nobody would be left to sweep."""
        self._is_closing, keys = True, self._partition.keys
        named, unnamed = self._partition.read(("HKEYS", keys("objects")), ("SMEMBERS", keys("unnamed")))
        self._delete([*named, *unnamed])


class LostObjectError(StorageError):
    """An object is missing or damaged. It may only have been deleted since its record was read."""


def _sample_of(data: bytes, cipher: Cipher) -> list[bytes]:
    """The lowest digests of a value's pieces, which are a fair sample of them."""
    if len(data) > _LARGEST_IN_PIECES:
        return []
    parts = pieces.cut(data, cipher).parts
    return sorted(digest for digest, part in parts.items() if not isinstance(part, tuple))[:_SAMPLE]


def _other_bucket(partition: Partition, theirs: str, ours: str | None) -> StorageError:
    return StorageError(
        f"The namespace {partition.settings.namespace!r} keeps large values in {theirs}, but this process has "
        f"{ours or 'no bucket'}. Set FUNCGRAPH_BLOB_URL to the namespace's bucket."
    )


_of_partition: dict[Partition, Objects] = {}
_not_sweeping: set[int] = set()


def leave_sweeping_to_children() -> None:
    """This process will fork, and its children reach the bucket much faster if it never has."""
    _not_sweeping.add(os.getpid())


def join(partition: Partition) -> None:
    """Refuse a process that could not read the namespace's objects, and have any other help to sweep them."""
    url = partition.settings.blob_url
    objects = Objects(partition, url) if url else None
    ours = objects.address if objects else None
    theirs, has_objects = partition.read(("GET", partition.keys("bucket")), ("EXISTS", partition.keys("objects")))
    if theirs and has_objects and theirs.decode() != ours:
        raise _other_bucket(partition, theirs.decode(), ours)
    if objects:
        _of_partition[partition] = objects
        if partition.settings.embedded:
            partition.on_close.append(objects.delete_all)
        partition.on_close.append(functools.partial(_leave, partition))
        threading.Thread(target=objects.sweep, name="funcgraph-sweeper", daemon=True).start()


def _leave(partition: Partition) -> None:
    _of_partition.pop(partition, None)


def is_large(partition: Partition, data: bytes) -> bool:
    """Whether the value is one for the bucket."""
    return len(data) > partition.settings.blob_threshold and partition.settings.blob_url is not None


def objects_in(partition: Partition) -> Objects:
    if objects := _of_partition.get(partition):
        return objects
    if partition.settings.blob_url:
        raise StorageError(partition.outbox.why_closed)
    (theirs,) = partition.read(("GET", partition.keys("bucket")))
    raise _other_bucket(partition, theirs.decode() if theirs else "a bucket", None)


def aside(transfer: Callable[[], T]) -> T:
    """Wait for a transfer. It may be long, so from a loop it takes none of the few threads that reads share."""
    if not async_bridge.on_loop():
        return transfer()
    return async_bridge.result(async_bridge.in_thread(transfer, "funcgraph-transfer"))


@contextlib.contextmanager
def uploading(partition: Partition, owner: str) -> Iterator[Upload]:
    """For a writer that can wait. It is given a function from a reference and its value to the object's record.

    That gives None for a value that stays in Redis, and answers at once when asked again, as the outbox may.
    The write that names the objects must be sent inside the block.
    """
    done: dict[bytes, Uploaded | None] = {}

    def upload(reference: bytes, data: bytes) -> bytes | None:
        if reference not in done and is_large(partition, data):
            done[reference] = aside(lambda: objects_in(partition).upload(owner, reference, data))
        return uploaded.record if (uploaded := done.get(reference)) else None

    try:
        yield upload
    finally:
        for each in filter(None, done.values()):
            partition.send(each.release)
