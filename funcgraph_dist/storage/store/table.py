"""How a store's items lie in one key space.

An item's name is each label followed by a zero byte, another zero byte, and its key. Labels hold no zero byte once
escaped, so names sort as their namespaces do, and everything under a namespace is one range of the index.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple

from funcgraph_dist import codec
from funcgraph_dist.errors import SerializationError, StorageError
from funcgraph_dist.storage.blobs import objects, payloads, pieces
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.partition import Partition
from funcgraph_dist.storage.store.items import Item, Namespace, fits

_LONGEST_NAME = 65536
_PAGE = 100  # A page has this many values. An index entry is much smaller.
_INDEX_PAGE = 5000
_TIME_DIGITS = 16  # An index entry is a name with the item's time of creation before the key.
_EPOCH = datetime.fromtimestamp(0, UTC)


class Found(NamedTuple):
    item: Item
    expires: bool


class ItemTable:
    def __init__(self, partition: Partition, key_space: str) -> None:
        self._partition = partition
        self._key_space = key_space

    def put(self, namespace: Namespace, key: str, value: Any, ttl_ms: int) -> None:
        name = _name(namespace, key)
        try:
            data = codec.dumps(value)
        except SerializationError as error:
            raise SerializationError(f"Cannot store {_title(namespace, key)}. {error}") from error
        with objects.uploading(self._partition, "") as upload:
            payload = self._payload_of(data, upload)
            outcome = self._partition.ask(
                commands.store_put(key_space=self._key_space, name=name, ttl_ms=ttl_ms, value=payload)
            )
        if outcome == "full":
            raise StorageError(
                f"Cannot store {_title(namespace, key)}: Redis is out of memory. "
                "Raise its maxmemory, or delete items or threads."
            )
        if outcome == "gone":
            raise StorageError(
                f"Cannot store {_title(namespace, key)}: its InMemoryStore is gone. "
                "Use RedisStore for data that must outlast an object or a process."
            )

    def _payload_of(self, data: bytes, upload: objects.Upload) -> bytes:
        """An item in the bucket is stored as its object's record and its reference."""
        if objects.is_large(self._partition, data):
            reference = payloads.payload_of(data, self._partition.cipher, 0)
            if record := upload(reference, data):
                return record + reference
        return self._partition.cipher.seal(data)

    def delete(self, namespace: Namespace, key: str) -> None:
        self._partition.ask(commands.store_delete(key_space=self._key_space, name=_name(namespace, key)))

    def get(self, namespace: Namespace, key: str) -> Found | None:
        return next(self._fetch([_name(namespace, key)]), None)

    def refresh(self, found: Sequence[Found]) -> None:
        names = (_name(item.namespace, item.key) for item, expires in found if expires)
        while page := list(islice(names, _PAGE)):
            self._partition.ask(commands.store_refresh(key_space=self._key_space, names=page))

    def under(self, prefix: Namespace, offset: int = 0, limit: int = 2**63) -> Iterator[Found]:
        """The items of a namespace and of those below it, by namespace and then oldest first."""
        self._sweep()
        start = b"[" + _path(prefix)
        while limit > 0:
            entries = self._entries(start, prefix, offset, min(limit, _INDEX_PAGE))
            for at in range(0, len(entries), _PAGE):
                parts = (entry.partition(b"\0\0") for entry in entries[at : at + _PAGE])
                yield from self._fetch([path + gap + rest[_TIME_DIGITS:] for path, gap, rest in parts])
            if len(entries) < _INDEX_PAGE:
                return
            start, offset, limit = b"(" + entries[-1], 0, limit - len(entries)

    def namespaces(self, prefix: Namespace, suffix: Namespace, depth: int | None) -> Iterator[Namespace]:
        """The namespaces that fit both patterns, cut to `depth` labels, in order. It leaps over their items."""
        self._sweep()
        root = prefix[: prefix.index("*")] if "*" in prefix else prefix
        start = _path(root)
        while entries := self._entries(b"[" + start, root, 0, _PAGE):
            for entry in entries:
                if entry < start:
                    continue
                labels = _namespace_of(entry)
                start = _path(labels) + b"\1"  # This is past its own items, and before the namespaces below it.
                if fits(labels[: len(prefix)], prefix) and fits(labels[::-1][: len(suffix)], suffix[::-1]):
                    yield labels[:depth]
                    if depth is not None and len(labels) >= depth:
                        start = _end_of(labels[:depth])

    def _entries(self, start: bytes, within: Namespace, offset: int, count: int) -> list[bytes]:
        index, end = self._partition.keys("store_index", self._key_space), b"(" + _end_of(within)
        entries: list[bytes] = self._partition.read(("ZRANGEBYLEX", index, start, end, "LIMIT", offset, count))[0]
        return entries

    def _fetch(self, names: list[bytes]) -> Iterator[Found]:
        key, fields = (
            self._partition.keys("store", self._key_space),
            [each for name in names for each in (name, b"\0" + name)],
        )
        time, values = self._partition.read(("TIME",), ("HMGET", key, *fields))
        for name, payload, facts in zip(names, values[::2], values[1::2], strict=True):
            if payload is not None:
                created, updated, _, due = map(int, facts.split())
                if 0 < due <= _milliseconds(time):
                    continue
                data = self._open(key, name, payload)
                if data is not None:
                    yield Found(_item(name, data, created, updated), due > 0)
                else:
                    yield from self._fetch([name])

    def _open(self, key: str, name: bytes, stored: bytes) -> bytes | None:
        """The encoded value, or None if the item has just changed and its object has gone."""
        if not pieces.is_object(stored):
            return self._partition.cipher.open(stored, "An item of the store")
        record, reference = stored[: pieces.OBJECT_RECORD_BYTES], stored[pieces.OBJECT_RECORD_BYTES :]
        try:
            return objects.aside(lambda: objects.objects_in(self._partition).download(record, reference))
        except objects.LostObjectError as error:
            if self._partition.read(("HGET", key, name)) == [stored]:
                raise StorageError(str(error)) from None
            return None

    def _sweep(self) -> None:
        """Expired items that the timer has yet to delete would shift a page, or keep an empty namespace listed."""
        key = self._partition.keys("store_expiry", self._key_space)
        time, first = self._partition.read(("TIME",), ("ZRANGE", key, 0, 0, "WITHSCORES"))
        more = first and float(first[1]) <= _milliseconds(time)
        while more:
            more = self._partition.ask(commands.store_sweep(key_space=self._key_space))


