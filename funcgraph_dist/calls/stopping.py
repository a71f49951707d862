"""Why an author has to stop, as an error, and the command that ends its leg."""

from funcgraph_dist.errors import FuncgraphError, RunCancelledError, StorageError, ThreadBusyError
from funcgraph_dist.storage.journal.records import Outcome, pack
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Fenced
from funcgraph_dist.storage.redis.commands import StopReason


def stop_error(reason: StopReason, run_id: str) -> FuncgraphError:
    """The error for the reason that Redis gave when it refused an author."""
    if reason == "full":
        return StorageError(
            "Redis is out of memory (maxmemory), so it took no new work. Nothing that finished is lost. "
            "Raise the limit or delete threads, then invoke the thread again: with None, if its run had begun."
        )
    if reason == "gone":
        return StorageError(
            f"Redis has lost run {run_id}, or part of it: it came back empty or behind, or keys were deleted. "
            "Turn on appendonly so that a restart keeps the data, and run the thread again."
        )
    if reason == "superseded":
        return ThreadBusyError(
            f"Another process took over run {run_id} while this one's lease had lapsed. Use attach() to follow it."
        )
    return RunCancelledError(f"Run {run_id}, or this call of it, was cancelled, replaced by new input, or deleted.")


def fail_leg(error: bytes) -> Fenced[object]:
    """The command that ends a leg with this error payload, and frees its thread."""
    return commands.close_run(status="failed", outcome=pack(Outcome(error=error)), wait_for_open_calls=False)
