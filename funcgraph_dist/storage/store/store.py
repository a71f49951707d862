"""Stores: values that every thread and task can reach, by namespace and key."""

import math
import sys
from collections.abc import Mapping, Sequence
from itertools import islice
from types import EllipsisType
from typing import Any, Literal, Self, TypedDict

from funcgraph_dist import async_bridge
from funcgraph_dist.storage.key_spaces import InKeySpace
from funcgraph_dist.storage.store.items import Item, Namespace, SearchItem, compile_filter
from funcgraph_dist.storage.store.table import Found, ItemTable
from funcgraph_dist.types import check_count

__all__ = ["BaseStore", "InMemoryStore", "Item", "RedisStore", "SearchItem", "TTLConfig"]

_MOST_MINUTES = 100 * 365 * 24 * 60


class TTLConfig(TypedDict, total=False):
    default_ttl: float | None  # This is in minutes.
    refresh_on_read: bool
    # LangGraph's, accepted and not needed: an expired item is never returned, and is deleted when it is due.
    omit_expired: bool
    sweep_interval_minutes: float | None


class BaseStore(InKeySpace):
    """What `RedisStore` and `InMemoryStore` can do. Annotate a `store` parameter with it."""

    supports_ttl = True

    def __init__(self, *, ttl: TTLConfig | None = None, index: None = None) -> None:
        _refuse_semantic("index", index)
        if ttl is not None and not (isinstance(ttl, Mapping) and ttl.keys() <= TTLConfig.__optional_keys__):
            raise ValueError(
                f"The ttl of {type(self).__name__} must be a dict such as "
                f"{{'default_ttl': 60, 'refresh_on_read': True}}, not {ttl!r}."
            )
        self.ttl_config = TTLConfig(**(ttl or {}))
        _to_milliseconds(self.ttl_config.get("default_ttl"))

    def get(self, namespace: Namespace, key: str, *, refresh_ttl: bool | None = None) -> Item | None:
        table = self._table()
        if not (found := table.get(_labels(namespace, whole=True), str(key))):
            return None
        self._refresh(table, [found], refresh_ttl)
        return found.item

    def put(
        self,
        namespace: Namespace,
        key: str,
        value: Mapping[str, Any] | None,
        index: Literal[False] | None = None,
        *,
        ttl: float | EllipsisType | None = ...,
    ) -> None:
        """Add or replace an item, or with the value None delete it.

        It expires `ttl` minutes after it was last written or refreshed by a read; with None, never.
        """
        _refuse_semantic("index", index)
        if value is None:
            return self.delete(namespace, key)
        if not isinstance(value, Mapping):
            raise TypeError(f"A store's value must be a dict, not {type(value).__name__}. Wrap it: {{'value': ...}}.")
        ttl_ms = _to_milliseconds(self.ttl_config.get("default_ttl") if ttl is ... else ttl)
        stored = value if isinstance(value, dict) else dict(value)
        self._table().put(_labels(namespace, whole=True), str(key), stored, ttl_ms)

    def delete(self, namespace: Namespace, key: str) -> None:
        self._table().delete(_labels(namespace, whole=True), str(key))

    def search(
        self,
        namespace_prefix: Namespace,
        /,
        *,
        query: None = None,
        filter: Mapping[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        """A page of the items in a namespace and below it, by namespace and then oldest first.

        `filter` gives fields the values they must have, or tests: $eq, $ne, $gt, $gte, $lt and $lte.
        """
        _refuse_semantic("query", query)
        table, prefix, page = self._table(), _labels(namespace_prefix), _page(offset, limit)
        if filter:
            test = compile_filter(filter)
            found = list(islice((each for each in table.under(prefix) if test(each.item.value)), *page))
        else:
            found = list(table.under(prefix, offset, limit))
        self._refresh(table, found, refresh_ttl)
        return [SearchItem(**vars(each.item)) for each in found]

    def list_namespaces(
        self,
        *,
        prefix: Namespace | None = None,
        suffix: Namespace | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        """A page of the namespaces that hold items, in order. In `prefix` and `suffix`, "*" is any one label."""
        if max_depth is not None:
            check_count(max_depth, "max_depth", 0)
        namespaces = self._table().namespaces(_labels(prefix or ()), _labels(suffix or ()), max_depth)
        return list(islice(namespaces, *_page(offset, limit)))

    aget = async_bridge.async_form(get)
    aput = async_bridge.async_form(put)
    adelete = async_bridge.async_form(delete)
    asearch = async_bridge.async_form(search)
    alist_namespaces = async_bridge.async_form(list_namespaces)

    def describe(self) -> list[Any]:
        """What another process needs to reach the same items."""
        return [self.locate()[1], dict(self.ttl_config)]

    @classmethod
    def from_description(cls, description: Sequence[Any]) -> Self:
        key_space, ttl = description
        store = cls(ttl=ttl)
        store._bound_key_space = key_space
        return store

    def _table(self) -> ItemTable:
        joined, key_space = self.locate()
        return ItemTable(joined.home, key_space)

    def _refresh(self, table: ItemTable, found: list[Found], asked: bool | None) -> None:
        if self.ttl_config.get("refresh_on_read", True) if asked is None else asked:
            table.refresh(found)


class RedisStore(BaseStore):
    """Keeps items in Redis, for every process and worker, until they are deleted or their ttl has passed."""


class InMemoryStore(RedisStore):
    """Keeps items for as long as this object and its process live."""

    leased = True


def _labels(namespace: Any, *, whole: bool = False) -> Namespace:
    if not isinstance(namespace, tuple | list) or not all(isinstance(label, str) and label for label in namespace):
        raise ValueError(
            f"A namespace must be a tuple of strings, none empty, such as ('users', '17'), not {namespace!r:.200}."
        )
    if whole and not namespace:
        raise ValueError("An item's namespace cannot be empty. Give it a label, such as ('notes',).")
    return tuple(namespace)


def _page(offset: int, limit: int) -> tuple[int, int]:
    check_count(offset, "offset", 0, sys.maxsize)
    check_count(limit, "limit", 0, sys.maxsize)
    return offset, min(offset + limit, sys.maxsize)


def _to_milliseconds(minutes: Any) -> int:
    if minutes is None:
        return 0
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not 0 < minutes <= _MOST_MINUTES:
        raise ValueError(f"A store's ttl must be None, or minutes: more than 0 and under 100 years, not {minutes!r}.")
    return math.ceil(minutes * 60_000)


def _refuse_semantic(name: str, given: object) -> None:
    if given:
        raise NotImplementedError(
            f"The store has no semantic search, so it cannot take {name}=. "
            "Search by namespace and filter=, or keep embeddings in a vector database."
        )
