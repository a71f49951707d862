"""What a node shares with every call below it. It is written once, and a worker reads it only if a task needs it."""

import time
from dataclasses import dataclass, replace
from typing import Any

from funcgraph_dist import waiting
from funcgraph_dist.calls import inherit, reads, secrets
from funcgraph_dist.calls.log import Log
from funcgraph_dist.errors import RunCancelledError
from funcgraph_dist.storage.journal import Journal
from funcgraph_dist.storage.link import Link
from funcgraph_dist.storage.records import pack, unpack
from funcgraph_dist.storage.store import RedisStore
from funcgraph_dist.storage.value import Value
from funcgraph_dist.types import CachePolicy, Config, RetryPolicy

_MOST_BYTES = 32 * 2**20  # of the contexts that a worker keeps
_PLAIN = ("holder", "ns", "node", "step", "checkpoint_id", "checkpointed", "cache_space", "tokens")


@dataclass(eq=False, kw_only=True)
class Frame:
    id: str  # the node's scope
    holder: str  # the call that the node runs in, or "" for the run's own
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
    tokens: bool = True  # whether anyone may be reading the tokens of chat models
    retry_policy: tuple[RetryPolicy, ...]
    cache_policy: CachePolicy | None
    published: bool = False
    sealed: bytes = b""  # the config and context, as its calls get them
    digests: str = ""

    @property
    def thread_id(self) -> str | None:
        thread_id = self.config["configurable"].get("thread_id")
        return None if thread_id is None else str(thread_id)

    def publish(self, journal: Journal) -> None:
        if self.published:
            return
        self.published = True
        fields = {name: getattr(self, name) for name in _PLAIN}
        fields["previous"] = self.previous.store(journal) if self.previous and self.checkpointed else None
        fields["store"] = self.store.describe() if isinstance(self.store, RedisStore) else self.store is not None
        fields["log"] = self.log is not None
        fields["policies"] = inherit.describe(self.retry_policy, self.cache_policy)
        self.sealed = self.sealed or secrets.seal(self.config, self.context)
        self.put_secrets(journal)
        journal.write("put", f"{self.id}:frame", pack(fields))

    def digests_for_workers(self) -> str:
        """The surroundings as a worker gets them, for a cache request."""
        if not self.digests:
            self.sealed = self.sealed or secrets.seal(self.config, self.context)
            self.digests = reads.digests(self.sealed, self._previous_payload())
        return self.digests

    def digests_here(self, journal: Journal) -> str:
        """The surroundings as code in this process sees them now."""
        return reads.digests(secrets.seal(self.config, self.context), self._previous_payload(), salt=journal.fence)

    def _previous_payload(self) -> bytes | None:
        return self.previous.payload if self.previous and self.checkpointed else None

    def put_secrets(self, journal: Journal) -> None:
        if self.sealed:
            journal.write("put_secret", self.id, self.sealed)


class Frames:
    """The frames that this worker is using. Each leg has its own, since a resume may bring another context.

    They hold credentials, and may be large, so one that no attempt has asked for during a whole tick is dropped.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._recent: dict[tuple[str, str, str], Frame] = {}
        self._earlier: dict[tuple[str, str, str], Frame] = {}
        self._bytes = 0
        link.on_tick.append(self._age)

    def get(self, run_id: str, thread: str, leg: str, frame_id: str) -> Frame:
        """Each attempt gets values of its own: what it changes must not reach those that land on the same worker."""
        if (frame := self._recent.get(key := (run_id, leg, frame_id))) is None:
            frame = self._earlier.get(key) or self._read(Journal(self._link, run_id, thread), frame_id)
            self._bytes += len(frame.sealed)
            if self._bytes > _MOST_BYTES / 2:
                self._age()
            self._recent[key] = frame
        config, context = secrets.unseal(frame.sealed)
        return replace(frame, config=config, context=context, previous=frame.previous and frame.previous.afresh())

    def _age(self) -> None:
        self._earlier, self._recent, self._bytes = self._recent, {}, 0

    def _read(self, journal: Journal, frame_id: str) -> Frame:
        (shared,), sealed = journal.get([f"{frame_id}:frame"]), _read_secrets(journal, frame_id)
        if not shared or not sealed:
            raise RunCancelledError(f"Run {journal.run_id} has ended, so its config and context are gone.")
        fields = unpack(shared)
        fields["ns"] = tuple(fields["ns"])
        retry_policy, cache_policy = inherit.rebuild(fields["policies"], journal, fields["holder"], frame_id)
        return Frame(
            **{name: fields[name] for name in _PLAIN},
            id=frame_id,
            config={},
            context=None,
            previous=fields["previous"] and Value.stored(journal, fields["previous"], "`previous`"),
            store=_store(fields["store"]),
            log=Log() if fields["log"] else None,
            retry_policy=retry_policy,
            cache_policy=cache_policy,
            published=True,
            sealed=sealed,
        )


def _read_secrets(journal: Journal, frame_id: str) -> bytes | None:
    """A coordinator that has thawed may make a call a moment before it puts back the context that Redis deleted."""
    deadline = time.monotonic() + journal.link.settings.lease_seconds
    while not (sealed := journal.get([frame_id], "secrets")[0]):
        run = journal.run()
        if not run or run["status"] != "running" or time.monotonic() > deadline:
            break
        waiting.pause(0.01)
    return sealed


def _store(description: Any) -> Any:
    if description is True:
        return secrets.Unavailable("The entrypoint's store cannot be sent to a worker: only a RedisStore can.")
    return RedisStore.from_description(description) if description else None
