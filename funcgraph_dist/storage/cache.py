"""Caches: where the results of calls with a `CachePolicy` are kept."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice

from funcgraph_dist import waiting
from funcgraph_dist.storage.link import Link
from funcgraph_dist.storage.spaces import InSpace


def entry_name(owner: str, key: bytes) -> str:
    """`owner` is the task or node whose results these are."""
    return f"{_prefix(owner)}{hashlib.sha256(key).hexdigest()[:32]}"


def _prefix(owner: str) -> str:
    return hashlib.sha256(owner.encode()).hexdigest()[:16]


class RedisCache(InSpace):
    """Keeps results in Redis, for every process and worker, until their ttl has passed or they are cleared."""

    def clear(self, owners: Iterable[str] | None = None) -> None:
        """Forget everything. To forget part, use `clear_cache` of a task or a graph."""
        link, space = self.locate()
        if owners is None:
            link.request(("cache_clear", space))
            return
        link.request()
        for owner in owners:
            entries = iter(list(_scan(link, link.keys("cache", space), _prefix(owner) + "*")))
            while page := list(islice(entries, 250)):
                link.request(*(("cache_drop", space, entry) for entry in page))

    aclear = waiting.async_form(clear)


def _scan(link: Link, key: str, pattern: str) -> Iterator[bytes]:
    cursor = None
    while cursor != 0:
        ((position, pairs),) = link.read(("HSCAN", key, cursor or 0, "MATCH", pattern, "COUNT", 1000))
        cursor = int(position)
        yield from pairs[::2]


class InMemoryCache(RedisCache):
    """Keeps results for as long as this object and its process live."""

    leased = True
