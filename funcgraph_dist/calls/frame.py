"""What a node shares with every call below it. It is written once, and a worker reads it only if a task needs it."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from funcgraph_dist.calls import inherit, secrets
from funcgraph_dist.calls.log import Log
from funcgraph_dist.errors import RunCancelledError
from funcgraph_dist.storage.journal import Journal
from funcgraph_dist.storage.link import Link
from funcgraph_dist.storage.records import pack, unpack
from funcgraph_dist.storage.store import RedisStore
from funcgraph_dist.storage.value import Value
from funcgraph_dist.types import CachePolicy, Config, RetryPolicy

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
        journal.write("put_secret", self.id, secrets.seal(self.config, self.context))
        journal.write("put", f"{self.id}:frame", pack(fields))


class Frames:
    """The frames that this worker has read lately. Each leg has its own, since a resume may bring another context."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._recent = functools.lru_cache(256)(self._read)

    def get(self, run_id: str, thread: str, leg: str, frame_id: str) -> Frame:
        """Each attempt gets values of its own: what it changes must not reach those that land on the same worker."""
        frame, sealed = self._recent(run_id, thread, leg, frame_id)
        config, context = secrets.unseal(sealed)
        return replace(frame, config=config, context=context, previous=frame.previous and frame.previous.afresh())

    def _read(self, run_id: str, thread: str, leg: str, frame_id: str) -> tuple[Frame, bytes]:
        journal = Journal(self._link, run_id, thread)
        (shared,), (sealed,) = journal.get([f"{frame_id}:frame"]), journal.get([frame_id], "secrets")
        if not shared or not sealed:
            raise RunCancelledError(f"Run {run_id} has ended, so its config and context are gone.")
        fields = unpack(shared)
        fields["ns"] = tuple(fields["ns"])
        retry_policy, cache_policy = inherit.rebuild(fields["policies"], journal, fields["holder"], frame_id)
        frame = Frame(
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
        )
        return frame, sealed


def _store(description: Any) -> Any:
    if description is True:
        return secrets.Unavailable("The entrypoint's store cannot be sent to a worker: only a RedisStore can.")
    return RedisStore.from_description(description) if description else None