def _path(namespace: Namespace) -> bytes:
    text = "".join(label.replace("\1", "\1\2").replace("\0", "\1\1") + "\0" for label in namespace)
    return _encode(text)


def _name(namespace: Namespace, key: str) -> bytes:
    return _path(namespace) + b"\0" + _encode(key)


def _encode(text: str) -> bytes:
    if len(text) > _LONGEST_NAME:
        raise ValueError(
            f"The store's namespace or key {text[:40]!r}... is longer than {_LONGEST_NAME} characters. "
            "Use a digest of it, and keep the text in the value."
        )
    return text.encode(errors="surrogatepass")


def _end_of(namespace: Namespace) -> bytes:
    return _path(namespace) + b"\xff"  # No UTF-8 holds this byte.


def _namespace_of(name: bytes) -> Namespace:
    labels = name.partition(b"\0\0")[0].decode(errors="surrogatepass").split("\0")
    return tuple(label.replace("\1\1", "\0").replace("\1\2", "\1") for label in labels)


def _item(name: bytes, payload: bytes, created: int, updated: int) -> Item:
    namespace, key = _namespace_of(name), name.partition(b"\0\0")[2].decode(errors="surrogatepass")
    try:
        value = codec.loads(payload)
    except SerializationError as error:
        raise SerializationError(f"Cannot read {_title(namespace, key)}. {error}") from error
    return Item(namespace, key, value, *(_EPOCH + timedelta(microseconds=time) for time in (created, updated)))


def _title(namespace: Namespace, key: str) -> str:
    return f"the item {key!r:.80} of {namespace!r:.200}"


def _milliseconds(time: list[bytes]) -> int:
    return int(time[0]) * 1000 + int(time[1]) // 1000
