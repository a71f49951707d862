"""A task: a function and its options, checked as it is declared."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from funcgraph_dist import async_bridge
from funcgraph_dist.calls import policies, registry
from funcgraph_dist.calls.context import current_scope
from funcgraph_dist.calls.function import Function
from funcgraph_dist.futures.future import SyncAsyncFuture
from funcgraph_dist.settings import DEFAULT_QUEUE
from funcgraph_dist.storage.cache import RedisCache
from funcgraph_dist.types import (
    CachePolicy,
    Limit,
    RetryPolicy,
    Seconds,
    TimeoutPolicy,
    check_count,
    check_name,
)

P = ParamSpec("P")
T = TypeVar("T")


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
