"""What takes a namespace's memory in Redis, and how fast that grows. The work is bounded, so sizes are estimates."""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.key_spaces import SHARED
from funcgraph_dist.storage.redis.connections import Read
from funcgraph_dist.storage.redis.keys import thread_id_of
from funcgraph_dist.storage.redis.reader import Reader

_MOST_KEYS = 20_000
_PAGE = 200  # Redis serves others between pages, and takes a few milliseconds over each.
_ITEMS_PER_KEY = 500  # Redis estimates a larger key from this many of its items.
_RUNS_PER_THREAD = 100
_SHOWN, _CANDIDATES = 5, 20
_HOUR_MS = 3_600_000
_UUID_EPOCH_MS = 12_219_292_800_000  # The time in a UUID counts from 1582.

_OF_A_RUN = ("journal", "events", "holds", "secrets")
_OF_A_THREAD = ("thread", "runs")
_OF_A_GRAPH = ("graph", "graph_index")
_OF_AN_OWNER = ("blobs", "shares", "released")
_GRAPH_OWNER = "graph "
# A sample would either miss these few large keys or multiply them, so they are always measured.
_SHARED_KEYS = {
    "cache": "cache",
    "cache_expiry": "cache",
    "store": "store",
    "store_index": "store",
    "store_expiry": "store",
}


@dataclass
class Use:
    name: str
    bytes: int
    bytes_last_hour: int


@dataclass
class ThreadUse:
    thread_id: str
    entrypoint: str | None  # This is that of its latest run, or None for a thread of `RedisCheckpointSaver`.
    bytes: int


@dataclass
class MemoryView:
    bytes: int
    bytes_last_hour: int  # Runs and threads wrote this much in the last hour that is still kept.
    share_read: float  # This share of the database's keys was looked at, and totals are scaled up from it.
    entrypoints: list[Use]
    others: dict[str, int]
    threads: list[ThreadUse]


class _Owner(NamedTuple):
    kind: str  # This is "run", "thread" or "graph".
    id: str


class _Facts(NamedTuple):
    entrypoint: str | None
    thread: _Owner | None
    share_last_hour: float


def read_memory(reader: Reader) -> MemoryView:
    names, share_read = _sample(reader)
    shared = {reader.keys(name, SHARED).encode(): label for name, label in _SHARED_KEYS.items()}
    others = Counter(dict.fromkeys(["graphs", "cache", "store", "rest"], 0))
    for label, size in zip(shared.values(), _sizes(reader, shared), strict=True):
        others[label] += size

    owned, names = Counter[_Owner](), names - shared.keys()
    for name, size in zip(names, _sizes(reader, names), strict=True):
        if owner := _owner_of(name.decode(errors="replace").removeprefix(reader.keys.prefix)):
            owned[owner] += size
        else:
            others["rest"] += round(size / share_read)

    facts, recent = _facts(reader, owned), 0
    uses, threads = dict[str, Use](), Counter[_Owner]()
    for owner, size in owned.items():
        entrypoint, thread, share_last_hour = facts[owner]
        scaled, lately = round(size / share_read), round(size / share_read * share_last_hour)
        recent += lately
        if thread:
            threads[thread] += size
        if entrypoint is None:
            others["graphs" if owner.kind == "graph" else "rest"] += scaled
        else:
            use = uses.setdefault(entrypoint, Use(entrypoint, 0, 0))
            use.bytes += scaled
            use.bytes_last_hour += lately

    if share_read < 1:  # The sample has only some of each thread's keys.
        threads = Counter({thread: _whole_size(reader, thread) for thread, _ in threads.most_common(_CANDIDATES)})
    largest = dict(threads.most_common(_SHOWN))
    facts = _facts(reader, largest)
    return MemoryView(
        bytes=sum(use.bytes for use in uses.values()) + others.total(),
        bytes_last_hour=recent,
        share_read=share_read,
        entrypoints=sorted(uses.values(), key=lambda use: -use.bytes),
        others=dict(others),
        threads=[ThreadUse(thread_id_of(each.id), facts[each].entrypoint, size) for each, size in largest.items()],
    )


def _ask(reader: Reader, commands: Iterable[Read]) -> list[Any]:
    left, replies = iter(commands), []
    while page := list(itertools.islice(left, _PAGE)):
        replies += reader.ask(*page)
    return replies


def _sample(reader: Reader) -> tuple[set[bytes], float]:
    """The namespace's keys, and the share of all keys that was seen. SCAN goes by hash, so a sample is fair."""
    prefix, names, seen, cursor = reader.keys.prefix.encode(), set[bytes](), 0, 0
    # Other programs' keys cost only their names, so more of those are allowed.
    while len(names) < _MOST_KEYS and seen < 10 * _MOST_KEYS:
        (cursor, page), total = reader.ask(("SCAN", cursor, "COUNT", _PAGE), ("DBSIZE",))
        names.update(name for name in page if name.startswith(prefix))
        seen += len(page)
        if not cursor:
            return names, 1.0
    return names, seen / max(seen, total)


