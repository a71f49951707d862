"""Where optional integrations attach. Each list is empty, and costs nothing, until one of them does."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from funcgraph_dist.calls.scope import Scope

# Entered around each attempt of a task or a body, in the context that its function runs in.
around_function: list[Callable[["Scope"], AbstractContextManager[Any]]] = []
# Asked at each new call for entries to record with it. The attempts of that call find them in `Scope.extra`.
describe_call: list[Callable[[], dict[str, Any]]] = []
# Given what a function raised; returns it, or a clearer error.
explain: list[Callable[[BaseException], BaseException]] = []


def call_extra() -> dict[str, Any]:
    return {key: value for describe in describe_call for key, value in describe().items()}
