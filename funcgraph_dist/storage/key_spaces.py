"""Key spaces. The Redis classes share one that is kept; each InMemory instance has its own, leased to its process."""

from typing import ClassVar

from funcgraph_dist import settings
from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.namespace import Namespace

SHARED = "main"


class InKeySpace:
    """Base of the savers, caches and stores."""

    leased: ClassVar[bool] = False
    _bound_key_space: str | None = None  # This is set on a worker's view of a coordinator's instance.

    def locate(self) -> tuple[Namespace, str]:
        """The namespace, and the name of this instance's key space."""
        if self._bound_key_space:
            return namespace.current(), self._bound_key_space
        if self.leased:
            joined = namespace.current()
            return joined, joined.leased_key_spaces.key_space_of(self)
        if not settings.has_url():
            name = type(self).__name__
            twin = name.replace("Checkpoint", "").replace("Redis", "InMemory")
            raise StorageError(
                f"{name} has no Redis to keep its data in. Set FUNCGRAPH_REDIS_URL or call configure(redis_url=). "
                f"To keep nothing, use {twin}() or the URL memory://."
            )
        return namespace.current(), SHARED
