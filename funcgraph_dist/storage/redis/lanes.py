"""What admission knows of a call. Calls that agree in all of it, and in their tenant, wait in one lane.

`lua/lanes.lua` reads the JSON that this writes.
"""

import functools
import json
from dataclasses import dataclass
from typing import Literal, TypeAlias

SlotKind: TypeAlias = Literal["sync", "async", "local", "local-async"]


@dataclass(frozen=True, slots=True)
class LaneLimit:
    """One key of a `Limit`, or a run's `max_concurrency`, as admission sees it."""

    name: str  # This is "limit:" and the name, with a tab and the key if it has one, or "run:" and the run's id.
    concurrency: int | None = None
    rate: int | None = None
    per: int | None = None  # This is in milliseconds.


@dataclass(frozen=True)
class Lane:
    kind: SlotKind
    queue: str
    task: str
    depth: int  # A started run's body has depth 0, its calls 1, and so on.
    priority: int = 0
    limits: tuple[LaneLimit, ...] = ()
    batch: int | None = None  # This many calls share a slot.
    wait: int | None = None  # They are gathered for this many milliseconds.
    # Only Redis sets these two. The rank rises when another run waits for this one, and a crowd marks a suspect.
    rank: int = 0
    crowd: int | None = None

    @property
    def is_local(self) -> bool:
        return self.kind in ("local", "local-async")

    @functools.cached_property
    def name(self) -> str:
        limits = [{key: value for key in each.__slots__ if (value := getattr(each, key))} for each in self.limits]
        fields: dict[str, object] = {"kind": self.kind, "queue": self.queue, "task": self.task, "depth": self.depth}
        # The limits come last, since Lua cuts them off to name the lane's group.
        optional = ("priority", self.priority), ("batch", self.batch), ("wait", self.wait), ("gates", limits)
        return json.dumps(fields | {key: value for key, value in optional if value}, separators=(",", ":"))


@functools.lru_cache(1024)
def parse_lane(name: str) -> Lane:
    """This takes a shape, or a lane's name, which has a tenant in front.

    Raises `ValueError`, `LookupError` or `TypeError` for a name that is corrupt.
    """
    marks, brace, rest = name.partition("{")
    fields = json.loads(brace + rest)
    limits = tuple(LaneLimit(**each) for each in fields.pop("gates", ()))
    crowd = marks.rpartition("!")[2] if "!" in marks else None
    return Lane(**fields, limits=limits, crowd=None if crowd is None else int(crowd or 1))
