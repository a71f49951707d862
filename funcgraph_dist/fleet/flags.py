"""The worker's flags and control commands that cannot have their Celery meaning here, and so are refused by name."""

from typing import Any

import click
from celery.concurrency import get_implementation
from celery.concurrency.prefork import TaskPool as Prefork
from celery.worker import control

from funcgraph_dist.attempts.executors import ASYNC_SLOTS
from funcgraph_dist.calls import registry
from funcgraph_dist.fleet.pool import Pool

ASYNC_CONCURRENCY = click.Option(
    ["--async-concurrency"],
    type=click.IntRange(min=1),
    help=f"How many async tasks the default pool runs at once. The default is {ASYNC_SLOTS}; -c counts sync tasks.",
)


def refuse_unsupported(worker: Any) -> None:
    """Exit if the worker, whose pool has been chosen, was given something that it would ignore."""
    pool = get_implementation(worker.pool_cls)
    is_default, is_prefork = issubclass(pool, Pool), issubclass(pool, Prefork)
    if pool.is_green:
        raise SystemExit(
            f"-P {pool.__module__.rpartition('.')[2]} is not supported, since its tasks cannot each have an event "
            "loop. Start the worker without -P: the default pool runs many async tasks at once."
        )
    if worker.pool_start_method == "spawn":
        raise SystemExit("--pool-start-method spawn is not supported, since children must inherit the tasks. Drop it.")
    needs_prefork = "needs child processes. Add -P prefork, which runs tasks that call no tasks, or drop it."
    needs_either = "cannot free a thread of this pool. Start the worker without -P, or with -P prefork."
    needs_default = "is for the default pool. Start the worker without -P, or size this pool with -c."
    for flag, value, is_supported, advice in (
        ("--max-tasks-per-child", worker.max_tasks_per_child, is_prefork, needs_prefork),
        ("--max-memory-per-child", worker.max_memory_per_child, is_prefork, needs_prefork),
        ("--autoscale", worker.options.get("autoscale"), is_prefork, needs_prefork),
        ("--time-limit", worker.time_limit, is_default or is_prefork, needs_either),
        ("--soft-time-limit", worker.soft_time_limit, is_default or is_prefork, needs_either),
        ("--async-concurrency", worker.options.get("async_concurrency"), is_default, needs_default),
    ):
        if value and not is_supported:
            raise SystemExit(f"{flag} {advice}")
        if isinstance(value, int | float) and not value >= 0:
            raise SystemExit(f"{flag} cannot be {value}. Give it a positive number.")


def refuse_rate_limits() -> None:
    """Celery would hold a call back after it has been admitted, with its slot and its permits."""

    def rate_limit(state: Any, task_name: str, rate_limit: object, **options: Any) -> Any:
        if any(identity == task_name for _, identity in registry.registered()):
            return control.nok(f"rate_limit does not apply to '{task_name}'. Give it limit=Limit(name, rate=...).")
        return control.rate_limit(state, task_name, rate_limit, **options)

    control.Panel.data["rate_limit"] = rate_limit


def refuse_elections() -> None:
    """Celery's count of the votes raises with a single candidate, and that ends the worker."""

    def election(state: Any, **_: Any) -> Any:
        return control.nok("election is not supported, since it ends a lone worker. Send the task with send_task.")

    control.Panel.data["election"] = election
