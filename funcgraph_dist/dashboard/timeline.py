"""Laying a run's attempts out along one axis, in percent of its width."""

import bisect
from typing import NamedTuple

from funcgraph_dist.operations.run_view import Call, RunView
from funcgraph_dist.storage.redis.statuses import OPEN

_SHORTEST_GAP_MS = 5000
_GAP_SHARE = 0.08


class Bar(NamedTuple):
    kind: str
    x: float
    width: float
    ms: float


class Timeline:
    """A stretch in which no call is queued or running is folded, or a day's pause would leave nothing else to see."""

    def __init__(self, run: RunView, shown: list[Call]) -> None:
        self._run = run
        is_open = run.ended is None or any(call.status in OPEN for call in run.calls)
        spans = sorted(
            (each.queued, each.ended or run.now)
            for call in run.calls
            for each in call.attempts
            if each.queued is not None
        )
        self.end = max(run.now if is_open else run.ended or 0, run.started + 1, *(end for _, end in spans))
        idle, reached = [], run.started
        for start, end in [*spans, (self.end, self.end)]:
            if start > reached:
                idle.append((reached, start))
            reached = max(reached, end)
        busy = max(1, self.end - run.started - sum(end - start for start, end in idle))
        gaps = [(start, end) for start, end in idle if end - start > max(_SHORTEST_GAP_MS, busy)]
        unfolded = max(1, self.end - run.started - sum(end - start for start, end in gaps))

        self._times, self._places = [run.started], [0.0]
        for start, end in gaps:
            self._extend(start, start - self._times[-1])
            self._extend(end, unfolded * _GAP_SHARE)
        self._extend(self.end, self.end - self._times[-1])
        self._places = [100 * place / self._places[-1] for place in self._places]
        self.gaps = [self._bar("gap", start, end) for start, end in gaps]
        self._nested = self._nested_spans() if any(call.kind == "nested" for call in shown) else {}

    def _extend(self, time: int, width: float) -> None:
        self._times.append(time)
        self._places.append(self._places[-1] + width)

    def _bar(self, kind: str, start: int, end: int | None) -> Bar:
        end = end or self.end
        left, right = (_between(time, self._times, self._places) for time in (start, end))
        return Bar(
            kind, round(min(left, 99.6), 2), round(max(right - left, 0 if kind == "queued" else 0.4), 2), end - start
        )

    def ticks(self) -> list[tuple[int, float]]:
        """Places, and the ms into the run at each."""
        return [(place, _between(place, self._places, self._times) - self._run.started) for place in range(0, 101, 25)]

    def bars(self, call: Call) -> list[Bar]:
        if call.id in self._nested:
            return [self._bar("nested", self._nested[call.id], self._run.stored[call.id].state.get("ended"))]
        bars = []
        for each in call.attempts:
            if each.queued is not None and each.outcome != "cached":
                bars.append(self._bar("queued", each.queued, each.started or each.ended))
            if each.started:
                bars.append(self._bar("sleep" if call.kind == "sleep" else each.outcome, each.started, each.ended))
        return bars

    def dot(self, call: Call) -> float | None:
        """The place of what takes no time: a cache hit, or the question at which the run has stopped."""
        time = None
        if call.status == "cached":
            time = call.attempts[-1].ended
        elif call.kind == "question" and call.status == "paused":
            time = self._run.ended
        return None if time is None else round(_between(time, self._times, self._places), 2)

    def _nested_spans(self) -> dict[str, int]:
        """A nested entrypoint records no start, so it is drawn from its first call."""
        starts: dict[str, int] = {}
        for call in reversed(self._run.calls):
            made = starts.get(call.id) or self._run.stored[call.id].state.get("made")
            if made and call.parent and self._run.stored[call.parent].spec.kind == "nested":
                starts[call.parent] = min(made, starts.get(call.parent, made))
        return starts


def _between(value: float, known: list[int] | list[float], wanted: list[int] | list[float]) -> float:
    """Linear interpolation, held at both ends."""
    at = bisect.bisect_right(known, value)
    if at in (0, len(known)):
        return wanted[0 if at == 0 else -1]
    return wanted[at - 1] + (wanted[at] - wanted[at - 1]) * (value - known[at - 1]) / (known[at] - known[at - 1])
