"""What a node shares with every call below it. It is written once, and a worker reads it only if a task needs it."""

import time
from dataclasses import dataclass, replace
from typing import Any

from funcgraph_dist import async_bridge
from funcgraph_dist.calls import inherit, reads, secrets
from funcgraph_dist.calls.log import Log
from funcgraph_dist.errors import RunCancelledError
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import pack, unpack
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.partition import Partition
from funcgraph_dist.storage.store.store import RedisStore
from funcgraph_dist.types import CachePolicy, Config, RetryPolicy

_MOST_BYTES = 32 * 2**20  # A worker keeps this much of contexts.
_PLAIN = ("ns", "node", "step", "checkpoint_id", "checkpointed", "cache_space", "tokens")


@dataclass(eq=False, kw_only=True)
class Surroundings:
    id: str  # This is the node's scope id.
    author: str  # This names the call that the node runs in, and is "" for the run's own node.
    ns: tuple[str, ...]
    node: str
    step: int
    checkpoint_id: str
    checkpointed: bool
    cache_space: str | None
    config: Config
    context: Any
    previous: Value | None
    store: Any
    log: Log | None
    tokens: bool = True  # Someone may be reading the tokens of chat models.
    retry_policy: tuple[RetryPolicy, ...]
    cache_policy: CachePolicy | None
    published: bool = False
    sealed: bytes = b""  # This is the config and context, as its calls get them.
    digests: dict[str, str] | None = None

    @property
    def thread_id(self) -> str | None:
        thread_id = self.config["configurable"].get("thread_id")
        return None if thread_id is None else str(thread_id)

    def publish(self, journal: Journal) -> None:
        """Write them for workers to read. This is done once, ahead of the first call."""
        if self.published:
            return
        self.published = True
        shared = {name: getattr(self, name) for name in _PLAIN} | {"holder": self.author}
        shared["previous"] = self.previous.store(journal) if self.previous and self.checkpointed else None
        shared["store"] = self.store.describe() if isinstance(self.store, RedisStore) else self.store is not None
        shared["log"] = self.log is not None
        shared["policies"] = inherit.describe(self.retry_policy, self.cache_policy)
        self.sealed = self.sealed or secrets.seal(self.config, self.context)
        self.put_secrets(journal)
        journal.put(fields.surroundings(self.id), pack(shared))

    def digests_for_workers(self, journal: Journal) -> dict[str, str]:
        """The surroundings as a worker gets them, for a cache request."""
        if self.digests is None:
            self.sealed = self.sealed or secrets.seal(self.config, self.context)
            self.digests = reads.digests(self.sealed, self._previous_payload(journal))
        return self.digests

    def digests_here(self, journal: Journal) -> dict[str, str]:
        """The surroundings as code in this process sees them now."""
        return reads.digests(
            secrets.seal(self.config, self.context), self._previous_payload(journal), salt=journal.fence
        )

    def _previous_payload(self, journal: Journal) -> bytes | None:
        return self.previous.payload(journal.cipher) if self.previous and self.checkpointed else None

    def put_secrets(self, journal: Journal) -> None:
        if self.sealed:
            journal.write(commands.put_secret(field=self.id, value=journal.cipher.seal(self.sealed)))


class SurroundingsCache:
    """The surroundings that this worker is using. Each leg has its own, since a resume may bring another context.

    They hold credentials, and may be large, so one that no attempt has asked for during a whole tick is dropped.
    """

    def __init__(self, partition: Partition, consulting: inherit.Consulting) -> None:
        self._consulting = consulting
        self._partition = partition
        self._recent: dict[tuple[str, str, str], Surroundings] = {}
        self._earlier: dict[tuple[str, str, str], Surroundings] = {}
        self._bytes = 0
        partition.on_tick.append(self._age)

    def get(self, run_id: str, thread: str, leg: str, surroundings_id: str) -> Surroundings:
        """Each attempt gets values of its own: what it changes must not reach those that land on the same worker."""
        key = run_id, leg, surroundings_id
        surroundings = self._recent.get(key)
        if surroundings is None:
            journal = Journal(self._partition, run_id, thread)
            surroundings = self._earlier.get(key) or self._read(journal, surroundings_id)
            self._bytes += len(surroundings.sealed)
            if self._bytes > _MOST_BYTES / 2:
                self._age()
            self._recent[key] = surroundings
        config, context = secrets.unseal(surroundings.sealed)
        return replace(
            surroundings,
            config=config,
            context=context,
            previous=surroundings.previous and surroundings.previous.afresh(),
        )

    def _age(self) -> None:
        self._earlier, self._recent, self._bytes = self._recent, {}, 0

    def _read(self, journal: Journal, surroundings_id: str) -> Surroundings:
        (packed,) = journal.get([fields.surroundings(surroundings_id)])
        sealed = _read_secrets(journal, surroundings_id)
        if not packed or not sealed:
            raise RunCancelledError(f"Run {journal.run_id} has ended, so its config and context are gone.")
        shared = unpack(packed)
        shared["ns"] = tuple(shared["ns"])
        retry_policy, cache_policy = inherit.rebuild(
            shared["policies"], self._consulting, journal.run_id, shared["holder"], surroundings_id
        )
        return Surroundings(
            **{name: shared[name] for name in _PLAIN},
            id=surroundings_id,
            author=shared["holder"],
            config={},
            context=None,
            previous=shared["previous"] and Value.stored(journal, shared["previous"], "`previous`"),
            store=_store(shared["store"]),
            log=Log() if shared["log"] else None,
            retry_policy=retry_policy,
            cache_policy=cache_policy,
            published=True,
            sealed=sealed,
        )


def _read_secrets(journal: Journal, surroundings_id: str) -> bytes | None:
    """A coordinator that has thawed may make a call a moment before it puts back the context that Redis deleted."""
    deadline = time.monotonic() + journal.partition.settings.lease_seconds
    while not (sealed := journal.get([surroundings_id], "secrets")[0]):
        run = journal.run()
        if not run or run["status"] != "running" or time.monotonic() > deadline:
            break
        async_bridge.pause(0.01)
    return sealed and journal.cipher.open(sealed, "The context")


def _store(description: Any) -> Any:
    if description is True:
        return secrets.Unavailable("The entrypoint's store cannot be sent to a worker: only a RedisStore can.")
    return RedisStore.from_description(description) if description else None
