"""`@task`."""

from collections.abc import Awaitable, Callable, Sequence, Sized
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from funcgraph_dist.calls.policies import renamed
from funcgraph_dist.calls.task import Task
from funcgraph_dist.types import Batch, CachePolicy, Limit, RetryPolicy, Seconds, TimeoutPolicy

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


class _Options(TypedDict, total=False):
    name: str | None
    retry_policy: RetryPolicy | Sequence[RetryPolicy] | None
    retry: RetryPolicy | Sequence[RetryPolicy] | None
    cache_policy: CachePolicy | None
    timeout: Seconds | TimeoutPolicy | None
    time_limit: Seconds | None
    queue: str | None
    priority: int
    limit: Limit | Sequence[Limit] | None
    local: bool
    aliases: Sequence[str]


class _Decorator(Protocol):
    @overload
    def __call__(self, func: Callable[P, Awaitable[T]], /) -> Task[P, T]: ...
    @overload
    def __call__(self, func: Callable[P, T], /) -> Task[P, T]: ...


class _BatchDecorator(Protocol):
    """A call takes one item and gives one result. The type of an array does not say what its rows are."""

    @overload
    def __call__(self, func: Callable[[list[Item]], Awaitable[Sequence[T | BaseException]]], /) -> Task[[Item], T]: ...
    @overload
    def __call__(self, func: Callable[[list[Item]], Sequence[T | BaseException]], /) -> Task[[Item], T]: ...
    @overload
    def __call__(self, func: Callable[[list[Item]], Sized | Awaitable[Sized]], /) -> Task[[Item], Any]: ...


@overload
def task(func: Callable[P, Awaitable[T]], /, *, batch: None = None, **options: Unpack[_Options]) -> Task[P, T]: ...
@overload
def task(func: Callable[P, T], /, *, batch: None = None, **options: Unpack[_Options]) -> Task[P, T]: ...
@overload
def task(
    func: Callable[[list[Item]], object], /, *, batch: Batch, **options: Unpack[_Options]
) -> Task[[Item], Any]: ...
@overload
def task(*, batch: None = None, **options: Unpack[_Options]) -> _Decorator: ...
@overload
def task(*, batch: Batch, **options: Unpack[_Options]) -> _BatchDecorator: ...
def task(func: Any = None, /, *, batch: Batch | None = None, **options: Unpack[_Options]) -> Any:
    """Make a function a task: calling it from an entrypoint queues it for a worker, and returns a future.

    `priority` runs from -100 to 100, and higher goes first. With `local=True` it runs in its caller's process.
    An attempt that runs for longer than `time_limit`, sync or async, fails with `NodeTimeoutError`.
    With `batch`, it is called with one item, and the function gets a list of items and returns one of results.
    `aliases` are the names that it had before, as "module.old_name", so that open runs keep their results.
    """
    given: dict[str, Any] = dict(options, batch=batch)
    given["retry_policy"] = renamed("retry", given.pop("retry", None), "retry_policy", given.get("retry_policy"), 2)
    if func is None:
        return lambda func: Task(func, **given)
    return Task(func, **given)
