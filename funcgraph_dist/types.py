"""The plain values that users pass in and get back."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from typing import Any, Generic, Literal, NamedTuple, Self, TypeAlias, TypedDict, TypeVar

from funcgraph_dist.transient import default_retry_on as default_retry_on

START = "__start__"
END = "__end__"
PREVIOUS = "__previous__"
INTERRUPT = "__interrupt__"
CONF = "configurable"
CONFIG_KEY_CALL = "__pregel_call"
CONFIG_KEY_RUNTIME = "__pregel_runtime"

Config: TypeAlias = dict[str, Any]
# Users may pass any mapping, since to type checkers a RunnableConfig is not a dict.
AnyConfig: TypeAlias = Mapping[str, Any]
StreamWriter: TypeAlias = Callable[[Any], None]
StreamMode: TypeAlias = Literal["values", "updates", "custom", "messages", "tasks", "checkpoints", "debug"]
Durability: TypeAlias = Literal["sync", "async", "exit"]
RunStatus: TypeAlias = Literal["running", "sleeping", "paused", "done", "failed", "cancelled", "abandoned"]
Seconds: TypeAlias = float | timedelta

ContextT = TypeVar("ContextT")
OutputT = TypeVar("OutputT")

_ENGINE_KEYS = {"thread_id", "on_replay_mismatch", "resume_without", "stream_tokens", "journal_ttl", "fairness_key"}
_MOST_SECONDS = 100 * 365 * 86400  # This keeps every deadline, in milliseconds, exact inside Lua.


class RunnableConfig(TypedDict, total=False):
    """Annotates a `config` parameter without LangChain installed. LangChain's class of this name does as well."""

    configurable: dict[str, Any]
    metadata: dict[str, Any]
    tags: list[str]
    max_concurrency: int | None
    recursion_limit: int
    callbacks: Any
    run_name: str
    run_id: Any


def is_users_key(key: object) -> bool:
    """Whether an entry of `configurable` is the user's own, and not one that the engine reads."""
    return key not in _ENGINE_KEYS and not str(key).startswith(("checkpoint_", "__"))


