"""A store's items, and the rules by which a search selects them."""

import builtins
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias

Namespace: TypeAlias = tuple[str, ...]
Test: TypeAlias = Callable[[Any], bool]


@dataclass(eq=False)
class Item:
    """A value in a store, with its place and its times (UTC, by Redis's clock)."""

    namespace: Namespace
    key: str
    value: builtins.dict[str, Any]
    created_at: datetime
    updated_at: datetime

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Item) and Item.dict(self) == Item.dict(other)

    def __hash__(self) -> int:
        return hash((self.namespace, self.key))

    def dict(self) -> builtins.dict[str, Any]:
        times = {"created_at": self.created_at.isoformat(), "updated_at": self.updated_at.isoformat()}
        return {"namespace": list(self.namespace), "key": self.key, "value": self.value, **times}


@dataclass(eq=False)
class SearchItem(Item):
    """An item that a search found. Searches do not rank, so `score` is None."""

    score: float | None = None

    def dict(self) -> builtins.dict[str, Any]:
        return super().dict() | {"score": self.score}


def fits(labels: Namespace, pattern: Namespace) -> bool:
    """Whether the labels are those of the pattern, in which "*" stands for any one label."""
    return len(labels) == len(pattern) and all(want in ("*", got) for got, want in zip(labels, pattern, strict=True))


def compile_filter(filter: Mapping[str, Any]) -> Test:
    """A test of an item's value. It is built before the search, so a mistake is refused even if there are no items."""
    if not isinstance(filter, Mapping):
        raise TypeError(f"A store's filter must be a dict of fields and their values, not {filter!r:.60}.")
    tests = {field: _compile(wanted) for field, wanted in filter.items()}
    return lambda value: isinstance(value, Mapping) and all(test(value.get(field)) for field, test in tests.items())


def _compile(wanted: Any) -> Test:
    if isinstance(wanted, list | tuple):
        tests = [_compile(each) for each in wanted]
        return lambda value: (
            isinstance(value, list | tuple) and len(value) == len(tests) and all(map(operator.call, tests, value))
        )
    if not isinstance(wanted, Mapping):
        return lambda value: _equal(value, wanted)
    if not any(isinstance(name, str) and name.startswith("$") for name in wanted):
        return compile_filter(wanted)
    for name in wanted:
        if name not in _OPERATORS:
            raise ValueError(f"A store's filter has no operator {name!r}. Use {', '.join(_OPERATORS)}.")
    return lambda value: all(_OPERATORS[name](value, operand) for name, operand in wanted.items())


def _equal(value: Any, operand: Any) -> bool:
    try:
        return bool(value == operand)
    except ValueError:  # Comparing an array gives no single answer.
        return False


def _ordering(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], bool]:
    """A field that is missing, or cannot be put in order with the operand, does not match."""

    def holds(value: Any, operand: Any) -> bool:
        try:
            return bool(compare(_as_number(value), _as_number(operand)))
        except (TypeError, ValueError, ArithmeticError):
            return False

    return holds


def _as_number(value: Any) -> Any:
    """As in LangGraph, "10" is more than "9". Other text, such as an ISO date, is compared as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": _equal,
    "$ne": lambda value, operand: not _equal(value, operand),
    "$gt": _ordering(operator.gt),
    "$gte": _ordering(operator.ge),
    "$lt": _ordering(operator.lt),
    "$lte": _ordering(operator.le),
}
