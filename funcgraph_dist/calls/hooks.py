"""Where optional integrations attach. Each list is empty, and costs nothing, until one of them does."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

# Each is given the `Scope` of an attempt of a task or a body. What it returns is entered around the function, in the
# context that the function runs in.
around_function: list[Callable[[Any], AbstractContextManager[object]]] = []
# Each is asked at a new call for entries to record with it. The attempts of that call find them in `Scope.extra`.
describe_call: list[Callable[[], dict[str, Any]]] = []
# Each is given what a function raised, and returns that or a clearer error.
explain: list[Callable[[BaseException], BaseException]] = []
# Each is given the identity and arguments of a call that names no queue, and may choose one.
route: list[Callable[[str, tuple[Any, ...], dict[str, Any]], str | None]] = []


def call_extra() -> dict[str, Any]:
    return {key: value for describe in describe_call for key, value in describe().items()}
