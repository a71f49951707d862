"""The retry and cache rules, as plain functions. Tasks and entrypoint bodies share them."""

import random
import warnings
from collections.abc import Sequence
from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.errors import ReplayError, RunCancelledError, SerializationError, StorageError
from funcgraph_dist.storage.cache import entry_name
from funcgraph_dist.transient import retry_after
from funcgraph_dist.types import CachePolicy, RetryPolicy, Seconds, to_seconds

# These say that the journal cannot be trusted or written. No caller may catch one and go on, and none is retried.
FATAL = (ReplayError, StorageError)

BY_ARGUMENTS = CachePolicy()

_jitter = random.SystemRandom()  # This leaves the user's seeded generator alone.


def expect(value: object, kind: type, option: str) -> None:
    """Refuse an option of the wrong type, and say so plainly when it is LangGraph's class of the same name."""
    if value is None or isinstance(value, kind):
        return
    found = type(value)
    advice = f"Use {kind.__name__} from funcgraph_dist."
    if isinstance(value, type) and issubclass(value, kind):
        advice = f"Pass an instance, as in {value.__name__}(...)."
    elif found.__module__.startswith("langgraph"):
        advice = f"Change the import: {kind.__name__} from funcgraph_dist, in place of {found.__module__}."
    raise TypeError(f"{option} cannot be a {found.__qualname__}. {advice}")


def renamed(old: str, old_value: Any, new: str, new_value: Any, stacklevel: int) -> Any:
    """The value of an option that LangGraph still takes under its former name."""
    if old_value is not None:
        warnings.warn(f"{old}= is deprecated. Use {new}=.", DeprecationWarning, stacklevel + 1)
    return old_value if new_value is None else new_value


def retry_policies(given: RetryPolicy | Sequence[RetryPolicy] | None) -> tuple[RetryPolicy, ...]:
    policies: Any = () if given is None else given if type(given) in (list, tuple) else (given,)
    for policy in policies:
        expect(False if policy is None else policy, RetryPolicy, "retry_policy")
    return tuple(policies)


def retry_delay(policies: Sequence[RetryPolicy], error: BaseException, failures: int) -> float | None:
    """Seconds until the next attempt, or None to give up. `failures` includes this one."""
    if not isinstance(error, Exception) or isinstance(error, (*FATAL, RunCancelledError)):
        return None
    policy = next((each for each in policies if applies(each, error)), None)
    if policy is None or failures >= policy.max_attempts:
        return None
    try:
        delay = min(policy.max_interval, policy.initial_interval * float(policy.backoff_factor) ** (failures - 1))
    except OverflowError:
        delay = policy.max_interval if policy.initial_interval else 0
    return max(delay, retry_after(error)) + (_jitter.random() if policy.jitter else 0)


def applies(policy: RetryPolicy, error: Exception) -> bool:
    if (classes := policy.error_classes) is not None:
        return isinstance(error, classes)
    judge: Any = policy.retry_on
    try:
        return bool(judge(error))
    except Exception as broken:
        error.add_note(f"It was not retried, because retry_on raised {broken!r}.")
        return False


def cache_entry(policy: CachePolicy, owner: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, int]:
    """The entry's name, and its ttl in ms (0 for none)."""
    name = owner.partition(" ")[0]
    if policy.key_func is None:
        try:
            key = codec.fingerprint([list(args), kwargs])
        except SerializationError as error:
            raise SerializationError(f"Cannot make a cache key for '{name}'; give it a key_func. {error}") from None
    else:
        try:
            chosen = policy.key_func(*args, **kwargs)
        except Exception as error:
            error.add_note(
                f"Raised by key_func, given the arguments of '{name}'. A task inherits its entrypoint's key_func "
                "unless it has a cache_policy of its own."
            )
            raise
        if not isinstance(chosen, str | bytes):
            raise TypeError(f"The key_func for '{name}' returned a {type(chosen).__name__}. Return a str or bytes.")
        key = codec.dumps(chosen.encode(errors="surrogatepass") if isinstance(chosen, str) else chosen)
    return entry_name(owner, key), 0 if policy.ttl is None else milliseconds(policy.ttl, "ttl")


def milliseconds(length: Seconds, option: str) -> int:
    """A length for Redis, where 0 would mean that there is none."""
    return max(1, round(to_seconds(length, option) * 1000))
