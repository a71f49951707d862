"""Reading a run's journal, and writing it under a fence. Writes are queued, and return at once."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from funcgraph_dist import codec
from funcgraph_dist.errors import SerializationError, StorageError
from funcgraph_dist.storage.journal.records import Record, Spec
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Argument, Command, Fenced
from funcgraph_dist.storage.redis.partition import Partition

T = TypeVar("T")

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
    def __init__(self, partition: Partition, run_id: str, thread: str, fence: str = "") -> None:
        self.partition = partition
        self.run_id = run_id
        self.thread = thread  # its key, or "" without a checkpointer
        self.fence = fence
        self._together: list[Command[object]] | None = None
        self._stored: set[bytes] = set()

    def write(self, command: Fenced[object]) -> None:
        if self._together is None:
            self.partition.send(command.under(self.fence))
        else:
            self._together.append(command.under(self.fence))

    def ask(self, command: Fenced[T]) -> T:
        return self.partition.ask(command.under(self.fence))

    def put(self, field: str, value: Argument) -> None:
        self.write(commands.put_field(field=field, value=value))

    def delete(self, field: str) -> None:
        self.write(commands.delete_field(field=field))

    @contextlib.contextmanager
    def gathering(self) -> Iterator[list[Command[object]]]:
        """Writes are not sent meanwhile, but gathered in the list, for the caller to send as one batch."""
        gathered: list[Command[object]] = []
        self._together = gathered
        try:
            yield gathered
        finally:
            self._together = None

    def store(self, payload: bytes, data: bytes) -> bytes:
        """Make sure that the payload can be fetched. Equal values are stored once in a thread."""
        if payload is not data and payload not in self._stored:
            self.write(commands.put_blob(reference=payload, data=data))
            self._stored.add(payload)
        return payload

    def stow(self, data: bytes, inline: int = INLINE_BYTES) -> bytes:
        return self.store(payload_of(data, inline), data)

    def fetch(self, payload: bytes) -> bytes:
        if not is_reference(payload):
            return payload
        key = self.partition.keys("blobs", self.thread or self.run_id)
        data: bytes | None = self.partition.read(("HGET", key, payload))[0]
        if data is None:
            self.partition.flush()  # it may be this process's own write, still on its way
            data = self.partition.read(("HGET", key, payload))[0]
        if data is None:
            raise StorageError(f"A value of run {self.run_id} is gone from Redis: it was deleted, expired or lost.")
        self._stored.add(payload)
        return data

    def load(self, payload: bytes, what: str) -> Any:
        return decode(self.fetch(payload), what)

    def get(self, fields: Sequence[str], key: str = "journal") -> list[bytes | None]:
        name = self.partition.keys(key, self.run_id)
        values: list[bytes | None] = []
        for start in range(0, len(fields), 3 * _PAGE):
            page = fields[start : start + 3 * _PAGE]
            values += self.partition.read(("HMGET", name, *page))[0]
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
