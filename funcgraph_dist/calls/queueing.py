"""How a call of a task is described to Redis: the lane that it waits in, and the cache entry that may answer it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from funcgraph_dist.calls import hooks, limits, policies
from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.caller import Caller
from funcgraph_dist.calls.function import Function
from funcgraph_dist.calls.overrides import Overrides
from funcgraph_dist.errors import UnknownTaskError
from funcgraph_dist.settings import DEFAULT_QUEUE
from funcgraph_dist.storage import cache
from funcgraph_dist.storage.encryption import Cipher
from funcgraph_dist.storage.redis.commands import CacheRequest
from funcgraph_dist.storage.redis.lanes import Lane, LaneLimit, SlotKind
from funcgraph_dist.types import Batch, CachePolicy, Limit, check_name, to_seconds

_DEEPEST = 200


class TaskOptions(Protocol):
    """`Task` is one."""

    function: Function
    cache_policy: CachePolicy | None
    queue: str | None
    priority: int
    limits: tuple[Limit, ...]
    batch: Batch | None
    overrides: Overrides | None
    local: bool


def check_queue(queue: str) -> None:
    check_name(queue, "queue")
    if "," in queue or queue.startswith("@") or queue != queue.strip():
        raise ValueError(f"No worker could serve the queue {queue!r}. Name it without a comma, '@' or outer spaces.")


def queue_of(task: TaskOptions, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    if task.queue is None and not task.local:
        for route in hooks.route:
            if queue := route(task.function.identity, args, kwargs):
                return queue
    return task.queue or DEFAULT_QUEUE


def prepare_lane(task: TaskOptions, queue: str, caller: Caller) -> Lane:
    """Make sure that a call from this caller can be run, and return its lane before any keys."""
    function, author = task.function, caller.author
    if author.is_leaf:
        raise RuntimeError(
            f"'{caller.name}' called '{function.name}' in a pool where waiting for a child could deadlock. "
            "Run tasks that call tasks on the default pool: start their worker without -P."
        )
    if author.depth >= _DEEPEST:
        raise RecursionError(f"'{function.name}' was called {_DEEPEST} tasks deep, which is the limit.")
    kind: SlotKind = "async" if function.is_async else "sync"
    if _runs_here(task, author):
        kind = "local-async" if function.is_async else "local"
        queue = author.host.local_queue()
    elif not function.importable:
        raise UnknownTaskError(
            f"No worker could import '{function.identity}': it is a closure, a lambda, a bound method or from a "
            "notebook. Define it at the top level of a module, or run it in its caller with @task(local=True)."
        )
    elif _is_embedded(author):
        author.host.embed(queue)
    rules = [limits.rule_of(limit) for limit in task.limits]
    if most := caller.surroundings.config.get("max_concurrency"):
        rules.append(LaneLimit(f"run:{author.journal.run_id}:{most}", most))
    size, wait = (
        (task.batch.size, round(1000 * to_seconds(task.batch.wait, "wait", zero=True))) if task.batch else (None, None)
    )
    return Lane(kind, queue, function.identity, author.depth + 1, task.priority, tuple(rules), size, wait)


def apply_limits(
    task: TaskOptions, lane: Lane, args: Sequence[Any], kwargs: dict[str, Any], cipher: Cipher
) -> tuple[Lane, Sequence[int]]:
    """The lane for this call's keys, and its cost under each of that lane's limits unless all are 1."""
    name, count = task.function.name, len(task.limits)
    if any(limit.key for limit in task.limits):
        keyed = (limits.rule_of(limit, limits.key_of(limit, name, args, kwargs, cipher)) for limit in task.limits)
        lane = replace(lane, limits=(*keyed, *lane.limits[count:]))
    if not any(limit.cost for limit in task.limits):
        return lane, ()
    costs = [limits.cost_of(limit, name, args, kwargs) for limit in task.limits]
    return lane, costs + [1] * (len(lane.limits) - count)


def cache_request(
    task: TaskOptions, caller: Caller, args: Sequence[Any], kwargs: dict[str, Any]
) -> CacheRequest | None:
    surroundings = caller.surroundings
    key_space, policy = surroundings.cache_space, task.cache_policy or surroundings.cache_policy
    if key_space is None or policy is None:
        return None
    author = caller.author
    entry, ttl = policies.cache_entry(policy, task.function.cache_owner, args, kwargs)
    if policy.key_func:
        # A key_func can give a call its ancestor's key, as in a crawl of pages that link to each other. Waiting for
        # that one would never end, and no such circle can form among calls of one depth.
        request = CacheRequest(key_space, entry, ttl, depth=author.depth)
    elif _runs_here(task, author):
        request = CacheRequest(key_space, entry, ttl, digests=surroundings.digests_here(author.journal))
    else:
        request = CacheRequest(key_space, entry, ttl, digests=surroundings.digests_for_workers(author.journal))
    return cache.keyed(request, author.journal.cipher)


def _runs_here(task: TaskOptions, author: Author) -> bool:
    return task.local or (_is_embedded(author) and not task.function.importable)


def _is_embedded(author: Author) -> bool:
    return author.journal.partition.settings.embedded
