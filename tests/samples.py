"""Values and exceptions of every kind that the codec takes, and the classes that they are made of."""

import dataclasses
import enum
import json
import os
import sys
import threading
import types
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, UserString, defaultdict, deque, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from typing import Any, Generic, List, Literal, NamedTuple, Optional, TypeVar  # noqa: UP035
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import pydantic_core
from typing_extensions import TypedDict

from funcgraph_dist.codec import (
    dumps,
    loads,
    register_type,
)
from funcgraph_dist.errors import NodeTimeoutError

T = TypeVar("T")
Renamed = namedtuple("Other", "a b")
constructed = []


class Colour(enum.StrEnum):
    RED = "red"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: Any


@dataclasses.dataclass
class Box(Generic[T]):
    value: T

    def __post_init__(self):
        constructed.append(self)
        self.derived = "kept"


class User(pydantic.BaseModel, extra="allow"):
    name: str
    age: int = 0
    seen: datetime | None = None
    _token: str = "unset"

    @pydantic.field_validator("name")
    @classmethod
    def check(cls, name):
        constructed.append(name)
        if name == "bad":
            raise ValueError("a bad name")
        if name == "odd":
            raise pydantic_core.PydanticCustomError("odd", "{name} is odd", {"name": name})
        return name


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Link(pydantic.BaseModel):
    url: pydantic.HttpUrl


class Row(TypedDict):
    n: int


class Numbers(pydantic.RootModel[list[int]]):
    pass


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return self.cents == other.cents

    def __repr__(self):
        return f"Money({self.cents})"


register_type(Money, lambda money: dumps(money.cents), lambda data: Money(loads(data)))


class DeclinedError(Exception):
    def __init__(self, code, *, detail):
        constructed.append(code)
        super().__init__(f"declined with {code}")
        self.code, self.detail = code, detail


class ResponseError(Exception):
    def __init__(self, response):
        self.response = response

    def __str__(self):
        return f"status {self.response.status}"


class MixedError(ValueError, OSError):
    __slots__ = ("slot",)


VALUES = [
    *(None, True, 0, -(2**63), 2**64 - 1, 2**64, -(2**63) - 1, -(7**900), -0.0, float("inf"), 1 + 2j),
    *("", "é\udc80", b"\xc1", bytearray(b"a"), [bytearray(b"a")], {"k": bytearray()}, range(1, 10**30, 3)),
    *([], {}, (), [1, [2, {"a": None}]], [(1,), {"a": (2, [3])}], [0.5] * 50, [*range(50), 2**70], list(range(5000))),
    *({1, 2}, frozenset({(1, 2)}), {1: "a", (2, 3): "b", None: 1, b"k": 2}, {Colour.RED: 1}, {"\ud800": 1}),
    *(OrderedDict(b=1, a=2), defaultdict(list, a=[1]), defaultdict(None), deque([1], 3), Counter("aab")),
    *(ChainMap({"a": 1}, {"a": 2}), date(2024, 2, 29), time(1, 2, 3, 4, UTC, fold=1), timedelta(-1, 2, 3)),
    *(datetime(2024, 1, 1), datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=2), "EET"))),
    datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    *(UserDict(a=(1,)), UserList([1]), UserString("a"), Link(url="https://example.org/é?a=1")),
    *(Decimal("1.10"), Decimal("-1E+30"), Fraction(-1, 3), UUID(int=5), Path("/a/b"), PureWindowsPath("C:/a")),
    *(Colour.RED, Access.READ | Access.WRITE, Access(0), Access(9), Point(1, (2,)), Renamed(1, 2)),
    *(Frozen({1}), Box[int](1), Money(5), Numbers([1]), User(name="a", note=(1,), seen="2024-01-01T00:00:00+02:00")),
    *(Page[int](items=[1]), Page[Page[User] | None](items=[None]), Page[dict[str, Literal["a"]]](items=[])),
    *(Page[Optional[List[int]]](items=[]), Page[Row](items=[{"n": 1}])),  # noqa: UP006, UP045
    *(np.float32(1.5), np.float64(2), np.bool_(True), np.str_("a"), np.bytes_(b"a\0"), np.datetime64("2024-01-01")),
]
ARRAYS = [
    np.arange(6).reshape(2, 3).T,
    np.array(1.5),
    np.zeros((0, 3), ">i2"),
    np.array(["a", "bc"]),
    np.array([1, 2], "m8[5ms]"),
    np.array([1, 2], np.longdouble),
    np.array([[1, "a"], [(2,), None]], object),
    np.ones(2, np.dtype([("a", "u1"), ("b", "f8", (2,))], align=True)),
]


def raised(action):
    try:
        action()
    except BaseException as error:
        return error
    raise AssertionError("nothing was raised")


def throw(error, cause=None):
    raise error from cause


def failures():
    return [
        raised(lambda: throw(DeclinedError(402, detail={"a": (1,)}), KeyError("card"))),
        raised(lambda: os.rename("/missing/a", "/missing/b")),
        raised(lambda: b"\xff".decode()),
        raised(lambda: "é".encode("ascii")),
        raised(lambda: compile("1 +", "file.py", "exec")),
        raised(lambda: sys.exit(3)),
        raised(lambda: json.loads("{")),
        raised(lambda: User(name="bad", age="x")),
        raised(lambda: User(name="odd")),
        raised(lambda: Page[int].model_validate_json('{"items": 1}')),
        OSError("no errno"),
        StopIteration((1, 2)),
        KeyError(threading.Lock()),
        ValueError(types.SimpleNamespace(), 1),
        ValueError(memoryview(b"")),
        MixedError("both"),
        NodeTimeoutError("n", 1.0, kind="run", run_timeout=1.0),
        ExceptionGroup("many", [ValueError(1), ExceptionGroup("inner", [KeyError(2)])]),
    ]


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value
