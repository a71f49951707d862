"""Reading a run's journal, and writing it under a fence. Writes are queued, and return at once."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from funcgraph_dist.errors import SerializationError, StorageError
from funcgraph_dist.storage.blobs.blobs import Blobs
from funcgraph_dist.storage.blobs.payloads import INLINE_BYTES, decode, is_reference, payload_of
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.records import Record, RunRecord, Spec
from funcgraph_dist.storage.journal.states import parse_states
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Argument, Command, Fenced
from funcgraph_dist.storage.redis.partition import Partition

T = TypeVar("T")

_FIELDS_PER_READ = 3000


class Journal:
    def __init__(self, partition: Partition, run_id: str, thread: str, fence: str = "") -> None:
        self.partition = partition
        self.cipher = partition.cipher
        self.run_id = run_id
        self.thread = thread  # This is the thread's key, or "" for a run without a checkpointer.
        self.fence = fence
        self._gathered: list[Command[object]] | None = None
        self._blobs = Blobs(partition, thread or run_id)
        self._held: set[bytes] = set()  # The run is known to hold these references.

    def write(self, command: Fenced[object]) -> None:
        if self._gathered is None:
            self.partition.send(command.under(self.fence))
        else:
            self._gathered.append(command.under(self.fence))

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
        self._gathered = gathered
        try:
            yield gathered
        finally:
            self._gathered = None

    def store(self, payload: bytes, data: bytes) -> bytes:
        """Make sure that the payload can be fetched. Equal values are stored once in a thread."""
        if payload is not data and is_reference(payload) and payload not in self._held:
            self.write_with_blob(payload, data, lambda upload: commands.put_blob(upload=upload))
            self._held.add(payload)
        return payload

    def write_with_blob(self, reference: bytes, data: bytes, make: Callable[[bytes], Fenced[None]]) -> None:
        """`make` gives the command for an upload. It goes before any later write, which may name the reference."""
        # Gathered writes must apply together, so Redis must not have to ask for one of them again.
        command = make(self._blobs.upload(reference, data, in_full=self._gathered is not None))
        command.in_full = lambda: make(self._blobs.upload(reference, data, in_full=True)).under(self.fence)
        self.write(command)

    def hold(self, payload: bytes) -> None:
        """The run is about to name a value that its thread has, which must then last for as long as the run does."""
        if self.thread and is_reference(payload) and payload not in self._held:
            self.write(commands.hold_blob(reference=payload))

    def stow(self, data: bytes, inline: int = INLINE_BYTES) -> bytes:
        """Store an encoded value, and return its payload."""
        return self.store(payload_of(data, self.cipher, inline), data)

    def fetch(self, payload: bytes) -> bytes:
        """The encoded value that a payload is, or refers to."""
        data = self._blobs.fetch(payload) if is_reference(payload) else self.cipher.open(payload)
        if data is None:
            raise StorageError(
                f"A value of {f'run {self.run_id}' if self.run_id else 'the thread'} is gone from Redis: it was "
                "deleted, dropped by keep_runs, expired or lost."
            )
        return data

    def load(self, payload: bytes, what: str) -> Any:
        return decode(self.fetch(payload), what)

    def get(self, names: Sequence[str], key: str = "journal") -> list[bytes | None]:
        redis_key = self.partition.keys(key, self.run_id)
        values: list[bytes | None] = []
        for start in range(0, len(names), _FIELDS_PER_READ):
            page = names[start : start + _FIELDS_PER_READ]
            values += self.partition.read(("HMGET", redis_key, *page))[0]
        return values

    def _parse(self, stored: Sequence[bytes | None]) -> list[Any]:
        try:
            return parse_states(stored)
        except ValueError:
            raise SerializationError(
                f"A record of run {self.run_id} in Redis is corrupt. Run the thread with new input."
            ) from None

    def run(self) -> RunRecord | None:
        """The run's record, or None if it has been deleted or has expired."""
        (text,) = self.get([fields.RUN])
        record: RunRecord | None = self._parse([text])[0]
        if not record or record.get("deleted"):
            return None
        return record

    def records(self, names: Sequence[str]) -> list[Record]:
        values = self.get([field for name in names for field in (name, fields.state(name), fields.outcome(name))])
        states = self._parse(values[1::3])
        return [
            Record(name, Spec.unpack(spec), state, state.get("outcome", outcome or b""))
            for name, spec, state, outcome in zip(names, values[::3], states, values[2::3], strict=True)
            if spec
        ]

    def scope(self, scope_id: str) -> tuple[list[Record], int]:
        """A caller's records in the order it made them, and the number that its next one takes."""
        (text,) = self.get([fields.length(scope_id)])
        length = int(text or 0)
        return self.records([fields.record(scope_id, n) for n in range(length)]), length
