"""`funcgraph runs` and `workers`."""

import time
from datetime import datetime
from typing import Any, get_args

import click

from funcgraph_dist.cli.terminal import console, json_option, say, say_json, status, table, text
from funcgraph_dist.operations import words
from funcgraph_dist.operations.fleet_view import QueueView, WorkerView, read_fleet
from funcgraph_dist.operations.run_view import NotFoundError
from funcgraph_dist.storage.redis.reader import Reader
from funcgraph_dist.storage.run_index import RunInfo, list_runs
from funcgraph_dist.types import RunStatus

_MOST_TASKS = 8
_ROOM_FOR_IDS = 120  # With fewer columns, a run's id would fold its thread's name, which could then not be copied.


@click.command()
@click.option("--status", type=click.Choice(get_args(RunStatus)))
@click.option("--entrypoint", metavar="MODULE.FLOW", help="Only the runs of this entrypoint.")
@click.option("--since", type=datetime.fromisoformat, metavar="TIME", help="Started then or later; ISO 8601.")
@click.option("--until", type=datetime.fromisoformat, metavar="TIME", help="Started then or earlier.")
@click.option("--limit", type=click.IntRange(1, 10_000), default=50, show_default=True)
@click.option("--cursor", help="Go on from where the page before ended.")
@json_option
def runs(as_json: bool, **filters: Any) -> None:
    """List checkpointed runs, newest first."""
    Reader()  # This refuses embedded mode, where the list would be empty and misleading.
    page = list_runs(**filters)
    if as_json:
        return say_json({"runs": [_describe(run) for run in page.runs], "cursor": page.cursor})
    if not page.runs:
        hint = " Name an entrypoint in full, as in shop.orders.checkout." if filters["entrypoint"] else ""
        return say(f"No runs match. Only runs with a checkpointer are listed.{hint}")
    rows = []
    for run in page.runs:
        began, ended = run.started_at.timestamp(), run.ended_at.timestamp() if run.ended_at else time.time()
        times = words.moment(1000 * began), words.duration(1000 * (ended - began))
        rows.append([words.clip(run.thread_id, 200), status(run.status), run.entrypoint, *times, text(run.id, "dim")])
    headers, screen = ["Thread", "Status", "Entrypoint", "Started", ">Took", "Run"], console()
    shown = len(headers) if screen.width >= _ROOM_FOR_IDS else -1
    screen.print(table(headers[:shown], [row[:shown] for row in rows]))
    if page.cursor:
        say(f"There are more: add --cursor {page.cursor}")


def _describe(run: RunInfo) -> dict[str, Any]:
    started, ended = (each and round(each.timestamp() * 1000) for each in (run.started_at, run.ended_at))
    names = ("id", "thread_id", "entrypoint", "status")
    return {**{name: getattr(run, name) for name in names}, "started": started, "ended": ended}


@click.command(short_help="List workers and their tasks, and each queue's depth and oldest job.")
@click.option("--name", help="Only this worker, with all its tasks. Exits with 4 unless it is live.")
@json_option
def workers(name: str | None, as_json: bool) -> None:
    """List workers with their queues and tasks, and each queue's depth and oldest job."""
    fleet = read_fleet(Reader())
    found = [worker for worker in fleet.workers if name is None or (worker.name == name and worker.live)]
    if name is not None and not found:
        raise NotFoundError(f"No live worker is named {name!r}. `funcgraph workers` lists them.")
    if as_json:
        return say_json({"workers": found, "queues": fleet.queues})
    screen = console()
    if found:
        rows = [_worker_row(worker, None if name else _MOST_TASKS) for worker in found]
        screen.print(table(["Worker", "Status", "Queues", ">Busy", ">Async", "Version", "Tasks"], rows))
    else:
        say("No worker is up. Start one with: celery -A workers worker --include MODULE")
    if fleet.queues:
        screen.print()
        screen.print(table(["Queue", ">Workers", ">Depth", "Oldest job"], list(map(_queue_row, fleet.queues))))


def _worker_row(worker: WorkerView, most: int | None) -> list[Any]:
    tasks = worker.tasks[:most]
    if more := len(worker.tasks) - len(tasks):
        tasks.append(f"and {more:,} more (see --name)")
    slots = (f"{worker.busy[kind]}/{worker.slots[kind]}" for kind in ("sync", "async"))
    return [worker.name, status(worker.status), ", ".join(worker.queues), *slots, worker.version, ", ".join(tasks)]


def _queue_row(queue: QueueView) -> list[Any]:
    oldest = "" if queue.oldest_ms is None else f"{words.duration(queue.oldest_ms)}, {queue.oldest_task}"
    return [queue.name, len(queue.workers) or text("none", "red"), f"{queue.depth:,}", oldest]
