"""Turning a run's events into stream chunks. `stream()` and `Run.stream()` both read the log in Redis."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import msgpack

from funcgraph_dist import async_bridge
from funcgraph_dist.calls.log import STORED
from funcgraph_dist.errors import StorageError
from funcgraph_dist.pregel.execution import update_chunk
from funcgraph_dist.runs.ending import interrupts_of
from funcgraph_dist.storage.journal import events, fields, records
from funcgraph_dist.storage.journal.events import Event
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import Spec
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.run_index import time_of
from funcgraph_dist.types import INTERRUPT, Chunk, Interrupt, StreamMode

MODES: tuple[StreamMode, ...] = get_args(StreamMode)
# A cursor holds a mode's place in this order, so the order must not change.
_ORDER: tuple[StreamMode, ...] = ("updates", "values", "custom", "messages", "tasks", "checkpoints", "debug")
_RESULTS = {"done", "cached"}
_CALL_EVENTS = {"call", "failed", "paused", *records.FAULTS, *_RESULTS}


def modes_of(stream_mode: str | Sequence[str]) -> set[str]:
    modes = {stream_mode} if isinstance(stream_mode, str) else set(stream_mode)
    if unknown := modes.difference(MODES):
        raise ValueError(f"There is no stream_mode {unknown.pop()!r}. Use any of {', '.join(MODES)}.")
    return modes


def position_of(cursor: str, run_id: str) -> tuple[int, int]:
    """The event that a chunk came from, and its mode's place; one event can give a chunk in each mode."""
    found = re.fullmatch(rf"{run_id}:(\d{{1,15}}):(\d)", str(cursor))
    if not found:
        raise ValueError(f"{cursor!r} is not a cursor of run {run_id}. Pass `chunk.cursor` from this run's stream.")
    return int(found[1]), int(found[2])


def pages(
    journal: Journal, after: int, is_over: Callable[[int], bool], *, ask_always: bool = False
) -> Iterator[list[Event]]:
    """Events as they come. `is_over(latest read)` is asked if the log may have ended, or before every wait."""
    partition, ended = journal.partition, False
    while True:
        page = events.read(journal, after)
        if page:
            after, ended = page[-1].number, ended or any(event.kind == "end" for event in page)
            yield page
        if len(page) == events.PAGE:
            continue
        with partition.news.expect(journal.run_id) as news:
            if (ask_always or ended or not page) and is_over(after):
                return
            partition.send(commands.follow_events(run_id=journal.run_id, seen=after))
            async_bridge.wait(news, partition.news.patience(2))


