"""Listing runs, from the index that the Lua library keeps."""

import json
import re
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, get_args

from funcgraph_dist import async_bridge
from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.records import RunRecord
from funcgraph_dist.storage.redis.keys import thread_id_of
from funcgraph_dist.types import RunStatus, check_count

_EPOCH = datetime.fromtimestamp(0, UTC)


class RunInfo(NamedTuple):
    id: str
    thread_id: str
    entrypoint: str
    status: RunStatus
    started_at: datetime
    ended_at: datetime | None


class RunPage(NamedTuple):
    runs: list[RunInfo]
    cursor: str | None  # Pass this on for the next page. It is None on the last.


def time_of(ms: float) -> datetime:
    return datetime.fromtimestamp(ms / 1000, UTC)


def _ms_of(moment: object, what: str) -> int:
    """Rounded down, as start times are, so that a run begun just after `since` is found."""
    if not isinstance(moment, datetime):
        raise TypeError(f"{what} must be a datetime, not {moment!r}.")
    return ((moment if moment.tzinfo else moment.astimezone()) - _EPOCH) // timedelta(milliseconds=1)


def run_info(record: RunRecord) -> RunInfo:
    ended = time_of(record["ended"]) if "ended" in record else None
    thread_id = thread_id_of(record["thread"])
    return RunInfo(record["id"], thread_id, record["flow"], record["status"], time_of(record["made"]), ended)


def list_runs(
    *,
    status: RunStatus | None = None,
    entrypoint: Any = None,
    since: datetime | None = None,
    until: datetime | None = None,
    limit: int = 50,
    cursor: str | None = None,
) -> RunPage:
    """Checkpointed runs, newest first. `entrypoint` is one, or its identity as in "module.function"."""
    check_count(limit, "limit", high=10_000)
    if status is not None and status not in get_args(RunStatus):
        raise ValueError(f"No run has the status {status!r}. Use one of {', '.join(get_args(RunStatus))}.")
    if cursor is not None and not re.fullmatch(r"[0-9]{1,15}:[0-9a-f]+", str(cursor)):
        raise ValueError(f"{cursor!r} is not a cursor. Pass the one from the page before.")
    flow = "" if entrypoint is None else getattr(entrypoint, "identity", entrypoint)
    if not isinstance(flow, str):
        raise TypeError(f"entrypoint must be one, or its name as in 'module.function', not {entrypoint!r}.")
    low = "-inf" if since is None else _ms_of(since, "since")
    high = float("inf") if until is None else _ms_of(until, "until")
    partition = namespace.current().home
    key = partition.keys("index", f"{status or ''}:{flow}")
    made, _, last = cursor.partition(":") if cursor else ("inf", "", "")
    # Runs of one millisecond may span two pages.
    ties = partition.read(("ZCOUNT", key, made, made))[0] if cursor else 0
    count = limit + 1 + ties
    high = min(high, float(made))
    (scored,) = partition.read(("ZREVRANGEBYSCORE", key, high, low, "WITHSCORES", "LIMIT", 0, count))
    found = list(zip(scored[::2], map(float, scored[1::2]), strict=True))
    found = [(id, score) for id, score in found if (score, id.decode()) < (float(made), last)]
    texts = partition.read(*(("HGET", partition.keys("journal", id.decode()), fields.RUN) for id, _ in found[:limit]))
    more = None
    if len(found) > limit:
        last_id, last_made = found[limit - 1]
        more = f"{last_made:.0f}:{last_id.decode()}"
    runs = [run_info(json.loads(text)) for text in texts if text]
    # A run may have changed its status since the index was read.
    return RunPage([run for run in runs if status in (None, run.status)], more)


alist_runs = async_bridge.async_form(list_runs)
