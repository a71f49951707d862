"""What the engine needs to know about a user's function: its identity, and what to inject."""

import copy
import functools
import inspect
import re
import secrets
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

from funcgraph_dist import codec
from funcgraph_dist.calls import policies
from funcgraph_dist.types import Seconds, TimeoutPolicy, check_name

# A parameter with one of these names is filled in, unless it has a default and is annotated as something else.
_INJECTED = {
    "config": r"\bRunnableConfig\b",
    "writer": r"(?<!asyncio\.)(?<!streams\.)\bStreamWriter\b|Callable\[\[(typing\.)?Any\], None",
    "store": r"\b(Base|Redis|InMemory)Store\b",
    "runtime": "",
    "previous": "",
}


class Function:
    def __init__(
        self, func: Callable[..., Any], name: str | None = None, timeout: Seconds | TimeoutPolicy | None = None
    ) -> None:
        if not callable(func):
            raise TypeError(f"Expected a function, not {func!r}. Pass options by keyword, as in @task(name=...).")
        if name is not None:
            check_name(name, "name=")
        self.func = func
        inner = func
        while isinstance(inner, functools.partial):
            inner = inner.func
        named = inner if hasattr(inner, "__qualname__") else type(inner)
        self.name = name or named.__name__
        module = getattr(named, "__module__", None)
        self.module = codec.module_name(module or "builtins")
        self.identity = f"{self.module}.{named.__qualname__}" + (f":{name}" if name else "")
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
        self.importable = (
            inspect.isroutine(func)
            and (not hasattr(func, "__self__") or inspect.ismodule(func.__self__))
            and "<" not in named.__qualname__
            and self.module != "__main__"
            and module in sys.modules
        )
        # Two closures of one name may hold different variables, so they share no results.
        self.cache_owner = self.identity if self.importable else f"{self.identity} {secrets.token_hex(8)}"
        self.timeout = self._checked(timeout)
        self.injected = _injected(func)

    def _checked(self, timeout: Seconds | TimeoutPolicy | None) -> TimeoutPolicy | None:
        if (policy := _timeout_policy(timeout)) and not self.is_async:
            raise ValueError(
                f"'{self.name}' cannot have a timeout, because a sync function cannot be stopped safely. "
                "Make it `async def`, or use @task(time_limit=...), which leaves the thread of a hung attempt behind."
            )
        return policy

    def with_timeout(self, timeout: Seconds | TimeoutPolicy | None) -> Self:
        changed = copy.copy(self)
        changed.timeout = self._checked(timeout)
        return changed

    def without_injected(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], own: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Drop the caller's own config, store and so on. They cannot be encoded, and the task is given its own."""

        def is_own(name: str, value: Any) -> bool:
            mine = own.get(name)
            return mine is not None and (value is mine or (inspect.ismethod(value) and value == mine))

        for name, index in reversed(self.injected.items()):
            if len(args) == index + 1 and is_own(name, args[index]):
                args = args[:index]
        return args, {
            name: value for name, value in kwargs.items() if not (name in self.injected and is_own(name, value))
        }


def _timeout_policy(timeout: Seconds | TimeoutPolicy | None) -> TimeoutPolicy | None:
    if type(timeout).__name__ == "TimeoutPolicy":
        policies.expect(timeout, TimeoutPolicy, "timeout")
    policy = timeout if isinstance(timeout, TimeoutPolicy) else TimeoutPolicy(run_timeout=timeout)
    return policy if policy.run_timeout or policy.idle_timeout else None


def signature_of(func: Callable[..., Any]) -> inspect.Signature:
    """From Python 3.14 this evaluates annotations, and they may name what only type checkers import."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(func, annotation_format=Format.FORWARDREF)
    return inspect.signature(func)


def _injected(func: Callable[..., Any]) -> dict[str, int]:
    """The parameters to fill in, each with the number of positional arguments that would leave it empty."""
    try:
        parameters = signature_of(func).parameters.values()
    except ValueError:  # Some builtins have no signature.
        return {}
    return {
        each.name: sys.maxsize if each.kind is each.KEYWORD_ONLY else index
        for index, each in enumerate(parameters)
        if each.name in _INJECTED
        and each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)
        and (
            each.default is each.empty
            or each.annotation is each.empty
            or re.search(_INJECTED[each.name], str(each.annotation))
        )
    }