class Chunks:
    """Makes the chunks of some modes from pages of events, for a reader at the nested graph `ns`."""

    def __init__(
        self,
        journal: Journal,
        modes: set[str],
        *,
        subgraphs: bool,
        ns: tuple[str, ...] = (),
        stash: dict[bytes, Any] | None = None,
    ) -> None:
        self._journal = journal
        self._modes = modes
        self._kinds = modes | ({"tasks", "checkpoints"} if "debug" in modes else set())
        self._subgraphs = subgraphs
        self._ns = ns
        self._stash = {} if stash is None else stash
        self._surroundings: dict[str, dict[str, Any]] = {}

    def of(self, page: list[Event]) -> Iterator[Chunk]:
        wanted = self._wanted_call_events()
        names = [event.subject for event in page if event.kind in wanted]
        calls = {record.name: record for record in self._journal.records(names)}
        for event in page:
            if event.kind in wanted:
                if (call := calls.get(event.subject)) is None:
                    raise events.too_old(self._journal, event.number - 1)
                yield from self._of_call(event, call.spec, call.outcome)
            elif event.kind == "gap" and self._kinds & {"custom", "messages"}:
                raise StorageError(
                    f"Redis was out of memory, so run {self._journal.run_id} lost chunks here. Raise its maxmemory. "
                    f"To read what follows, pass after={f'{self._journal.run_id}:{event.number}:0'!r}."
                )
            elif event.kind in self._kinds or event.kind == "interrupt":
                yield from self._of_emitted(event)

    def _wanted_call_events(self) -> set[str]:
        if "tasks" in self._kinds:
            return _CALL_EVENTS
        return _RESULTS if "updates" in self._kinds else set()

    def _shows(self, ns: tuple[str, ...]) -> bool:
        return ns == self._ns or (self._subgraphs and ns[: len(self._ns)] == self._ns)

    def _of_emitted(self, event: Event) -> Iterator[Chunk]:
        unpacker = msgpack.Unpacker(
            ext_hook=self._read_value, max_buffer_size=0, strict_map_key=False, unicode_errors="surrogatepass"
        )
        unpacker.feed(event.payload)
        unpacker.read_array_header()
        if not self._shows(ns := tuple(unpacker.unpack())):
            return
        data = unpacker.unpack()
        if event.kind != "interrupt":
            yield from self._chunks(event, ns, int(event.subject), {event.kind: data})
            return
        asked = {INTERRUPT: tuple(Interrupt(*each) for each in data[0])}
        yield from self._chunks(event, ns, 0, {"updates": asked, "values": (data[1] or {}) | asked})

    def _read_value(self, code: int, data: bytes) -> Any:
        if code == STORED:
            return self._journal.load(data, "a chunk of the stream")
        return self._stash.pop(data) if data in self._stash else data.decode()

    def _of_call(self, event: Event, spec: Spec, result: bytes) -> Iterator[Chunk]:
        journal, name = self._journal, records.short_name(spec.task)
        if spec.surroundings not in self._surroundings:
            (data,) = journal.get([fields.surroundings(spec.surroundings)])
            self._surroundings[spec.surroundings] = records.unpack(data or b"")
        surroundings = self._surroundings[spec.surroundings]
        if not self._shows(ns := tuple(surroundings["ns"])):
            return
        task: dict[str, Any] = {"id": f"{journal.run_id}-{event.subject}", "name": name}
        parts: dict[str, Any] = {"tasks": task}
        if event.kind == "call":
            args = tuple(journal.load(each, f"an argument of '{name}'") for each in spec.args)
            kwargs = {key: journal.load(each, f"an argument of '{name}'") for key, each in spec.kwargs.items()}
            task |= {"input": (args, kwargs), "triggers": ("__pregel_push",)}
        else:
            task |= {"error": None, "result": {}, "interrupts": []}
            if event.kind in _RESULTS:
                value = task["result"]["__return__"] = journal.load(result, f"the result of '{name}'")
                parts["updates"] = update_chunk(name, value, cached=event.kind == "cached")
            elif event.kind == "paused":
                asked = interrupts_of(journal, records.unpack_questions(event.payload))
                task["interrupts"] = [{"value": each.value, "id": each.id} for each in asked]
            elif event.kind == "failed":
                task["error"] = journal.load(event.payload, f"the error of '{name}'")
            else:
                task["error"] = records.fault_error(event.kind, spec.task)
        yield from self._chunks(event, ns, surroundings["step"], parts)

    def _chunks(self, event: Event, ns: tuple[str, ...], step: int, parts: dict[str, Any]) -> Iterator[Chunk]:
        if "debug" in self._modes and (payload := parts.get("tasks") or parts.get("checkpoints")):
            kind = "task_result" if "result" in payload else "task"
            if "checkpoints" in parts:
                kind = "checkpoint"
            parts["debug"] = {
                "step": step,
                "timestamp": time_of(event.time).isoformat(),
                "type": kind,
                "payload": payload,
            }
        for place, mode in enumerate(_ORDER):
            if mode in parts and mode in self._modes:
                yield Chunk(f"{self._journal.run_id}:{event.number}:{place}", mode, parts[mode], ns[len(self._ns) :])
