"""Listing runs, from the index that the scripts keep."""

import json
import re
from datetime import UTC, datetime
from typing import Any, NamedTuple, get_args

from funcgraph_dist import waiting
from funcgraph_dist.storage import link as links
from funcgraph_dist.storage.keys import thread_id_of
from funcgraph_dist.types import RunStatus, check_count


class RunInfo(NamedTuple):
    id: str
    thread_id: str
    entrypoint: str
    status: RunStatus
    started_at: datetime
    ended_at: datetime | None


class RunPage(NamedTuple):
    runs: list[RunInfo]
    cursor: str | None  # pass it on for the next page; None on the last


def time_of(ms: float) -> datetime:
    return datetime.fromtimestamp(ms / 1000, UTC)


def run_info(record: dict[str, Any]) -> RunInfo:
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
    if cursor is not None and not re.fullmatch(r"\d+:\w+", cursor):
        raise ValueError(f"{cursor!r} is not a cursor. Pass the one from the page before.")
    link = links.current()
    key = link.keys("index", f"{status or ''}:{getattr(entrypoint, 'identity', entrypoint) or ''}")
    low = since.timestamp() * 1000 if since else "-inf"
    high = until.timestamp() * 1000 if until else float("inf")
    made, _, last = cursor.partition(":") if cursor else ("inf", "", "")

    def read(client: Any) -> tuple[list[tuple[bytes, float]], list[bytes | None]]:
        ties = client.zcount(key, made, made) if cursor else 0  # runs of one millisecond may span two pages
        found = client.zrevrangebyscore(key, min(high, float(made)), low, 0, limit + 1 + ties, withscores=True)
        found = [(id, score) for id, score in found if (score, id.decode()) < (float(made), last)]
        pipeline = client.pipeline(transaction=False)
        for id, _ in found[:limit]:
            pipeline.hget(link.keys("journal", id.decode()), "run")
        return found, pipeline.execute()

    found, texts = link.read(read)
    more = f"{found[limit - 1][1]:.0f}:{found[limit - 1][0].decode()}" if len(found) > limit else None
    return RunPage([run_info(json.loads(text)) for text in texts if text], more)


alist_runs = waiting.async_form(list_runs)
