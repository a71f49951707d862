"""A task: a function and its options, checked as it is declared."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack

from funcgraph_dist import async_bridge
from funcgraph_dist.calls import batching, limits, policies, queueing, registry
from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.context import current_scope
from funcgraph_dist.calls.function import Function
from funcgraph_dist.calls.overrides import Overrides
from funcgraph_dist.futures.future import SyncAsyncFuture
from funcgraph_dist.storage.cache import RedisCache
from funcgraph_dist.types import (
    Batch,
    CachePolicy,
    Limit,
    RetryPolicy,
    Seconds,
    TimeoutPolicy,
    check_count,
    to_seconds,
)

P = ParamSpec("P")
T = TypeVar("T")


class CallOptions(TypedDict, total=False):
    queue: str | None
    priority: int
    limit: Limit | Sequence[Limit] | None
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None
    timeout: Seconds | TimeoutPolicy | None


class Task(Generic[P, T]):
    def __init__(
        self,
        func: Callable[P, Any],
        *,
        name: str | None = None,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        cache_policy: CachePolicy | None = None,
        timeout: Seconds | TimeoutPolicy | None = None,
        time_limit: Seconds | None = None,
        queue: str | None = None,
        priority: int = 0,
        limit: Limit | Sequence[Limit] | None = None,
        batch: Batch | None = None,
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
        self.time_limit = None if time_limit is None else to_seconds(time_limit, "time_limit")
        self.local = local
        self.queue = None if queue is None else self._checked_queue(queue)
        self.priority = _checked_priority(priority)
        self.limits = limits.checked(limit)
        self.batch = batch
        self.overrides: Overrides | None = None
        policies.expect(cache_policy, CachePolicy, "cache_policy")
        policies.expect(batch, Batch, "batch")
        if batch:
            batching.check_function(self.function)
        registry.declare(self.function.identity, aliases)
        if not local:
            registry.register("call", self, (self.retry_policy, cache_policy, self.timeout, self.time_limit, batch))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> SyncAsyncFuture[T]:
        if self.batch:
            batching.check_call(self.function, args, kwargs)
        future: SyncAsyncFuture[T] = current_scope(f"The task {self.__name__!r}").runner(self, args, kwargs)
        return future

    def __repr__(self) -> str:
        return f"<task {self.function.identity}>"

    def with_options(self, **options: Unpack[CallOptions]) -> Self:
        """The same task, whose calls have these options in place of its own. None is as if it had no such option."""
        if unknown := sorted(options.keys() - CallOptions.__optional_keys__):
            known = ", ".join(CallOptions.__annotations__)
            raise TypeError(f"with_options() cannot change {unknown[0]!r}. It takes {known}.")
        task, overrides = copy.copy(self), self.overrides or Overrides()
        if "queue" in options:
            task.queue = None if options["queue"] is None else self._checked_queue(options["queue"])
        if "priority" in options:
            task.priority = _checked_priority(options["priority"])
        if "limit" in options:
            task.limits = limits.checked(options["limit"])
        if "retry_policy" in options:
            task.retry_policy = policies.retry_policies(options["retry_policy"])
            task.overrides = overrides = replace(overrides, retry_policy=task.retry_policy)
        if "timeout" in options:
            task.function = self.function.with_timeout(options["timeout"])
            if self.batch:
                batching.check_function(task.function)
            task.timeout = task.function.timeout
            task.overrides = replace(overrides, timeout=task.timeout or TimeoutPolicy())
        return task

    def as_called(self, overrides: str, attempt: Author) -> Self:
        """On a worker, the task with the options that its caller gave to `with_options`."""
        if not overrides:
            return self
        given = vars(Overrides.decode(overrides, attempt))
        return self.with_options(**{name: value for name, value in given.items() if value is not None})

    def _checked_queue(self, queue: str) -> str:
        queueing.check_queue(queue)
        if self.local:
            raise ValueError(
                f"'{self.__name__}' has both local=True and a queue. A local task runs in its caller: drop one."
            )
        return queue

    def clear_cache(self, cache: RedisCache) -> None:
        """Forget this task's results."""
        cache.clear([self.function.cache_owner])

    aclear_cache = async_bridge.async_form(clear_cache)


def _checked_priority(priority: int) -> int:
    check_count(priority, "priority", -100, 100)
    return priority
