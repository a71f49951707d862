"""A task: how a call of it is described to the queue, and how one attempt of it runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from funcgraph_dist import codec, waiting
from funcgraph_dist.calls import dispatch, policies, registry
from funcgraph_dist.calls.context import current_scope
from funcgraph_dist.calls.function import Function
from funcgraph_dist.calls.futures import SyncAsyncFuture
from funcgraph_dist.calls.jobs import LOCAL_KINDS, Job, Jobs
from funcgraph_dist.calls.pausing import Paused
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.errors import FuncgraphError, RunCancelledError, ThreadBusyError, UnknownTaskError
from funcgraph_dist.settings import DEFAULT_QUEUE
from funcgraph_dist.storage import records
from funcgraph_dist.storage.cache import RedisCache
from funcgraph_dist.storage.journal import encode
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

    aclear_cache = waiting.async_form(clear_cache)

    def prepare(self, caller: Scope) -> str:
        """Make sure that a call from this caller can be run, and return its lane."""
        link, function = caller.journal.link, self.function
        if caller.holder.is_leaf:
            raise RuntimeError(
                f"'{caller.name}' called '{function.name}' in a pool where waiting for a child could deadlock. "
                "Run tasks that call tasks on the default pool: start their worker without -P."
            )
        if caller.holder.depth >= _DEEPEST:
            raise RecursionError(f"'{function.name}' was called {_DEEPEST} tasks deep, which is the limit.")
        kind, queue = "async" if function.is_async else "sync", self.queue
        if self._runs_here(caller):
            kind, queue = LOCAL_KINDS[function.is_async], link.part(Jobs).serve_locally()
        elif not function.importable:
            raise UnknownTaskError(
                f"No worker could import '{function.identity}': it is a closure, a lambda, a bound method or from a "
                "notebook. Define it at the top level of a module, or run it in its caller with @task(local=True)."
            )
        elif link.settings.embedded:
            dispatch.fleet().embed(link, queue)
        gates: list[dict[str, Any]] = []
        if limit := self.limit:
            per = limit.rate and max(1, round(to_seconds(limit.per, "per") * 1000))
            bounds = {"name": f"limit:{limit.name}", "concurrency": limit.concurrency, "rate": limit.rate, "per": per}
            gates.append({name: bound for name, bound in bounds.items() if bound})
        if most := caller.frame.config.get("max_concurrency"):
            gates.append({"name": f"run:{caller.journal.run_id}:{most}", "concurrency": most})
        depth = caller.holder.depth + 1
        return records.lane(
            kind=kind, queue=queue, task=function.identity, depth=depth, priority=self.priority, gates=gates
        )

    def cache_entry(self, caller: Scope, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        frame, holder = caller.frame, caller.holder
        if frame.cache_space is None or (policy := self.cache_policy or frame.cache_policy) is None:
            return "watch" if holder.reads else ""
        entry, ttl = policies.cache_entry(policy, self.function.cache_owner, args, kwargs)
        request = f"{frame.cache_space} {entry} {ttl}"
        if policy.key_func:
            # A key_func can give a call its ancestor's key, as in a crawl of pages that link to each other. Waiting for
            # that one would never end, and no such circle can form among calls of one depth.
            return f"{request}:{holder.depth}{' watch' if holder.reads else ''}"
        return request + (
            frame.digests_here(caller.journal) if self._runs_here(caller) else frame.digests_for_workers()
        )

    def _runs_here(self, caller: Scope) -> bool:
        return self.local or (caller.journal.link.settings.embedded and not self.function.importable)

    def attempt(self, job: Job) -> Any:
        spec, journal = job.spec, job.journal
        scope = Scope(job, records.scope_of(job.name), job.call_id, self.function, job.frame)
        scope.is_task, scope.retrying, scope.extra = True, job.retrying, spec.extra
        scope.attempt, scope.first_time = job.failures + 1, job.first_time
        may_retry = False  # another attempt would not mend a value that cannot be decoded or encoded
        try:
            what = f"an argument of '{self.__name__}'"
            args = [journal.load(payload, what) for payload in spec.args]
            kwargs = {name: journal.load(payload, what) for name, payload in spec.kwargs.items()}
            may_retry = True
            value = scope.run(args, kwargs, replay=job.attempt > 1)
            may_retry = False
            job.finish("done", journal.stow(encode(value, f"the result of '{self.__name__}'")))
        except Paused as pause:
            if pause.questions:
                job.finish("paused", records.pack(pause.questions))
            else:  # Its worker is stopping, and it has nothing to do until a sleep ends.
                job.finish("slept", job.sleeps.encode())
                job.board.asleep[job.call_id] = job.sleeps
            raise
        except BaseException as error:
            self._report(job, scope, error, may_retry)
            raise
        return value

    def _report(self, job: Job, scope: Scope, error: BaseException, may_retry: bool) -> None:
        if isinstance(job.error, RunCancelledError | ThreadBusyError):
            return job.finish("cancelled")
        try:
            policy = (self.retry_policy or job.frame().retry_policy) if may_retry and not job.error else ()
            delay = policies.retry_delay(policy, error, job.failures + 1)
        except FuncgraphError:  # the run is over, and its policies are gone with it
            delay = None
        if delay is not None:
            return job.finish("retry", job.journal.stow(codec.dumps_error(error)), delay)
        scope.give_up_queued()
        if not isinstance(error, Exception):  # raised as it is, it would stop or cancel the caller
            cause, error = (
                error,
                FuncgraphError(f"'{self.__name__}' raised {error!r}. Raise an Exception to fail a task."),
            )
            error.__cause__ = cause
        job.fail(error)