def to_seconds(value: Any, what: str, *, zero: bool = False) -> float:
    """Check a length of time that a user gave."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{what} must be a number of seconds or a timedelta, not {value!r}.")
    if not (0 < seconds <= _MOST_SECONDS or (zero and seconds == 0)):
        raise ValueError(f"{what} must be {'at least' if zero else 'more than'} 0 and under 100 years, not {value!r}.")
    return float(seconds)


def check_count(value: Any, what: str, low: int = 1, high: int = 2**31) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{what} must be a whole number, not {value!r}.")
    if not low <= value <= high:
        raise ValueError(f"{what} must be between {low} and {high}, not {value}.")


def check_name(value: Any, what: str) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r}.")
    if not value or not value.isprintable():
        raise ValueError(f"{what} must be printable text and not empty, not {value!r}.")


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """When to try again, and how long to wait first. `max_attempts` counts the first attempt."""

    initial_interval: float = 0.5
    backoff_factor: float = 2.0
    max_interval: float = 128.0
    max_attempts: int = 3
    jitter: bool = True
    retry_on: type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool] = default_retry_on

    def __post_init__(self) -> None:
        for name in ("initial_interval", "max_interval"):
            object.__setattr__(self, name, to_seconds(getattr(self, name), f"RetryPolicy.{name}", zero=True))
        if not isinstance(self.backoff_factor, int | float) or not 0 < self.backoff_factor < math.inf:
            raise ValueError(f"RetryPolicy.backoff_factor must be a number above 0, not {self.backoff_factor!r}.")
        check_count(self.max_attempts, "RetryPolicy.max_attempts", high=sys.maxsize)
        classes = self.error_classes
        if not (
            callable(self.retry_on)
            if classes is None
            else all(isinstance(item, type) and issubclass(item, BaseException) for item in classes)
        ):
            raise TypeError(
                "RetryPolicy.retry_on must be an exception class, a sequence of them or a function, "
                f"not {self.retry_on!r}."
            )

    # LangGraph's is a named tuple, and programs derive one policy from another with these.
    def _replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def _asdict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def error_classes(self) -> tuple[type[Exception], ...] | None:
        """`retry_on` as classes, or None if it is a function."""
        if isinstance(self.retry_on, type):
            return (self.retry_on,)
        return tuple(self.retry_on) if isinstance(self.retry_on, Sequence) else None


@dataclass(frozen=True, slots=True, kw_only=True)
class CachePolicy:
    """Reuse a result for calls with the same key. By default the key is the arguments, and it never expires."""

    key_func: Callable[..., str | bytes] | None = None
    ttl: Seconds | None = None

    def __post_init__(self) -> None:
        if self.key_func is not None and not callable(self.key_func):
            raise TypeError(f"CachePolicy.key_func must be a function, not {self.key_func!r}.")
        if self.ttl is not None:
            to_seconds(self.ttl, "CachePolicy.ttl")


@dataclass(frozen=True, slots=True, kw_only=True)
class TimeoutPolicy:
    """Stop an attempt that runs, or shows no progress, for too long."""

    run_timeout: Seconds | None = None
    idle_timeout: Seconds | None = None
    refresh_on: Literal["auto", "heartbeat"] = "auto"

    def __post_init__(self) -> None:
        for name in ("run_timeout", "idle_timeout"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, to_seconds(getattr(self, name), f"TimeoutPolicy.{name}"))
        if self.refresh_on not in ("auto", "heartbeat"):
            raise ValueError(f"TimeoutPolicy.refresh_on must be 'auto' or 'heartbeat', not {self.refresh_on!r}.")


@dataclass(frozen=True, slots=True)
class Limit:
    """A bound shared by every task that names it: `concurrency` attempts at once, `rate` attempts in `per` seconds.

    `key` and `cost` get a call's arguments. Each key has the whole limit to itself, and a call counts as `cost`
    attempts against the rate, or against the concurrency if there is no rate.
    """

    name: str
    concurrency: int | None = None
    rate: int | None = None
    per: Seconds = 1.0
    key: Callable[..., object] | None = None
    cost: Callable[..., float] | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "Limit.name")
        if self.concurrency is None and self.rate is None:
            raise ValueError(f"Limit {self.name!r} limits nothing. Give it concurrency=, rate=, or both.")
        for name in ("concurrency", "rate"):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), f"Limit.{name}")
        to_seconds(self.per, "Limit.per")
        for name in ("key", "cost"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(
                    f"Limit.{name} must be a function of the call's arguments, not {getattr(self, name)!r}."
                )


@dataclass(frozen=True, slots=True)
class Batch:
    """Gather up to `size` calls of a task, for at most `wait` seconds, and give its function a list of their items."""

    size: int
    wait: Seconds = 0.05

    def __post_init__(self) -> None:
        check_count(self.size, "Batch.size", high=10_000)
        object.__setattr__(self, "wait", to_seconds(self.wait, "Batch.wait", zero=True))


@dataclass(frozen=True, slots=True, kw_only=True)
class Command:
    """Input that resumes a paused run: one answer, or a dict of answers by interrupt id."""

    resume: Any = None
    update: Any = field(default=None, repr=False)
    goto: Any = field(default=(), repr=False)
    graph: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.update is not None or self.goto or self.graph is not None:
            raise TypeError(
                "This Command takes only resume=. To steer a StateGraph with update=, goto= or graph=, change the "
                "import to langgraph.types.Command. To change an entrypoint's thread, use update_state()."
            )


@dataclass(slots=True)
class Interrupt:
    """A question that a paused run is waiting to have answered."""

    value: Any
    id: str = ""
    response_schema: dict[str, Any] | None = None


class Deferred(NamedTuple):
    """Given for a field whose value is costly to read, or whose use has to be noted."""

    read: Callable[[], Any]


class _ReadWhenUsed:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        value = instance and vars(instance)[self._name]
        return value.read() if isinstance(value, Deferred) else value

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value


@dataclass(frozen=True)
class ExecutionInfo:
    checkpoint_id: str
    checkpoint_ns: str
    task_id: str
    thread_id: str | None = _ReadWhenUsed()  # type: ignore[assignment]
    run_id: str | None = None
    node_attempt: int = 1
    node_first_attempt_time: float | None = None


@dataclass(frozen=True, kw_only=True)  # With slots, `Runtime[Context](...)` would fail.
class Runtime(Generic[ContextT]):
    """What a body or a task can ask about the run that it is part of."""

    context: ContextT = _ReadWhenUsed()  # type: ignore[assignment]
    store: Any = None
    stream_writer: StreamWriter = field(default=lambda chunk: None)
    heartbeat: Callable[[], None] = field(default=lambda: None)
    cancelled: Callable[[], bool] = field(default=lambda: False)
    previous: Any = _ReadWhenUsed()
    execution_info: ExecutionInfo | None = None
    server_info: None = None  # LangGraph has None here too, anywhere but on its own server.

    def override(self, **changes: Any) -> Self:
        return replace(self, **changes)


class PregelTask(NamedTuple):
    id: str
    name: str
    path: tuple[str, ...]
    error: BaseException | None = None
    interrupts: tuple[Interrupt, ...] = ()
    state: Any = None
    result: Any = None


class StateSnapshot(NamedTuple):
    values: Any
    next: tuple[str, ...]
    config: Config
    metadata: dict[str, Any] | None
    created_at: str | None
    parent_config: Config | None
    tasks: tuple[PregelTask, ...]
    interrupts: tuple[Interrupt, ...]


@dataclass(frozen=True)
class GraphOutput(Generic[OutputT]):
    """What `invoke(version="v2")` returns."""

    value: OutputT
    interrupts: tuple[Interrupt, ...] = ()


class Chunk(NamedTuple):
    """One item of `Run.stream()`. Pass its cursor as `after=` to carry on from the next one."""

    cursor: str
    mode: StreamMode
    data: Any
    ns: tuple[str, ...]
