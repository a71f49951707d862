"""A task: how a call of it is described to the queue, and how one attempt of it runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from funcgraph_dist import async_bridge
from funcgraph_dist.calls import policies, registry
from funcgraph_dist.calls.context import current_scope
from funcgraph_dist.calls.function import Function
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.errors import UnknownTaskError
from funcgraph_dist.futures.future import SyncAsyncFuture
from funcgraph_dist.settings import DEFAULT_QUEUE
from funcgraph_dist.storage.cache import RedisCache
from funcgraph_dist.storage.redis.commands import CacheRequest
from funcgraph_dist.storage.redis.lanes import Lane, LaneLimit, SlotKind
from funcgraph_dist.types import (
    CachePolicy,
    Limit,
    RetryPolicy,
    Seconds,
    TimeoutPolicy,
    check_count,
    check_name,
    to_seconds,
)

P = ParamSpec("P")
T = TypeVar("T")

_DEEPEST = 200


class Task(Generic[P, T]):
    def __init__(
        self,
        func: Callable[P, Any],
        *,
        name: str | None = None,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        cache_policy: CachePolicy | None = None,
        timeout: Seconds | TimeoutPolicy | None = None,
        queue: str | None = None,
        priority: int = 0,
        limit: Limit | None = None,
        local: bool = False,
        aliases: Sequence[str] = (),
    ) -> None:
        self.function = Function(func, name, timeout)
        functools.update_wrapper(self, func, updated=())
        self.__name__ = self.function.name
        self.func = func
        self.retry_policy = policies.retry_policies(retry_policy)
        self.cache_policy = cache_policy
        self.timeout = self.function.timeout
        self.queue = DEFAULT_QUEUE if queue is None else queue
        self.priority = priority
        self.limit = limit
        self.local = local
        policies.expect(cache_policy, CachePolicy, "cache_policy")
        policies.expect(limit, Limit, "limit")
        check_name(self.queue, "queue")
        check_count(priority, "priority", -100, 100)
        if "," in self.queue or self.queue.startswith("@") or self.queue != self.queue.strip():
            raise ValueError(
                f"No worker could serve the queue {queue!r}. Name it without a comma, '@' or outer spaces."
            )
        if local and queue is not None:
            raise ValueError(
                f"'{self.__name__}' has both local=True and a queue. A local task runs in its caller: drop one."
            )
        registry.declare(self.function.identity, aliases)
        if not local:
            registry.register("call", self, (self.retry_policy, cache_policy, self.timeout))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> SyncAsyncFuture[T]:
        future: SyncAsyncFuture[T] = current_scope(f"The task {self.__name__!r}").runner(self, args, kwargs)
        return future

    def __repr__(self) -> str:
        return f"<task {self.function.identity}>"

    def clear_cache(self, cache: RedisCache) -> None:
        """Forget this task's results."""
        cache.clear([self.function.cache_owner])

    aclear_cache = async_bridge.async_form(clear_cache)

    def prepare(self, caller: Scope) -> Lane:
        """Make sure that a call from this caller can be run, and return its lane."""
        function, host = self.function, caller.author.host
        if caller.author.is_leaf:
            raise RuntimeError(
                f"'{caller.name}' called '{function.name}' in a pool where waiting for a child could deadlock. "
                "Run tasks that call tasks on the default pool: start their worker without -P."
            )
        if caller.author.depth >= _DEEPEST:
            raise RecursionError(f"'{function.name}' was called {_DEEPEST} tasks deep, which is the limit.")
        kind: SlotKind = "async" if function.is_async else "sync"
        queue = self.queue
        if self._runs_here(caller):
            kind, queue = "local-async" if function.is_async else "local", host.local_queue()
        elif not function.importable:
            raise UnknownTaskError(
                f"No worker could import '{function.identity}': it is a closure, a lambda, a bound method or from a "
                "notebook. Define it at the top level of a module, or run it in its caller with @task(local=True)."
            )
        elif caller.journal.partition.settings.embedded:
            host.embed(queue)
        limits = []
        if limit := self.limit:
            per = limit.rate and max(1, round(to_seconds(limit.per, "per") * 1000))
            limits.append(LaneLimit(f"limit:{limit.name}", limit.concurrency, limit.rate, per))
        if most := caller.surroundings.config.get("max_concurrency"):
            limits.append(LaneLimit(f"run:{caller.journal.run_id}:{most}", most))
        return Lane(kind, queue, function.identity, caller.author.depth + 1, self.priority, tuple(limits))

    def cache_request(self, caller: Scope, args: Sequence[Any], kwargs: dict[str, Any]) -> CacheRequest | None:
        surroundings = caller.surroundings
        space, policy = surroundings.cache_space, self.cache_policy or surroundings.cache_policy
        if space is None or policy is None:
            return None
        entry, ttl = policies.cache_entry(policy, self.function.cache_owner, args, kwargs)
        if policy.key_func:
            # A key_func can give a call its ancestor's key, as in a crawl of pages that link to each other. Waiting for
            # that one would never end, and no such circle can form among calls of one depth.
            return CacheRequest(space, entry, ttl, depth=caller.author.depth)
        if self._runs_here(caller):
            return CacheRequest(space, entry, ttl, digests=surroundings.digests_here(caller.journal))
        return CacheRequest(space, entry, ttl, digests=surroundings.digests_for_workers())

    def _runs_here(self, caller: Scope) -> bool:
        return self.local or (caller.journal.partition.settings.embedded and not self.function.importable)
