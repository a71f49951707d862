"""Reading a run's journal, and writing it under a fence. Writes are queued, and return at once."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.errors import SerializationError, StorageError
from funcgraph_dist.storage.link import Link
from funcgraph_dist.storage.outbox import Op
from funcgraph_dist.storage.records import Record, Spec

# A payload is an encoded value or, for a large one, a reference to a blob. No msgpack value starts with this byte.
_REFERENCE = 0xC1
INLINE_BYTES = 8192
_PAGE = 1000


def encode(value: Any, what: str) -> bytes:
    try:
        return codec.dumps(value)
    except SerializationError as error:
        raise SerializationError(f"Cannot encode {what}: {error}") from None


def decode(data: bytes, what: str) -> Any:
    try:
        return codec.loads(data)
    except SerializationError as error:
        raise SerializationError(f"Cannot decode {what}: {error}") from None


def payload_of(data: bytes, inline: int = INLINE_BYTES) -> bytes:
    return data if len(data) <= inline else bytes([_REFERENCE]) + hashlib.sha256(data).digest()


def is_reference(payload: bytes) -> bool:
    return len(payload) == 33 and payload[0] == _REFERENCE


class Journal:
    def __init__(self, link: Link, run_id: str, thread: str, fence: str = "") -> None:
        self.link = link
        self.run_id = run_id
        self.thread = thread  # its key, or "" without a checkpointer
        self.fence = fence
        self.held_back: list[Op] | None = None  # while it is a list, writes gather here, to be sent as one batch
        self._stored: set[bytes] = set()

    def write(self, verb: str, *arguments: Any) -> None:
        if self.held_back is None:
            self.link.send((verb, self.fence, *arguments))
        else:
            self.held_back.append((verb, self.fence, *arguments))

    def request(self, verb: str, *arguments: Any) -> list[bytes]:
        return self.link.request((verb, self.fence, *arguments))

    def store(self, payload: bytes, data: bytes) -> bytes:
        """Make sure that the payload can be fetched. Equal values are stored once in a thread."""
        if payload is not data and payload not in self._stored:
            self.write("put_blob", payload, data)
            self._stored.add(payload)
        return payload

    def stow(self, data: bytes, inline: int = INLINE_BYTES) -> bytes:
        return self.store(payload_of(data, inline), data)

    def fetch(self, payload: bytes) -> bytes:
        if not is_reference(payload):
            return payload
        key = self.link.keys("blobs", self.thread or self.run_id)
        data: bytes | None = self.link.read(("HGET", key, payload))[0]
        if data is None:
            self.link.request()  # it may be this process's own write, still on its way
            data = self.link.read(("HGET", key, payload))[0]
        if data is None:
            raise StorageError(f"A value of run {self.run_id} is gone from Redis: it was deleted, expired or lost.")
        self._stored.add(payload)
        return data

    def load(self, payload: bytes, what: str) -> Any:
        return decode(self.fetch(payload), what)

    def get(self, fields: Sequence[str], key: str = "journal") -> list[bytes | None]:
        name = self.link.keys(key, self.run_id)
        values: list[bytes | None] = []
        for start in range(0, len(fields), 3 * _PAGE):
            page = fields[start : start + 3 * _PAGE]
            values += self.link.read(("HMGET", name, *page))[0]
        return values

    def _parse(self, *texts: bytes) -> list[dict[str, Any]]:
        with contextlib.suppress(ValueError):
            parsed: list[Any] = json.loads(b"[%b]" % b",".join(texts))
            if len(parsed) == len(texts) and all(type(each) is dict for each in parsed):
                return parsed
        raise SerializationError(f"A record of run {self.run_id} in Redis is corrupt. Run the thread with new input.")

    def run(self) -> dict[str, Any] | None:
        """The run's record, or None if it has been deleted or has expired."""
        (text,) = self.get(["run"])
        record = self._parse(text)[0] if text else None
        return None if not record or record.get("deleted") else record

    def records(self, names: Sequence[str]) -> list[Record]:
        values = self.get([field for name in names for field in (name, f"{name}:state", f"{name}:outcome")])
        states = self._parse(*(state or b"{}" for state in values[1::3]))
        return [
            Record(name, Spec.unpack(spec), state, outcome or b"")
            for name, spec, state, outcome in zip(names, values[::3], states, values[2::3], strict=True)
            if spec
        ]

    def scope(self, scope: str) -> tuple[list[Record], int]:
        """A caller's records in the order it made them, and the number that its next one takes."""
        (text,) = self.get([f"{scope}.length"])
        length = int(text or 0)
        return self.records([f"{scope}.{n}" for n in range(length)]), length
