"""The workers and the queues, as they are now. Times are in ms, by Redis's clock."""

import contextlib
import json
import math
from dataclasses import dataclass, field
from typing import Any

from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.states import parse_states
from funcgraph_dist.storage.redis.lanes import parse_lane
from funcgraph_dist.storage.redis.reader import Reader

# Retries go to the front of a lane, so its oldest call may be a little way down. Many lanes get a shorter look each.
_FRONT, _ALL_FRONTS = 20, 2000


@dataclass
class WorkerView:
    id: str
    name: str
    pid: int
    version: str
    format: int
    pool: str
    live: bool  # It is False from a missed lease until another process takes over its calls.
    draining: bool
    stuck: bool  # It has stopped reading or beginning its jobs, so it is given no more.
    queues: list[str]
    tasks: list[str]  # These include entrypoints.
    slots: dict[str, int]  # The key is "sync" or "async".
    busy: dict[str, int]
    full: list[str]  # It takes no more calls of each "depth rank task", since so many of them wait there.

    @property
    def status(self) -> str:
        return "lost" if not self.live else "stuck" if self.stuck else "draining" if self.draining else "live"


@dataclass
class QueueView:
    name: str
    workers: list[str] = field(default_factory=list)  # These name the live ones.
    depth: int = 0
    oldest_ms: int | None = None  # Its oldest job has waited this long.
    oldest_task: str | None = None
    tasks: dict[str, int] = field(default_factory=dict)  # This is its depth, by task.


@dataclass
class FleetView:
    now: int
    live: set[str]  # These processes hold a lease, and may be coordinators too.
    workers: list[WorkerView]
    queues: list[QueueView]

    def takers(self, queue: str, task: str | None = None) -> list[WorkerView]:
        """The live workers on a queue; with `task`, only those that have it."""
        serving = [worker for worker in self.workers if worker.live and queue in worker.queues]
        return [worker for worker in serving if task is None or task in worker.tasks]


def read_fleet(reader: Reader) -> FleetView:
    fleet = read_workers(reader)
    queues: dict[str, QueueView] = {}
    for worker in fleet.workers:
        for name in worker.queues if worker.live else ():
            queues.setdefault(name, QueueView(name)).workers.append(worker.name)
    _add_backlog(reader, queues, fleet.now)
    fleet.queues = [queues[name] for name in sorted(queues)]
    return fleet


def read_workers(reader: Reader) -> FleetView:
    """The fleet, without its queues."""
    keys = reader.keys
    (seconds, micros), (clock, ticked), texts = reader.ask(
        ["TIME"], ["HMGET", keys("lease_clock"), "lease", "real"], ["HVALS", keys("processes")]
    )
    now = seconds * 1000 + micros // 1000
    # The lease clock stands still when nobody ticks, which is just what happens when the last worker dies.
    lease_now = float(clock or 0) + now - float(ticked or now)
    records = sorted((each for each in map(json.loads, texts) if each.get("worker")), key=lambda each: each["name"])
    leased, crews = reader.ask(["ZRANGEBYSCORE", keys("leases"), lease_now, "+inf"], ["HGETALL", keys("crews")])
    live = {id.decode() for id in leased}
    offers = {crew.decode(): json.loads(offer) for crew, offer in crews.items()}
    workers = [_worker(each, offers.get(each.get("crew"), {}), live=each["id"] in live) for each in records]
    return FleetView(now, live, workers, [])


def _worker(record: dict[str, Any], offer: dict[str, list[str]], *, live: bool) -> WorkerView:
    facts = record["worker"]
    # Lua's encoder cannot tell an empty table from an empty list.
    slots, busy, refusals = (dict(record.get(name, ())) for name in ("slots", "busy", "refusals"))
    return WorkerView(
        id=record["id"],
        name=record["name"],
        pid=facts["pid"],
        version=facts["version"],
        format=facts["format"],
        pool=facts["pool"].rpartition(".")[2].replace("pool", "default"),
        live=live,
        draining=bool(record.get("stopping")),
        stuck=bool(record.get("stuck") or refusals.get("loop_is_stuck")),
        queues=offer.get("queues", []),
        tasks=offer.get("tasks", []),
        slots={kind: slots.get(kind, 0) for kind in ("sync", "async")},
        busy={kind: math.ceil(busy.get(kind, 0)) for kind in ("sync", "async")},
        full=sorted(refusals.get("crowded", ())),
    )


def _add_backlog(reader: Reader, queues: dict[str, QueueView], now: int) -> None:
    keys = reader.keys
    groups = [name.decode() for name in reader.ask(["HKEYS", keys("groups")])[0]]
    lanes = {}
    for texts in reader.ask(*(["ZRANGE", keys("lanes", group), 0, -1] for group in groups)):
        for text in texts:
            with contextlib.suppress(ValueError, LookupError, TypeError):  # Admission sets such an entry aside.
                if not (lane := parse_lane(text.decode())).is_local:
                    lanes[keys("lane", text.decode())] = lane
    last = min(_FRONT - 1, _ALL_FRONTS // max(1, len(lanes)))
    depths = reader.ask(*(["ZCARD", key] for key in lanes))
    fronts = reader.ask(*(["ZRANGE", key, 0, last] for key in lanes))
    ids = [id.decode(errors="replace").partition("-") for front in fronts for id in front]
    stored = reader.ask(*(["HGET", keys("journal", run), fields.state(name)] for run, _, name in ids))
    states = iter(parse_states(stored))
    for lane, depth, front in zip(lanes.values(), depths, fronts, strict=True):
        queue = queues.setdefault(lane.queue, QueueView(lane.queue))
        queue.depth += depth
        queue.tasks[lane.task] = queue.tasks.get(lane.task, 0) + depth
        for _ in front:
            state = next(states)
            age = max(0, now - state.get("waiting_since", state.get("queued", now)))
            if queue.oldest_ms is None or age > queue.oldest_ms:
                queue.oldest_ms, queue.oldest_task = age, lane.task
