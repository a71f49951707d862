"""Checkpointers: where threads are kept."""

import json
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from funcgraph_dist import waiting
from funcgraph_dist.storage.journal import Journal
from funcgraph_dist.storage.keys import thread_id_of, thread_key
from funcgraph_dist.storage.link import Link
from funcgraph_dist.storage.spaces import InSpace
from funcgraph_dist.types import Seconds, to_seconds

_LONGEST_THREAD_ID = 4096


class Thread:
    """Reads one thread."""

    def __init__(self, link: Link, key: str, options: dict[str, Any] | None = None) -> None:
        self.link = link
        self.options = options or {}  # the saver's, for `open_run`
        self.key = key

    @property
    def id(self) -> str:
        return thread_id_of(self.key)

    def get(self, fields: Sequence[str | int]) -> list[bytes | None]:
        """Checkpoints by number, or "head" (a number), "count" and "run" (an id)."""
        key = self.link.keys("thread", self.key)
        values: list[bytes | None] = self.link.read(("HMGET", key, *fields))[0]
        return values

    def journal(self, run_id: str) -> Journal:
        return Journal(self.link, run_id, self.key)

    def latest_run(self) -> dict[str, Any] | None:
        (run_id,) = self.get(["run"])
        return self.journal(run_id.decode()).run() if run_id else None

    def delete(self) -> None:
        self.link.request(("delete_thread", self.key))


class RedisSaver(InSpace):
    """Keeps threads in Redis until they are deleted, or until `ttl` seconds after their latest run has ended."""

    def __init__(self, *, ttl: Seconds | None = None) -> None:
        self.ttl = None if ttl is None else to_seconds(ttl, f"The ttl of {type(self).__name__}")

    def thread(self, thread_id: Any) -> Thread:
        if not isinstance(thread_id, str | int | UUID) or not 0 < len(str(thread_id)) <= _LONGEST_THREAD_ID:
            raise ValueError(
                f"A checkpointer needs a thread_id of 1 to {_LONGEST_THREAD_ID} characters, and got "
                f"{thread_id!r:.60}. Pass the config {json.dumps({'configurable': {'thread_id': '...'}})}."
            )
        link, space = self.locate()
        options: dict[str, Any] = {"leased": self.leased} | ({"ttl": round(self.ttl * 1000)} if self.ttl else {})
        return Thread(link, thread_key(space, str(thread_id)), options)

    def delete_thread(self, thread_id: str) -> None:
        """Delete a thread's checkpoints and runs, and cancel whatever is running on it."""
        self.thread(thread_id).delete()

    adelete_thread = waiting.async_form(delete_thread)


class InMemorySaver(RedisSaver):
    """Keeps threads for as long as this object and its process live."""

    leased = True


MemorySaver = InMemorySaver  # its older name in LangGraph
