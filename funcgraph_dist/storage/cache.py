"""Caches: where the results of calls with a `CachePolicy` are kept."""

import hashlib
import re
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from funcgraph_dist import async_bridge
from funcgraph_dist.storage.encryption import Cipher
from funcgraph_dist.storage.key_spaces import InKeySpace
from funcgraph_dist.storage.namespace import Namespace
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.partition import Partition

_PREFIX = 16
# A result that depends on what its call read is left out, since its name cannot be made without those values.
_FROM_BEFORE_KEYS = re.compile(rb"([0-9a-f]{48})(:all)?")
_renamed_in: "weakref.WeakSet[Partition]" = weakref.WeakSet()


def entry_name(owner: str, key: bytes) -> str:
    """`owner` is the task or node whose results these are."""
    return f"{_prefix(owner)}{hashlib.sha256(key).hexdigest()[:32]}"


def _prefix(owner: str) -> str:
    return hashlib.sha256(owner.encode()).hexdigest()[:_PREFIX]


def keyed(request: commands.CacheRequest, cipher: Cipher) -> commands.CacheRequest:
    """The request as it may leave the process. Its digests are of arguments, context and config."""
    if not cipher.has_keys:
        return request
    digests = request.digests and {name: cipher.keyed_hex(digest) for name, digest in request.digests.items()}
    return replace(request, entry=_keyed_name(request.entry, cipher), digests=digests)


def _keyed_name(entry: str, cipher: Cipher) -> str:
    return f"{entry[:_PREFIX]}{cipher.keyed_hex(entry[_PREFIX:])}k"


def _rename_old_entries(partition: Partition, key_space: str) -> None:
    """Results from before the namespace had keys get keyed names, once. Processes may do this side by side."""
    key = partition.keys("cache", key_space)
    if not partition.read(("HEXISTS", key, "keyed"))[0]:
        for old in filter(None, map(_FROM_BEFORE_KEYS.fullmatch, _scan(partition, key, "*"))):
            new = _keyed_name(old[1].decode(), partition.cipher).encode() + (old[2] or b"")
            partition.send(commands.cache_rename(key_space=key_space, entry=old[0], new_name=new))
            if partition.outbox.backlog() > 250:
                partition.flush()
        partition.ask(commands.cache_mark_keyed(key_space=key_space))
    _renamed_in.add(partition)


class RedisCache(InKeySpace):
    """Keeps results in Redis, for every process and worker, until their ttl has passed or they are cleared."""

    def locate(self) -> tuple[Namespace, str]:
        joined, key_space = super().locate()
        if joined.home.cipher.has_keys and not self.leased and joined.home not in _renamed_in:
            _rename_old_entries(joined.home, key_space)
        return joined, key_space

    def clear(self, owners: Iterable[str] | None = None) -> None:
        """Forget everything. To forget part, use `clear_cache` of a task or a graph."""
        joined, key_space = self.locate()
        partition = joined.home
        if owners is None:
            partition.ask(commands.cache_clear(key_space=key_space))
            return
        partition.flush()
        for owner in owners:
            entries = iter(list(_scan(partition, partition.keys("cache", key_space), _prefix(owner) + "*")))
            while page := list(islice(entries, 250)):
                partition.ask(*(commands.cache_drop(key_space=key_space, entry=entry) for entry in page))

    aclear = async_bridge.async_form(clear)


def _scan(partition: Partition, key: str, pattern: str) -> Iterator[bytes]:
    cursor = None
    while cursor != 0:
        ((position, pairs),) = partition.read(("HSCAN", key, cursor or 0, "MATCH", pattern, "COUNT", 1000))
        cursor = int(position)
        yield from pairs[::2]


class InMemoryCache(RedisCache):
    """Keeps results for as long as this object and its process live."""

    leased = True
