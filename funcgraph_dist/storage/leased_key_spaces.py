"""The key spaces of this process's InMemory savers, caches and stores. Each goes with its object or the process."""

import itertools
import logging
import threading
import weakref

from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.partition import Partition

logger = logging.getLogger("funcgraph_dist")


class LeasedKeySpaces:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._key_spaces: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._doubted: set[str] = set()
        self._warned = partition.settings.embedded
        partition.on_forgotten.append(lambda: self._doubted.update(self._key_spaces.values()))

    def key_space_of(self, owner: object) -> str:
        with self._lock:
            key_space = self._key_spaces.get(owner) or self._lease(owner)
        if key_space in self._doubted:
            self._doubted.discard(key_space)
            key = self._partition.keys("spaces", self._partition.process_id)
            if not self._partition.read(("SISMEMBER", key, key_space))[0]:
                self._partition.send(commands.lease_key_space(key_space=key_space))
                raise StorageError(
                    f"The data of this {type(owner).__name__} is gone: Redis lost it, or swept it while this process "
                    "was out of reach. It starts empty from now. Use the Redis classes for data that must last."
                )
        return key_space

    def _lease(self, owner: object) -> str:
        key_space = self._key_spaces[owner] = f"{self._partition.process_id}.{next(self._numbers)}"
        self._partition.send(commands.lease_key_space(key_space=key_space))
        weakref.finalize(owner, self._partition.send, commands.delete_key_space(key_space=key_space)).atexit = False
        if not self._warned:
            self._warned = True
            name = type(owner).__name__
            logger.warning(
                "%s keeps its data in Redis, where workers can reach it, until this process ends. Use %s to keep it.",
                name,
                name.replace("InMemory", "Redis"),
            )
        return key_space
