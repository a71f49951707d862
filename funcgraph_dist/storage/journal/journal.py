"""Reading a run's journal, and writing it under a fence. Writes are queued, and return at once."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from funcgraph_dist import async_bridge
from funcgraph_dist.errors import SerializationError, StorageError
from funcgraph_dist.storage.blobs import objects
from funcgraph_dist.storage.blobs.blobs import Blobs
from funcgraph_dist.storage.blobs.payloads import INLINE_BYTES, is_reference, load, payload_of
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.held_writes import HeldWrites
from funcgraph_dist.storage.journal.records import Record, RunRecord, Spec
from funcgraph_dist.storage.journal.states import parse_states
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Argument, Command, Fenced
from funcgraph_dist.storage.redis.partition import Partition

T = TypeVar("T")
_Make: TypeAlias = Callable[[bytes], Fenced[None]]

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
        self._waiting = HeldWrites() if partition.settings.blob_url else None

    def write(self, command: Fenced[object]) -> None:
        if self._gathered is not None:
            self._gathered.append(command.under(self.fence))
        elif self._waiting:
            self._waiting.add(functools.partial(self.partition.send, command.under(self.fence)))
        else:
            self.partition.send(command.under(self.fence))

    def held_back(self) -> int:
        """How many writes are waiting for an upload to the bucket."""
        return len(self._waiting or ())

    def once_queued(self, callback: Callable[[], object]) -> None:
        """Call back when every write so far is in the outbox, which is at once unless some are held back."""
        if self._waiting:
            self._waiting.add(callback)
        else:
            callback()

    def _wait_until_queued(self) -> None:
        if self._waiting:
            queued = async_bridge.Promise[None]()
            self._waiting.add(lambda: queued.set_result(None))
            async_bridge.wait(queued)

    def flush(self) -> None:
        """Wait until Redis has this journal's writes, and all else that this process has sent."""
        self._wait_until_queued()
        self.partition.flush()

    def ask(self, command: Fenced[T]) -> T:
        self._wait_until_queued()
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

    def write_with_blob(self, reference: bytes, data: bytes, make: _Make) -> None:
        """`make` gives the command for an upload. It goes before any later write, which may name the reference."""
        if self._waiting is None or not objects.is_large(self.partition, data):
            # Gathered writes must apply together, so Redis must not have to ask for one of them again.
            self.write(self._in_pieces(reference, data, make, in_full=self._gathered is not None))
        elif self._gathered is not None:
            self._gathered += objects.aside(lambda: self._upload(reference, data, make, in_full=True))
        else:
            self._waiting.values[reference] = data
            self._waiting.add(functools.partial(self._upload_and_send, self._waiting, reference, data, make))

    def _in_pieces(self, reference: bytes, data: bytes, make: _Make, *, in_full: bool) -> Fenced[None]:
        command = make(self._blobs.upload(reference, data, in_full=in_full))
        command.in_full = lambda: make(self._blobs.upload(reference, data, in_full=True)).under(self.fence)
        return command

    def _upload(self, reference: bytes, data: bytes, make: _Make, *, in_full: bool) -> list[Command[object]]:
        """Put a value in the bucket, and return the commands that name it."""
        uploaded = objects.objects_in(self.partition).upload(self._blobs.owner, reference, data)
        if uploaded is None:
            return [self._in_pieces(reference, data, make, in_full=in_full).under(self.fence)]
        command = make(self._blobs.upload_of_object(reference, data, uploaded.record))
        command.stores_value = True
        return [command.under(self.fence), uploaded.release]

    def _upload_and_send(self, waiting: HeldWrites, reference: bytes, data: bytes, make: _Make) -> None:
        try:
            writes = self._upload(reference, data, make, in_full=False)
        except Exception as error:  # The author fails, so Redis refuses the writes that would name the value.
            writes = self.partition.give_up([make(b"").under(self.fence)], str(error))
        for command in writes:
            self.partition.send(command)
        waiting.values.pop(reference, None)

    def hold(self, payload: bytes) -> None:
        """The run is about to name a value that its thread has, which must then last for as long as the run does."""
        if self.thread and is_reference(payload) and payload not in self._held:
            self.write(commands.hold_blob(reference=payload))

    def stow(self, data: bytes, inline: int = INLINE_BYTES) -> bytes:
        """Store an encoded value, and return its payload."""
        return self.store(payload_of(data, self.cipher, inline), data)

    def fetch(self, payload: bytes) -> bytes:
        """The encoded value that a payload is, or refers to."""
        if not is_reference(payload):
            return self.cipher.open(payload)
        data = (self._waiting.values.get(payload) if self._waiting else None) or self._blobs.fetch(payload)
        if data is None:
            raise StorageError(
                f"A value of {f'run {self.run_id}' if self.run_id else 'the thread'} is gone from Redis: it was "
                "deleted, dropped by keep_runs, expired or lost."
            )
        return data

    def load(self, payload: bytes, what: str) -> Any:
        return load(self.fetch, payload, what)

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
