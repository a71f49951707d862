"""Threads of LangGraph's own graphs, as bytes.

A thread is a hash and an index in the order of names. A name is a letter and some quoted parts, joined by spaces:

    c ns id               a checkpoint's record; in both
    w ns id task index    a pending write; in both
    v ns channel version  a channel's value, shared by every checkpoint that has this version; in the hash
    a id ns               a checkpoint, in the order of all namespaces together; in the index
    r run                 a run that wrote here; in the index

A large value or write is a reference to a blob, which its field holds.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias
from urllib.parse import quote, unquote

from funcgraph_dist import codec
from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage.blobs import objects
from funcgraph_dist.storage.blobs.blobs import Blobs
from funcgraph_dist.storage.blobs.payloads import is_reference, payload_of
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Command
from funcgraph_dist.storage.redis.commands import GraphWrite, Stored
from funcgraph_dist.storage.redis.keys import thread_id_of
from funcgraph_dist.storage.redis.partition import Partition

MOST_CHANNELS = 3000  # Lua can pass a command fewer than 8,000 arguments.
_NAMES_PER_COMMAND = 1000
_PAGE = 100
_INLINE_BYTES = 2048

_Make: TypeAlias = Callable[[Callable[[bytes], bytes]], Command[Stored]]


class Record(NamedTuple):
    """A checkpoint without its values."""

    ns: str
    id: str
    parent: str | None
    run: str
    values: dict[str, str]  # This has the name of each channel's value.
    deltas: list[str]  # Wherever these channels have no value, they are rebuilt from the writes of ancestors.
    checkpoint: bytes
    metadata: bytes


class Write(NamedTuple):
    """The first three fields are the order in which LangGraph applies writes."""

    task_path: str
    task_id: str
    # This is negative for errors, interrupts and answers, of which the latest counts. Otherwise the first does.
    position: int
    channel: str
    value: bytes


def name_of(*parts: object) -> str:
    return " ".join(quote(str(part), safe="", errors="surrogatepass") for part in parts)


def _parts(name: str) -> list[str]:
    return [unquote(part, errors="surrogatepass") for part in name.split(" ")]


def _names(
    partition: Partition, key: str, under: str, below: str | None = None, page: int = _PAGE
) -> Iterator[list[str]]:
    """Pages of the names that extend `under`, last first. `below` is a bound as ZRANGEBYLEX takes it."""
    bound = below or f"({under}!"
    while found := partition.read(("ZREVRANGEBYLEX", key, bound, f"[{under} ", "LIMIT", 0, page))[0]:
        names = [name.decode() for name in found]
        yield names
        if len(names) < page:
            return
        bound = f"({names[-1]}"


class GraphThread:
    def __init__(self, partition: Partition, key: str) -> None:
        self._partition, self._key = partition, key
        self._hash, self._index = partition.keys("graph", key), partition.keys("graph_index", key)
        self._blobs = Blobs(partition, f"graph {key}")
        self._cipher = partition.cipher
        self.id = thread_id_of(key)

    # Reading

    def _get(self, names: Sequence[str]) -> list[bytes | None]:
        found: list[bytes | None] = self._partition.read(("HMGET", self._hash, *names))[0]
        return found

    def _records(self, names: Sequence[str]) -> list[Record]:
        return [Record(*codec.loads(self._cipher.open(each))) for each in self._get(names) if each]

    def record(self, ns: str, id: str | None) -> Record | None:
        """That checkpoint, or without an id the latest."""
        return next(iter(self._records([name_of("c", ns, id)]) if id else self.history(ns, page=1)), None)

    def history(self, ns: str | None, before: str | None = None, page: int = _PAGE) -> Iterator[Record]:
        """The checkpoints of one namespace or of all, newest first."""
        under = "a" if ns is None else name_of("c", ns)
        for names in _names(self._partition, self._index, under, before and f"({under} {name_of(before)}", page):
            yield from self._records(names if ns is not None else [name_of("c", *_parts(n)[:0:-1]) for n in names])

    def sources(self, record: Record, channels: Collection[str]) -> list[Record]:
        """A checkpoint's ancestors, newest first, until each of the channels has had a value in one."""
        line, left, page = [record], set(channels), dict[str, Record]()
        while left and (parent := line[-1].parent):
            if parent not in page:
                # Parents are mostly neighbours, so one read serves many; a fork's may be anywhere.
                under = name_of("c", record.ns)
                names = next(_names(self._partition, self._index, under, f"[{under} {name_of(parent)}"), [under])
                page = {each.id: each for each in self._records(names)}
            if parent not in page or parent == line[-1].id:
                break
            line.append(page[parent])
            left.difference_update(page[parent].values)
        return line[1:]

    def _write_names(self, records: Sequence[Record]) -> list[list[str]]:
        unders = [name_of("w", record.ns, record.id) for record in records]
        found = self._partition.read(*(("ZRANGEBYLEX", self._index, f"[{under} ", f"({under}!") for under in unders))
        return [[name.decode() for name in names] for names in found]

    def _fetch(self, payload: bytes) -> bytes | None:
        return self._blobs.fetch(payload) if is_reference(payload) else self._cipher.open(payload)

    def load(self, records: Sequence[Record], values: Collection[str]) -> tuple[list[list[Write]], list[bytes]] | None:
        """The writes of each checkpoint, and the named values. None if a checkpoint has been deleted meanwhile."""
        writes = self._write_names(records)
        # One command, so that a checkpoint is seen whole or not at all.
        names = [*(name_of("c", each.ns, each.id) for each in records), *values, *(n for ns in writes for n in ns)]
        stored = (each and self._fetch(each) for each in self._get(names))
        found = {name: each for name, each in zip(names, stored, strict=True) if each}
        if len(found) < len(set(names)) and not all(self._get(names[: len(records)])):
            return None
        if missing := [name for name in names if name not in found]:
            raise StorageError(
                f"Checkpoint {records[0].id} of thread {self.id!r} has lost its part {missing[0]!r}: it was made "
                "from a checkpoint that was being pruned. Carry on from another checkpoint, or delete the thread."
            )
        loaded = [sorted(Write(*codec.loads(found[name])) for name in names) for names in writes]
        return loaded, [found[name] for name in values]

    # Writing

    def _store(self, command: Command[Stored], *more: Command[Stored]) -> Stored:
        outcome = self._partition.ask(command, *more)
        if outcome == "full":
            raise StorageError(
                f"Cannot save thread {self.id!r}: Redis is out of memory. Raise its maxmemory, or delete threads."
            )
        return outcome

    def _store_values(self, *makes: _Make) -> Stored:
        """Several commands apply together, so Redis must not have to ask for one of them again."""
        with objects.uploading(self._partition, self._blobs.owner) as upload:
            return self._store(*(self._command(make, upload, in_full=len(makes) > 1) for make in makes))

    def _command(self, make: _Make, upload: objects.Upload, *, in_full: bool) -> Command[Stored]:
        """`make` is given the function that turns a value into what is sent for it."""

        def send_as(data: bytes) -> bytes:
            payload = data and payload_of(data, self._cipher, _INLINE_BYTES)
            if not is_reference(payload):
                return payload
            if record := upload(payload, data):
                return self._blobs.upload_of_object(payload, data, record)
            return self._blobs.upload(payload, data, in_full=in_full)

        command = make(send_as)
        command.in_full = lambda: self._command(make, upload, in_full=True)
        return command

    def put(self, record: Record, values: Mapping[str, bytes]) -> bool:
        """Store a checkpoint and the given channels' values. False, storing nothing, if another value is missing."""
        if len(record.values) > MOST_CHANNELS:
            raise ValueError(
                f"Cannot save thread {self.id!r}: {len(record.values)} channels have a value, and the limit is "
                f"{MOST_CHANNELS}. Gather some of them in a dict."
            )

        def make(send_as: Callable[[bytes], bytes]) -> Command[Stored]:
            return commands.graph_put(
                thread=self._key,
                ns=name_of(record.ns),
                checkpoint_id=name_of(record.id),
                run=name_of(record.run),
                record=self._cipher.seal(codec.dumps(list(record))),
                values={name: send_as(values.get(channel, b"")) for channel, name in record.values.items()},
            )

        return self._store_values(make) == "stored"

    def put_writes(self, ns: str, id: str, writes: Sequence[Write]) -> None:
        def make(page: Sequence[Write], send_as: Callable[[bytes], bytes]) -> Command[Stored]:
            stored = [
                GraphWrite(
                    name_of("w", ns, id, each.task_id, each.position),
                    send_as(codec.dumps(list(each))),
                    each.position < 0,
                )
                for each in page
            ]
            return commands.graph_put_writes(thread=self._key, writes=stored)

        pages = [writes[at : at + _NAMES_PER_COMMAND] for at in range(0, len(writes), _NAMES_PER_COMMAND)]
        if pages:
            # They apply together, since a task with only some of its writes would be taken for finished.
            self._store_values(*(functools.partial(make, page) for page in pages))

    def drop(self, doomed: Sequence[Record], kept: Sequence[Record]) -> None:
        """Delete checkpoints, with whatever the kept ones do not share."""

        def shared(records: Sequence[Record]) -> set[str]:
            return {name for each in records for name in (*each.values.values(), "r ", name_of("r", each.run))}

        # Records go first, so that a reader never finds one without its parts.
        names = [name for each in doomed for name in (name_of("c", each.ns, each.id), name_of("a", each.id, each.ns))]
        names += [name for writes in self._write_names(doomed) for name in writes]
        names += shared(doomed) - shared(kept)
        names = list(dict.fromkeys(names))  # A name that came twice would let go of its blob twice.
        for at in range(0, len(names), _NAMES_PER_COMMAND):
            self._partition.ask(commands.graph_drop(thread=self._key, names=names[at : at + _NAMES_PER_COMMAND]))

    def delete(self) -> None:
        while self._partition.ask(commands.graph_delete(thread=self._key)):
            pass

    def copy_to(self, target: "GraphThread") -> None:
        if target._store(commands.graph_copy(source=self._key, target=target._key)) == "exists":
            raise ValueError(f"Cannot copy to the thread {target.id!r}: it exists. Delete it, or choose another id.")


def graph_threads(partition: Partition, key_space: str, run: str = "") -> Iterator[GraphThread]:
    """The threads that a run wrote to, or all of them."""
    for names in _names(partition, partition.keys("graph_threads", key_space), name_of(run)):
        for name in names:
            yield GraphThread(partition, name.partition(" ")[2])
