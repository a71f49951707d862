"""A checkpointer for LangGraph's own graphs, on plain Redis."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send

from funcgraph_dist import async_bridge, codec
from funcgraph_dist.errors import SerializationError, StorageError
from funcgraph_dist.langgraph import journals
from funcgraph_dist.storage.graphs import GraphThread, Record, Write, graph_threads, name_of
from funcgraph_dist.storage.key_spaces import InKeySpace
from funcgraph_dist.storage.redis.keys import thread_key

if TYPE_CHECKING:
    from langgraph.checkpoint.base import DeltaChannelHistory

# Untyped, so that the async methods keep the signatures that the base class declares.
_async_form: Any = async_bridge.async_form
_async_iterator_form: Any = async_bridge.async_iterator_form

codec.register_type(
    Send, lambda send: [send.node, send.arg, send.timeout], lambda parts: Send(parts[0], parts[1], timeout=parts[2])
)


class _Codec(SerializerProtocol):
    """LangGraph's default serializer imports and calls whatever the data names. This one does neither."""

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        return "funcgraph", codec.dumps(obj)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] != "funcgraph":
            raise SerializationError(f"It was saved by another serializer, as {data[0]!r:.40}. Pass that as serde=.")
        return codec.loads(data[1])


class RedisCheckpointSaver(BaseCheckpointSaver[str], InKeySpace):
    """Keeps the threads of a `StateGraph` or an agent in Redis until they are deleted. Sync and async."""

    def __init__(self, *, serde: SerializerProtocol | None = None) -> None:
        super().__init__(serde=serde or _Codec())

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> BaseCheckpointSaver[str]:
        return self if isinstance(self.serde, _Codec) else super().with_allowlist(extra_allowlist)

    def get_next_version(self, current: str | None, channel: None) -> str:
        # Values are stored by version, so two forks of a checkpoint must never arrive at the same one.
        return f"{int(str(current or 0).partition('.')[0]) + 1:016}.{secrets.token_hex(8)}"

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        thread, ns, id = self._find(config)
        while record := thread.record(ns, id):
            if found := self._tuple(thread, record):
                return found
        return None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Generator[CheckpointTuple, None, None]:
        """Checkpoints, newest first. Without a thread_id, those of one thread after another."""
        given = (config or {}).get("configurable", {})
        threads = [self._thread(given["thread_id"])] if "thread_id" in given else self._threads()
        ns, id = given.get("checkpoint_ns"), given.get("checkpoint_id")
        end = before["configurable"].get("checkpoint_id") if before else None
        if limit is not None and limit <= 0:
            return
        count = 0
        for thread in threads:
            records: Iterable[Record | None]
            records = [thread.record(ns, id)] if id and ns is not None else thread.history(ns, end)
            for record in records:
                if not record or (id and record.id != id) or (end and record.id >= end):
                    continue
                if filter:
                    metadata = self._load(thread, "the metadata", record.metadata)
                    if any(metadata.get(key) != value for key, value in filter.items()):
                        continue
                if found := self._tuple(thread, record):
                    yield found
                    if (count := count + 1) == limit:
                        return

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        thread, ns, parent = self._find(config)
        id, values, versions = checkpoint["id"], checkpoint["channel_values"], checkpoint["channel_versions"]
        metadata = get_checkpoint_metadata(config, metadata)
        record = Record(
            ns=ns,
            id=id,
            parent=parent,
            run=str(metadata.get("run_id") or ""),
            values={channel: name_of("v", ns, channel, versions.get(channel, id)) for channel in values},
            deltas=[channel for channel in metadata.get("counters_since_delta_snapshot") or () if channel in versions],
            checkpoint=self._dump(thread, "the checkpoint", {**checkpoint, "channel_values": {}}),
            metadata=self._dump(thread, "the metadata", metadata),
        )

        def dump(channels: Iterable[str]) -> dict[str, bytes]:
            return {channel: self._dump(thread, f"the channel {channel!r}", values[channel]) for channel in channels}

        if not thread.put(record, dump(each for each in values if each in new_versions or each not in versions)):
            thread.put(record, dump(values))  # The parent was deleted, or came from another checkpointer.
        return _config(thread, ns, id)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        thread, ns, _ = self._find(config)
        stored = [
            Write(task_path, task_id, WRITES_IDX_MAP.get(to, at), to, self._dump(thread, f"a write to {to!r}", value))
            for at, (to, value) in enumerate(writes)
        ]
        thread.put_writes(ns, config["configurable"]["checkpoint_id"], stored)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """As the inherited method, but reading ancestors a page at a time and decoding only these channels."""
        thread, ns, id = self._find(config)
        histories: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
        if not (record := thread.record(ns, id)) or not (line := thread.sources(record, channels)[::-1]):
            return histories
        starts = {channel: at for at, each in enumerate(line) for channel in each.values if channel in histories}
        if not (loaded := thread.load(line, [line[at].values[channel] for channel, at in starts.items()])):
            raise StorageError(f"Checkpoint {record.id} of thread {thread.id!r} was deleted while it was being read.")
        for channel, seed in zip(starts, loaded[1], strict=True):
            histories[channel]["seed"] = self._load(thread, f"the channel {channel!r}", seed)
        for at, writes in enumerate(loaded[0]):
            for write in writes:
                if write.channel in histories and at >= starts.get(write.channel, 0):
                    histories[write.channel]["writes"].append(self._pending(thread, write))
        return histories

    def delete_thread(self, thread_id: str) -> None:
        """Delete a thread, and cancel and delete the calls that its nodes made to our tasks."""
        self._thread(thread_id).delete()
        journals.delete(thread_id)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self._thread(source_thread_id).copy_to(self._thread(target_thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete the checkpoints of these runs, unless a later checkpoint's delta channel is rebuilt from them."""
        runs, plans = set(_ids(run_ids, "run_ids")) - {""}, []
        for thread in {each.id: each for run in runs for each in self._threads(run)}.values():
            records = [*thread.history(None)]
            doomed = {(each.ns, each.id): each for each in records if each.run in runs}
            kept, deltas = [each for each in records if each.run not in runs], _deltas(records)
            for each in kept:
                if (parent := doomed.get((each.ns, each.parent or ""))) and (lost := deltas[each.ns] - {*each.values}):
                    raise ValueError(
                        f"Cannot delete run {parent.run}: later checkpoints of thread {thread.id!r} rebuild the "
                        f"channel {min(lost)!r} from its writes. Delete the later runs too, or use prune()."
                    )
            plans.append((thread, [*doomed.values()], kept))
        for thread, gone, kept in plans:
            thread.drop(gone, kept)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Delete threads, or all but each namespace's latest checkpoint and those that its delta channels need."""
        if strategy not in ("keep_latest", "delete"):
            raise ValueError(f"There is no pruning strategy {strategy!r}. Use 'keep_latest' or 'delete'.")
        for thread in map(self._thread, _ids(thread_ids, "thread_ids")):
            if strategy == "delete":
                self.delete_thread(thread.id)
                continue
            records = [*thread.history(None)]
            kept, deltas = [], _deltas(records)
            for latest in {each.ns: each for each in reversed(records)}.values():
                kept += [latest, *thread.sources(latest, deltas[latest.ns] - {*latest.values})]
            spared = {(each.ns, each.id) for each in kept}
            thread.drop([each for each in records if (each.ns, each.id) not in spared], kept)

    aget_tuple = _async_form(get_tuple)
    alist = _async_iterator_form(list)
    aput = _async_form(put)
    aput_writes = _async_form(put_writes)
    aget_delta_channel_history = _async_form(get_delta_channel_history)
    adelete_thread = _async_form(delete_thread)
    acopy_thread = _async_form(copy_thread)
    adelete_for_runs = _async_form(delete_for_runs)
    aprune = _async_form(prune)

    def _thread(self, thread_id: object) -> GraphThread:
        if thread_id is None:
            raise ValueError("A checkpointer needs a thread_id. Pass the config {'configurable': {'thread_id': ...}}.")
        joined, key_space = self.locate()
        key = thread_key(key_space, str(thread_id))
        return GraphThread(joined.partition_of(key), key)

    def _threads(self, run: str = "") -> Iterable[GraphThread]:
        joined, key_space = self.locate()
        return graph_threads(joined.home, key_space, run)

    def _find(self, config: RunnableConfig) -> tuple[GraphThread, str, str | None]:
        given = config.get("configurable", {})
        return self._thread(given.get("thread_id")), given.get("checkpoint_ns") or "", given.get("checkpoint_id")

    def _tuple(self, thread: GraphThread, record: Record) -> CheckpointTuple | None:
        if not (loaded := thread.load([record], record.values.values())):
            return None
        (writes,), values = loaded
        checkpoint = self._load(thread, "the checkpoint", record.checkpoint)
        for channel, value in zip(record.values, values, strict=True):
            checkpoint["channel_values"][channel] = self._load(thread, f"the channel {channel!r}", value)
        return CheckpointTuple(
            _config(thread, record.ns, record.id),
            checkpoint,
            self._load(thread, "the metadata", record.metadata),
            _config(thread, record.ns, record.parent) if record.parent else None,
            [self._pending(thread, write) for write in writes],
        )

    def _pending(self, thread: GraphThread, write: Write) -> tuple[str, str, Any]:
        return write.task_id, write.channel, self._load(thread, f"a write to {write.channel!r}", write.value)

    def _dump(self, thread: GraphThread, what: str, value: Any) -> bytes:
        try:
            # A named tuple, which would be stored without complaint and come back as the channel's whole value.
            if type(value).__name__ == "_TranscriptWrite":
                raise SerializationError("A TranscriptChannel is not supported. Use a DeltaChannel or a reducer.")
            kind, data = self.serde.dumps_typed(value)
        except SerializationError as error:
            raise SerializationError(f"Cannot save {what} of thread {thread.id!r}. {error}") from error
        return kind.encode() + b"\0" + data

    def _load(self, thread: GraphThread, what: str, stored: bytes) -> Any:
        kind, _, data = stored.partition(b"\0")
        try:
            return self.serde.loads_typed((kind.decode(), data))
        except SerializationError as error:
            raise SerializationError(f"Cannot load {what} of thread {thread.id!r}. {error}") from error


def _config(thread: GraphThread, ns: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread.id, "checkpoint_ns": ns, "checkpoint_id": id}}


def _ids(ids: Sequence[str], name: str) -> list[str]:
    if isinstance(ids, str):  # Each of its letters would be taken for an id, and deleted.
        raise TypeError(f"{name} must be a list of ids, not one string. Pass [{ids!r:.60}].")
    return [str(id) for id in ids]


def _deltas(records: Iterable[Record]) -> dict[str, set[str]]:
    """The delta channels of each namespace. A checkpoint made by hand may not name them, so all are asked."""
    deltas: dict[str, set[str]] = {}
    for record in records:
        deltas.setdefault(record.ns, set()).update(record.deltas)
    return deltas
