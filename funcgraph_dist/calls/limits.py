"""What a `Limit` makes of one call: the key that it counts under, and its cost."""

import enum
import hashlib
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any
from uuid import UUID

from funcgraph_dist.calls import policies
from funcgraph_dist.storage.encryption import Cipher
from funcgraph_dist.storage.redis.lanes import LaneLimit
from funcgraph_dist.types import Limit

_MOST_LIMITS = 16
_LONGEST_KEY = 80


def checked(given: Limit | Sequence[Limit] | None) -> tuple[Limit, ...]:
    limits: Any = () if given is None else given if type(given) in (list, tuple) else (given,)
    for limit in limits:
        policies.expect(False if limit is None else limit, Limit, "limit")
    names = [limit.name for limit in limits]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"A task has two limits named {twice[0]!r}. Give each a name of its own.")
    if len(names) > _MOST_LIMITS:
        raise ValueError(f"A task can have {_MOST_LIMITS} limits, not {len(names)}. Tell tenants apart with key=.")
    return tuple(limits)


def rule_of(limit: Limit, key: str | None = None) -> LaneLimit:
    name = f"limit:{limit.name}" if key is None else f"limit:{limit.name}\t{key}"
    return LaneLimit(name, limit.concurrency, limit.rate, limit.rate and policies.milliseconds(limit.per, "per"))


def key_of(limit: Limit, task: str, args: Sequence[Any], kwargs: dict[str, Any], cipher: Cipher) -> str | None:
    """The key as text that is the same in every process, and is short and printable since people are shown it."""
    if limit.key is None:
        return None
    text = _spell(_apply(limit.key, "key", limit, task, args, kwargs), limit)
    if len(text) <= _LONGEST_KEY and text.isprintable() and not cipher.has_keys:
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]
    if cipher.has_keys:  # It comes from the arguments, and may well be a credential.
        return cipher.keyed_hex(digest)
    return "".join(filter(str.isprintable, text[: _LONGEST_KEY // 2])) + f"...{digest}"


def _spell(key: object, limit: Limit) -> str:
    if isinstance(key, enum.Enum):
        return _spell(key.value, limit)
    if isinstance(key, tuple):
        return repr(tuple(_spell(part, limit) for part in key))
    if isinstance(key, str | bytes | Real | UUID | None):
        return str(key)
    raise TypeError(
        f"The key of the Limit {limit.name!r} returned a {type(key).__name__}, which may not be spelled alike in "
        "every process. Return a string, a number, a UUID, or a tuple of those."
    )


def cost_of(limit: Limit, task: str, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    if limit.cost is None:
        return 1
    cost = _apply(limit.cost, "cost", limit, task, args, kwargs)
    if not isinstance(cost, Real) or not float(cost) >= 0:
        shown = cost if isinstance(cost, Real) else f"a {type(cost).__name__}"
        raise ValueError(f"The cost of the Limit {limit.name!r} returned {shown}. Return a number, 0 or more.")
    most = limit.rate or limit.concurrency or 0
    if float(cost) > most:
        raise ValueError(
            f"A call of '{task}' costs {float(cost):,g}, and the Limit {limit.name!r} allows {most:,} in all, so the "
            "call could never start. Split its input, or raise the limit."
        )
    return math.ceil(float(cost))


def _apply(
    function: Callable[..., object], option: str, limit: Limit, task: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> object:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        error.add_note(f"Raised by the {option} of the Limit {limit.name!r}, given the arguments of '{task}'.")
        raise
