"""`funcgraph doctor`: what is wrong with Redis or the fleet, and how to fix it."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal

import click

from funcgraph_dist.cli.terminal import Exit, console, json_option, say, say_json, status, table
from funcgraph_dist.errors import StorageError
from funcgraph_dist.operations import ordinary_queues
from funcgraph_dist.operations.fleet_view import FleetView, read_fleet
from funcgraph_dist.operations.memory import MemoryView, read_memory
from funcgraph_dist.operations.waits import count_of, no_taker
from funcgraph_dist.storage.redis import connect
from funcgraph_dist.storage.redis.keys import FORMAT
from funcgraph_dist.storage.redis.reader import Reader

_NEARLY_FULL = 0.9
_MOST_ENTRYPOINTS = 10
_OTHERS = {
    "graphs": "(LangGraph's threads)",
    "cache": "(the cache)",
    "store": "(the store)",
    "rest": "(queues, indexes and the rest)",
}


@dataclass
class Finding:
    check: str
    level: Literal["ok", "warning", "problem"]
    message: str


@click.command(short_help="Check Redis, queues and versions, and name each fix.")
@json_option
def doctor(as_json: bool) -> None:
    """Check Redis, queues and versions, name each fix, and show what takes the memory.

    A problem exits with 1; a warning does not.
    """
    reader = Reader()
    info, stored = reader.ask(["INFO"], ["GET", reader.keys("format")])
    findings = list(_redis(info, connect.address(reader.settings)))
    memory = None
    if int(stored or 0) > FORMAT:  # Nothing else in a newer format can be trusted to read as it does here.
        message = f"Redis holds storage format {int(stored)}, and this reads {FORMAT}. Upgrade funcgraph_dist here."
        findings.append(Finding("versions", "problem", message))
    else:
        fleet = read_fleet(reader)
        findings += [*_workers(fleet), *_queues(fleet), _versions(fleet)]
        try:
            findings += [Finding("celery", "problem", each) for each in ordinary_queues.complaints(reader, fleet)]
            memory = read_memory(reader)
        except StorageError as error:  # Some logins and hosted servers lack these commands.
            message = f"Cannot say what takes the memory, which needs SCAN, DBSIZE and MEMORY USAGE. {error}"
            findings.append(Finding("usage", "warning", message))
    if as_json:
        say_json({"findings": findings, "memory": memory})
    else:
        console().print(
            table(["Check", "Result", ""], [[each.check, status(each.level), each.message] for each in findings])
        )
        if memory:
            _show_memory(memory)
    sys.exit(Exit.FAILED if any(each.level == "problem" for each in findings) else Exit.OK)


def _show_memory(memory: MemoryView) -> None:
    total, growth = _size(memory.bytes), _size(memory.bytes_last_hour)
    say(f"\nThis namespace takes about {total}. Its runs and threads added {growth} in the last hour.")
    if memory.share_read < 1:
        say(f"This is from a sample of {100 * memory.share_read:.2g}% of the keys, which may miss a large thread.")
    shown, rest = memory.entrypoints[:_MOST_ENTRYPOINTS], memory.entrypoints[_MOST_ENTRYPOINTS:]
    rows = [[use.name, _size(use.bytes), _size(use.bytes_last_hour)] for use in shown]
    if rest:
        rows.append(
            [
                f"({len(rest)} more)",
                _size(sum(use.bytes for use in rest)),
                _size(sum(use.bytes_last_hour for use in rest)),
            ]
        )
    rows += [[_OTHERS[name], _size(size), ""] for name, size in memory.others.items() if size]
    if rows:
        console().print("", table(["Entrypoint", ">Memory", ">Last hour"], rows))
    if rows := [[each.thread_id, each.entrypoint or "", _size(each.bytes)] for each in memory.threads]:
        console().print("", table(["Largest threads", "Entrypoint", ">Memory"], rows))


def _size(count: int) -> str:
    if count < 2**10:
        return f"{count} B"
    return f"{count / 2**20:,.1f} MB" if count >= 2**20 else f"{count / 2**10:,.0f} KB"


def _redis(info: dict[str, Any], address: str) -> Iterator[Finding]:
    reasons = connect.unfitness(info)
    for reason in reasons:
        yield Finding("redis", "problem", f"Redis cannot be used: {reason}.")
    if not reasons:
        yield Finding("redis", "ok", f"Version {info['redis_version']} at {address}, and it evicts nothing.")
    if info.get("role") == "slave":
        yield Finding(
            "redis", "problem", "This is a replica. Point FUNCGRAPH_REDIS_URL at the primary, or at Sentinel."
        )

    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        yield Finding(
            "persistence", "problem", "Its last write to disk failed. See its log; free space or fix permissions."
        )
    elif info.get("aof_enabled"):
        yield Finding("persistence", "ok", "The append-only file is on.")
    else:
        yield Finding("persistence", "warning", "A restart would lose recent results, or all. Set appendonly yes.")

    used, most = info["used_memory"], info.get("maxmemory", 0)
    message = f"{used / 2**20:,.0f} MB used{f' of {most / 2**20:,.0f} MB' if most else ''}."
    if most and used > most * _NEARLY_FULL:
        fix = "A full Redis refuses new work. Raise maxmemory, delete old threads, or set RedisSaver(ttl=, keep_runs=)."
        yield Finding("memory", "problem" if used >= most else "warning", f"{message} {fix}")
    else:
        yield Finding("memory", "ok", message)


def _workers(fleet: FleetView) -> Iterator[Finding]:
    if live := sum(worker.live for worker in fleet.workers):
        yield Finding("workers", "ok", f"{count_of(live, 'worker')} live.")
    else:
        yield Finding("workers", "problem", "No worker is up. Start one: celery -A workers worker --include MODULE")
    for worker in fleet.workers:
        if not worker.live:
            yield Finding("workers", "warning", f"{worker.name!r} has missed its lease. See its log, and restart it.")
        elif worker.stuck:
            cause = "a task holds the GIL or blocks the event loop"
            yield Finding("workers", "problem", f"{worker.name!r} is stuck: {cause}. If that lasts, restart it.")


def _queues(fleet: FleetView) -> Iterator[Finding]:
    stuck: dict[str, int] = {}
    for queue in fleet.queues:
        for task, depth in queue.tasks.items():
            if missing := no_taker(fleet, queue.name, task):
                stuck[missing] = stuck.get(missing, 0) + depth
    for missing, depth in stuck.items():
        yield Finding("queues", "problem", f"{count_of(depth, 'job')} waiting for {missing}")
    if not stuck:
        yield Finding("queues", "ok", "Every queued job has a worker that can run it.")


def _versions(fleet: FleetView) -> Finding:
    here = version("funcgraph-dist")
    others = [each for each in fleet.workers if each.live and (each.version, each.format) != (here, FORMAT)]
    if not others:
        return Finding("versions", "ok", f"No worker differs from this command's funcgraph_dist {here}.")
    names = ", ".join(f"{each.name} has {each.version}" for each in others)
    level: Any = "problem" if any(each.format != FORMAT for each in others) else "warning"
    return Finding("versions", level, f"This is funcgraph_dist {here}, but {names}. Install one version everywhere.")
