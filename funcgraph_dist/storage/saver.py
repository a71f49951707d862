"""Checkpointers: where threads are kept."""

import json
from collections.abc import Sequence
from uuid import UUID

from funcgraph_dist import async_bridge
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import RunRecord
from funcgraph_dist.storage.key_spaces import InKeySpace
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.commands import ThreadOptions
from funcgraph_dist.storage.redis.keys import thread_id_of, thread_key
from funcgraph_dist.storage.redis.partition import Partition
from funcgraph_dist.types import Seconds, check_count, to_seconds

_LONGEST_THREAD_ID = 4096


class Thread:
    """Reads one thread."""

    def __init__(self, partition: Partition, key: str, options: ThreadOptions | None = None) -> None:
        self.partition = partition
        self.options = options or ThreadOptions()
        self.key = key

    @property
    def id(self) -> str:
        return thread_id_of(self.key)

    def get(self, fields: Sequence[str | int]) -> list[bytes | None]:
        """Checkpoints by number, or "oldest" and "head" (numbers), "count" and "run" (an id)."""
        key = self.partition.keys("thread", self.key)
        values: list[bytes | None] = self.partition.read(("HMGET", key, *fields))[0]
        return values

    def journal(self, run_id: str) -> Journal:
        return Journal(self.partition, run_id, self.key)

    def latest_run(self) -> RunRecord | None:
        (run_id,) = self.get(["run"])
        return self.journal(run_id.decode()).run() if run_id else None

    def delete(self) -> None:
        self.partition.ask(commands.delete_thread(thread=self.key))


class RedisSaver(InKeySpace):
    """Keeps threads in Redis until they are deleted, or until `ttl` seconds after their latest run has ended.

    With `keep_runs`, a thread keeps its state and only that many of its ended runs, with their checkpoints.
    """

    def __init__(self, *, ttl: Seconds | None = None, keep_runs: int | None = None) -> None:
        if keep_runs is not None:
            check_count(keep_runs, "keep_runs")
        self.keep_runs = keep_runs
        self.ttl = None if ttl is None else to_seconds(ttl, f"The ttl of {type(self).__name__}")

    def thread(self, thread_id: object) -> Thread:
        if not isinstance(thread_id, str | int | UUID) or not 0 < len(str(thread_id)) <= _LONGEST_THREAD_ID:
            raise ValueError(
                f"A checkpointer needs a thread_id of 1 to {_LONGEST_THREAD_ID} characters, and got "
                f"{thread_id!r:.60}. Pass the config {json.dumps({'configurable': {'thread_id': '...'}})}."
            )
        joined, key_space = self.locate()
        key = thread_key(key_space, str(thread_id))
        ttl_ms = round(self.ttl * 1000) if self.ttl else None
        options = ThreadOptions(ttl=ttl_ms, keep_runs=self.keep_runs, leased=self.leased)
        return Thread(joined.partition_of(key), key, options)

    def delete_thread(self, thread_id: str) -> None:
        """Delete a thread's checkpoints and runs, and cancel whatever is running on it."""
        self.thread(thread_id).delete()

    adelete_thread = async_bridge.async_form(delete_thread)


class InMemorySaver(RedisSaver):
    """Keeps threads for as long as this object and its process live."""

    leased = True


MemorySaver = InMemorySaver  # This is its older name in LangGraph.
