"""A lane: the queued calls that admission may treat alike. Its name is its description, as JSON."""

import functools
import json
from dataclasses import dataclass
from typing import Literal, TypeAlias

SlotKind: TypeAlias = Literal["sync", "async", "local", "local-async"]


@dataclass(frozen=True, slots=True)
class LaneLimit:
    """A `Limit`, or a run's `max_concurrency`, as admission sees it."""

    name: str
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
        fields |= {key: value for key, value in (("priority", self.priority), ("gates", limits)) if value}
        return json.dumps(fields, separators=(",", ":"))


@functools.lru_cache(1024)
def parse_lane(name: str) -> Lane:
    """Raises `ValueError`, `LookupError` or `TypeError` for a name that is corrupt."""
    marks, brace, rest = name.partition("{")
    fields = json.loads(brace + rest)
    limits = tuple(LaneLimit(**each) for each in fields.pop("gates", ()))
    return Lane(**fields, limits=limits, crowd=int(marks[1:] or 1) if marks else None)