def _sizes(reader: Reader, names: Iterable[str | bytes]) -> list[int]:
    return [
        size or 0 for size in _ask(reader, (("MEMORY", "USAGE", name, "SAMPLES", _ITEMS_PER_KEY) for name in names))
    ]


def _owner_of(key: str) -> _Owner | None:
    name, _, id = key.partition(":")
    if name in _OF_A_GRAPH or (name in _OF_AN_OWNER and id.startswith(_GRAPH_OWNER)):
        return _Owner("graph", id.removeprefix(_GRAPH_OWNER))
    if name in _OF_A_THREAD or (name in _OF_AN_OWNER and ":" in id):
        return _Owner("thread", id)
    return _Owner("run", id) if name in _OF_A_RUN + _OF_AN_OWNER else None


def _facts(reader: Reader, owners: Collection[_Owner]) -> dict[_Owner, _Facts]:
    ((seconds, _),) = reader.ask(("TIME",))
    since = seconds * 1000 - _HOUR_MS
    replies = iter(_ask(reader, (command for owner in owners for command in _first_and_last(reader, owner))))
    ends = {owner: [owner.id] * 2 if owner.kind == "run" else _texts(next(replies), next(replies)) for owner in owners}
    ids = {ends[owner][-1] for owner in owners if owner.kind != "graph"}
    texts = _ask(reader, (("HGET", reader.keys("journal", id), fields.RUN) for id in ids))
    runs = dict(zip(ids, map(_record, texts), strict=True))
    facts = {}
    for owner, (first, last) in ends.items():
        run, thread = runs.get(last, {}), None if owner.kind == "run" else owner
        if not thread and run.get("thread"):
            thread = _Owner("thread", str(run["thread"]))
        if owner.kind == "run":
            began, ended = _time_of(first), run.get("ended") if run else 0
            if not isinstance(ended, int):
                ended = since + _HOUR_MS if run.get("status") == "running" else began
        else:
            began, ended = _time_of(first), _time_of(last)
        # Nothing says when each byte was written, so they are taken to have come evenly.
        share = 1.0 if began >= since else 0.0 if ended <= since else (ended - since) / (ended - began)
        facts[owner] = _Facts(str(run["flow"]) if "flow" in run else None, thread, share)
    return facts


def _first_and_last(reader: Reader, owner: _Owner) -> list[Read]:
    """The reads of a thread's first and latest runs, or of a graph's first and latest checkpoints."""
    if owner.kind == "graph":
        index, one = reader.keys("graph_index", owner.id), ("LIMIT", 0, 1)
        return [("ZRANGEBYLEX", index, "[a ", "(a!", *one), ("ZREVRANGEBYLEX", index, "(a!", "[a ", *one)]
    return [("LRANGE", reader.keys("runs", owner.id), at, at) for at in (0, -1) if owner.kind == "thread"]


def _texts(*replies: list[bytes]) -> list[str]:
    return [b"".join(reply).decode(errors="replace") for reply in replies]


def _record(text: bytes | None) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(record := json.loads(text or "{}"), dict):
            return record
    return {}


def _time_of(name: str) -> int:
    """The ms in a run's id, or in the name of a graph's checkpoint, whose id is a UUID of version 6; or else 0."""
    with contextlib.suppress(ValueError):
        if not name.startswith("a "):
            return int(name[:11], 16)
        digits = name[2:].replace("-", "")
        if digits[12:13] == "6":
            return int(digits[:12] + digits[13:16], 16) // 10_000 - _UUID_EPOCH_MS
    return 0


def _whole_size(reader: Reader, thread: _Owner) -> int:
    """Its own keys, and those of its runs as judged by the latest."""
    keys, id = reader.keys, thread.id
    if thread.kind == "graph":
        names = [keys(name, id) for name in _OF_A_GRAPH] + [keys(name, _GRAPH_OWNER + id) for name in _OF_AN_OWNER]
        return sum(_sizes(reader, names))
    count, runs = reader.ask(("LLEN", keys("runs", id)), ("LRANGE", keys("runs", id), -_RUNS_PER_THREAD, -1))
    of_runs = sum(_sizes(reader, (keys(name, run.decode(errors="replace")) for run in runs for name in _OF_A_RUN)))
    own = sum(_sizes(reader, (keys(name, id) for name in _OF_A_THREAD + _OF_AN_OWNER)))
    return own + of_runs * int(count) // max(1, len(runs))
