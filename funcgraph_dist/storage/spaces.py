"""Key spaces. The Redis classes share one that is kept; each InMemory instance has its own, leased to its process."""

import itertools
import logging
import threading
import weakref
from typing import ClassVar

from funcgraph_dist import settings
from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage import link as links

logger = logging.getLogger("funcgraph_dist")
SHARED = "main"


class InSpace:
    """Base of the savers, caches and stores."""

    leased: ClassVar[bool] = False
    _bound_space: str | None = None  # set on a worker's view of a coordinator's instance

    def locate(self) -> tuple[links.Link, str]:
        """The link, and the name of this instance's key space."""
        if self._bound_space:
            return links.current(), self._bound_space
        if self.leased:
            link = links.current()
            return link, link.part(_Leases).space_of(self)
        if not settings.has_url():
            name = type(self).__name__
            twin = name.replace("Checkpoint", "").replace("Redis", "InMemory")
            raise StorageError(
                f"{name} has no Redis to keep its data in. Set FUNCGRAPH_REDIS_URL or call configure(redis_url=). "
                f"To keep nothing, use {twin}() or the URL memory://."
            )
        return links.current(), SHARED


class _Leases:
    def __init__(self, link: links.Link) -> None:
        self._link = link
        self._spaces: weakref.WeakKeyDictionary[InSpace, str] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._doubted: set[str] = set()
        self._warned = link.settings.embedded
        link.on_forgotten.append(lambda: self._doubted.update(self._spaces.values()))

    def space_of(self, owner: InSpace) -> str:
        with self._lock:
            space = self._spaces.get(owner) or self._lease(owner)
        if space in self._doubted:
            self._doubted.discard(space)
            key = self._link.keys("spaces", self._link.id)
            if not self._link.read(("SISMEMBER", key, space))[0]:
                self._link.send(("lease_space", space))
                raise StorageError(
                    f"The data of this {type(owner).__name__} is gone: Redis lost it, or swept it while this process "
                    "was out of reach. It starts empty from now. Use the Redis classes for data that must last."
                )
        return space

    def _lease(self, owner: InSpace) -> str:
        space = self._spaces[owner] = f"{self._link.id}.{next(self._numbers)}"
        self._link.send(("lease_space", space))
        weakref.finalize(owner, self._link.send, ("delete_space", space)).atexit = False
        if not self._warned:
            self._warned = True
            name = type(owner).__name__
            logger.warning(
                "%s keeps its data in Redis, where workers can reach it, until this process ends. Use %s to keep it.",
                name,
                name.replace("InMemory", "Redis"),
            )
        return space
