"""A graph's values between two supersteps, and how they are stored."""

import re
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from funcgraph_dist import codec
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import pack, unpack
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.types import CONF, Config


@dataclass(slots=True)
class Checkpoint:
    values: dict[str, Value] = field(default_factory=dict)
    next: list[str] = field(default_factory=list)  # The latest writes have triggered these nodes.
    step: int = -2
    source: str = ""
    id: str = ""
    parent: str = ""
    run: str = ""  # This run's journal says how the nodes of `next` fared.
    created_at: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)

    def stamp(self, number: int) -> None:
        """The id has the shape of a UUID and starts with the checkpoint's number in its thread."""
        rest = secrets.token_hex(12)
        self.id = f"{number:08x}-{rest[:4]}-{rest[4:8]}-{rest[8:12]}-{rest[12:]}"
        self.created_at = datetime.now(UTC).isoformat()

    def full_metadata(self) -> dict[str, Any]:
        return {**self.metadata, "source": self.source, "step": self.step, "parents": {}}

    def pack(self, journal: Journal) -> bytes:
        plain = (self.next, self.step, self.source, self.id, self.parent, self.run, self.created_at)
        return pack([store_all(self.values, journal), *plain, journal.cipher.seal(codec.dumps(self.metadata))])

    @classmethod
    def unpack(cls, journal: Journal, data: bytes) -> Self:
        payloads, *rest = unpack(data)
        rest[-1] = codec.loads(journal.cipher.open(rest[-1], "A checkpoint"))
        return cls(stored_all(payloads, journal), *rest)


def store_all(values: dict[str, Value], journal: Journal) -> dict[str, bytes]:
    return {name: value.store(journal) for name, value in values.items()}


def stored_all(payloads: dict[str, bytes], journal: Journal) -> dict[str, Value]:
    return {name: Value.stored(journal, payload, f"the channel {name!r}") for name, payload in payloads.items()}


def number_of(checkpoint_id: object) -> int:
    if not re.match(r"[0-9a-f]{8}-", str(checkpoint_id)):
        raise ValueError(f"{checkpoint_id!r} is not a checkpoint_id. Take one from get_state() or get_state_history().")
    return int(str(checkpoint_id)[:8], 16)


def pointer(thread_id: str | None, checkpoint_id: str | None, ns: str = "") -> Config:
    """The config that names a checkpoint."""
    return {CONF: {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}}


def is_plain(item: object) -> bool:
    """Whether a tag, or a key or value of metadata, is simple enough to be kept with a checkpoint or a run."""
    return type(item) in (str, bool, float) or (type(item) is int and abs(item) < 2**63)
