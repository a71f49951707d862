"""Why a limit keeps a call waiting. Each reason completes "waiting for", and follows the checks of limits.lua."""

import functools
import json
from collections import Counter, defaultdict
from typing import Any

from funcgraph_dist.operations.fleet_view import FleetView
from funcgraph_dist.storage.journal.records import short_name
from funcgraph_dist.storage.redis.lanes import LaneLimit, parse_lane
from funcgraph_dist.storage.redis.reader import Reader

_MOST_HOLDERS = 3
_WINDOW_PAGE = 1000


class LimitWaits:
    """One view of one moment, which reads each limit once however many calls wait for it."""

    def __init__(self, reader: Reader, fleet: FleetView) -> None:
        self._reader = reader
        self._fleet = fleet
        self._usage = functools.cache(self._read_usage)

    def reason(self, limit: LaneLimit, cost: int) -> str | None:
        record, window = self._usage(limit.name)
        used, now, title = record.get("used", 0), self._fleet.now, _title(limit.name)
        if limit.concurrency and used + (1 if limit.rate else cost) > limit.concurrency:
            return f"a permit of {title} ({used:,} of {limit.concurrency:,} in use{self._held_by(limit.name)})"
        if limit.rate and limit.per:
            rate = f"the rate of {title} ({limit.rate:,} per {limit.per / 1000:g} s"
            if record.get("held_until", 0) > now:
                return f"{rate}, held by a Retry-After for {_seconds(record['held_until'] - now)} more)"
            excess, opens = record.get("spent", 0) + cost - limit.rate, 0
            for granted, spent in window:
                if excess > 0:
                    excess, opens = excess - spent, granted + limit.per
            if opens >= now:
                return f"{rate}, which allows the next in {_seconds(opens - now)})"
        if claim := record.get("claim"):
            task = short_name(parse_lane(claim["lane"]).task)
            return f"its turn at {title}, after a call of {task} that costs {claim['cost']:,}"
        return None

    def _read_usage(self, name: str) -> tuple[dict[str, Any], list[tuple[int, int]]]:
        """The limit's record, and the time and the cost of its oldest grants."""
        keys = self._reader.keys
        text, entries = self._reader.ask(
            ["HGET", keys("limits"), name], ["LRANGE", keys("window", name), 0, _WINDOW_PAGE - 1]
        )
        grants = (entry.partition(b" ") for entry in entries)
        return json.loads(text or "{}"), [(int(granted), int(cost or 1)) for granted, _, cost in grants]

    def _held_by(self, name: str) -> str:
        if not name.startswith("limit:") or not (holders := self._holders[name]):
            return ""
        named = [f"{number:,} by {holder}" for holder, number in holders.most_common(_MOST_HOLDERS)]
        return ": " + ", ".join(named) + (", and others" if len(holders) > _MOST_HOLDERS else "")

    @functools.cached_property
    def _holders(self) -> dict[str, Counter[str]]:
        """For each limit, how many of its permits each task of each run holds."""
        holders: dict[str, Counter[str]] = defaultdict(Counter)
        for held in self._reader.ask(*(["HGETALL", self._reader.keys("held", id)] for id in self._fleet.live)):
            for fence, entry in held.items():
                state, costs, shape = entry.decode().split(" ", 2)
                if state.startswith("r") and (lane := parse_lane(shape)).limits:
                    holder = f"{short_name(lane.task)} in run {fence.decode().partition('-')[0]}"
                    for limit, cost in zip(
                        lane.limits, costs.split(",") if costs else "1" * len(lane.limits), strict=True
                    ):
                        holders[limit.name][holder] += 1 if limit.rate else int(cost)
        return holders


def _title(name: str) -> str:
    kind, _, rest = name.partition(":")
    if kind != "limit":
        return "the run's max_concurrency"
    limit, has_key, key = rest.partition("\t")
    return f"the Limit {limit!r}" + (f" for the key {key!r}" if has_key else "")


def _seconds(milliseconds: int) -> str:
    return f"{milliseconds / 1000:,.1f} s"
