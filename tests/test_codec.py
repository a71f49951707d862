"""Values keep their types and their bytes; what cannot is refused with a reason."""

import dataclasses
import enum
import errno
import gc
import json
import os
import subprocess
import sys
import threading
import traceback
import types
import weakref
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from typing import Any, Generic, List, Literal, NamedTuple, Optional, TypeVar  # noqa: UP035
from uuid import UUID
from zoneinfo import ZoneInfo

import msgpack
import numpy as np
import pydantic
import pydantic_core
import pytest
from typing_extensions import TypedDict

from funcgraph_dist.codec import (
    MAX_BYTES,
    MAX_DEPTH,
    dumps,
    dumps_error,
    fingerprint,
    loads,
    plain,
    register_type,
    remote_traceback,
)
from funcgraph_dist.errors import NodeTimeoutError, RemoteError, SerializationError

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


def python(code, *arguments, cwd=None, seed="0"):
    """Run a new interpreter that can import this file, and give its output."""
    env = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": str(Path(__file__).parent)}
    command = [sys.executable, *(["-c", code] if code else []), *arguments]
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_the_same(value):
    data = dumps(value)
    constructed.clear()
    copy = loads(data)
    assert (type(copy), copy, repr(copy), dumps(copy)) == (type(value), value, repr(value), data)
    assert not constructed
    assert json.loads(json.dumps(plain(data), allow_nan=False)) == plain(data)


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.dtype))
def test_an_array_comes_back_the_same_and_writable(array):
    copy = loads(dumps(array))
    assert (copy.dtype, copy.shape, copy.flags.writeable) == (array.dtype, array.shape, True)
    assert np.array_equal(copy, array)
    assert dumps(copy) == dumps(array)


def test_objects_keep_what_equality_does_not_show():
    user = User(name="a", note=1)
    user._token = "secret"
    copy, box = loads(dumps([user, Box(1)]))
    assert (copy._token, copy.model_fields_set, copy.model_extra) == ("secret", {"name", "note"}, {"note": 1})
    assert box.derived == "kept"


def test_langchain_messages_are_ordinary_values():
    messages = pytest.importorskip("langchain_core.messages")
    usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}
    sent = [
        messages.AIMessage("", tool_calls=[{"name": "f", "args": {"a": 1}, "id": "1"}], usage_metadata=usage),
        messages.ToolMessage("done", tool_call_id="1", artifact={"rows": (1, 2)}),
        messages.AIMessageChunk("a", tool_call_chunks=[{"name": "f", "args": "{", "id": "1", "index": 0}]),
    ]
    received = loads(dumps(sent))
    assert received == sent
    assert (received[2] + received[2]).content == "aa"


@pytest.mark.parametrize("value", [{"a": [1, 2.5, None]}, [b"x" * 2**20, {"a": "é" * 2**20, "b": b"y" * 2**20}, 1]])
def test_plain_data_is_ordinary_msgpack(value):
    assert dumps(value) == msgpack.packb(value)


def test_bytes_and_fingerprints_are_the_same_in_every_process():
    code = """
from test_codec import *
values = [*VALUES, *ARRAYS, set("abcdefgh"), {frozenset("abc"), "d", 1}, DeclinedError(1, detail=set("abcdefgh"))]
print(dumps(values).hex(), fingerprint(values).hex())
"""
    assert python(code, seed="1") == python(code, seed="2")


def test_a_generic_model_decodes_where_it_was_never_parametrised():
    data = dumps(Page[tuple[Frozen, ...]](items=[(Frozen(1),)]))
    code = f"import {__name__} as t; print(repr(t.loads({data!r})))"
    assert python(code) == "Page[tuple[Frozen, ...]](items=[(Frozen(value=1),)])"


def test_heavy_libraries_are_never_imported():
    code = f"""
import sys
from funcgraph_dist.codec import *
from funcgraph_dist.errors import SerializationError
for data in {[dumps(np.zeros(1)), dumps(User(name="a"))]!r}:
    plain(data)
    try:
        loads(data)
    except SerializationError as error:
        print("Import" in str(error))
print({{"numpy", "pydantic", {__name__!r}}} & set(sys.modules))
"""
    assert python(code).split() == ["True", "True", "set()"]


@pytest.mark.parametrize("base", [str, int, float, list, dict, tuple, set, bytes, OrderedDict, Decimal])
def test_an_unknown_subclass_is_refused(base):
    with pytest.raises(SerializationError, match=r"Special.*register_type"):
        dumps({"a": [type("Special", (base,), {})()]})


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (threading.Lock(), "lock"),
        (memoryview(b"a"), "memoryview"),
        (msgpack.Timestamp(1), "Timestamp"),
        (defaultdict(lambda: 1), "default_factory"),
        (np.ma.array([1]), "MaskedArray"),
        (np.zeros(1, [("a", object)]), "dtype"),
        (dataclasses.make_dataclass("Both", [], bases=(dict,))(), "Both"),
        ({n * (2**61 - 1) for n in range(300)}, "same hash"),
    ],
)
def test_a_refusal_names_the_cause(value, named):
    with pytest.raises(SerializationError, match=named):
        dumps([value])


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {"a": v}, lambda v: {1: v}])
def test_nesting_works_up_to_the_limit(wrap):
    value = nested(MAX_DEPTH, wrap)
    assert loads(dumps(value)) == value
    assert plain(dumps(value))
    with pytest.raises(SerializationError, match=f"limit of {MAX_DEPTH}"):
        dumps(wrap(value))


def test_a_cycle_is_refused():
    items, box = [b"x" * 2**20], Box(None)
    items.append(items)
    box.value = {"self": box}
    for value in (items, box):
        with pytest.raises(SerializationError, match="cycle"):
            dumps(value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(MAX_BYTES),
        lambda: ["x" * 2**20] * 10**5,
        lambda: [{"x" * 2**20: 1}] * 10**5,
        lambda: [[0.5] * 10**4] * 10**4,
        lambda: nested(90, lambda v: [v, v]),
        lambda: nested(90, lambda v: (v, {"a": v})),
        lambda: np.broadcast_to(0, (10**6, 10**6)),
    ],
)
def test_a_value_past_the_size_limit_is_refused(make):
    for encode in (dumps, fingerprint):
        with pytest.raises(SerializationError, match="128 MB"):
            encode(make())


def test_a_large_value_works():
    array = np.arange(50 * 2**17)
    assert np.array_equal(loads(dumps({"a": (array,)}))["a"][0], array)


def test_threads_do_not_share_state():
    values = [[n, "x" * n, Money(n)] for n in range(500)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda value: loads(dumps(value)), values)) == values


def test_register_type_reports_misuse():
    class Broken:
        pass

    register_type(Broken, lambda value: 1 / 0, Broken)
    with pytest.raises(SerializationError, match=r"encode function.*Broken.*ZeroDivisionError"):
        dumps(Broken())
    with pytest.raises(TypeError, match="fixed encoding"):
        register_type(dict, list, dict)


def test_local_classes_stay_apart_and_can_be_collected():
    def make():
        @dataclasses.dataclass
        class Local:
            value: int

        return Local

    first, second = make(), make()
    one, two = dumps(first(1)), dumps(second(1))
    assert (type(loads(one)), type(loads(two))) == (first, second)
    watch = weakref.ref(first)
    del first, second
    gc.collect()
    assert watch() is None
    with pytest.raises(SerializationError, match="top level of a module"):
        loads(one)


@pytest.mark.parametrize("command", [["app.py"], ["-m", "app"]])
def test_a_script_exchanges_its_classes_with_a_process_that_imports_it(tmp_path, command):
    (tmp_path / "app.py").write_text("""
import dataclasses, subprocess, sys
from funcgraph_dist.codec import dumps, loads, module_name

@dataclasses.dataclass
class Order:
    n: int

def work():
    sys.stdout.buffer.write(dumps(Order(loads(sys.stdin.buffer.read()).n + 1)))

if __name__ == "__main__":
    import app
    reply = subprocess.check_output([sys.executable, "-c", "import app; app.work()"], input=dumps(Order(1)))
    print(module_name(__name__), loads(reply) == Order(2))
""")
    assert python(None, *command, cwd=tmp_path) == "app True"


@pytest.mark.parametrize("error", failures(), ids=lambda error: type(error).__name__)
def test_an_exception_keeps_its_class_and_message_over_two_hops(error):
    data = dumps_error(error)
    constructed.clear()
    copy = loads(dumps_error(loads(data)))
    assert (type(copy), str(copy), repr(copy.args)) == (type(error), str(error), repr(error.args))
    for name in ("errno", "filename", "filename2", "start", "object", "lineno", "code", "value", "detail", "kind"):
        assert getattr(copy, name, None) == getattr(error, name, None)
    assert repr(copy.__cause__) == repr(error.__cause__)
    assert not constructed
    assert dumps(loads(dumps(error))) == dumps(error)
    assert json.loads(json.dumps(plain(data)))["message"] == str(error)


def test_the_remote_traceback_is_printed_once():
    def origin():
        error = OSError(errno.EIO, "boom")
        error.add_note("a note")
        raise error

    error = raised(origin)
    assert remote_traceback(error) is None
    for _ in range(3):
        error = raised(lambda error=error: throw(loads(dumps_error(error))))
    printed = "".join(traceback.format_exception(error))
    assert (printed.count("in origin"), printed.count("in throw"), error.__notes__[0]) == (1, 3, "a note")
    assert remote_traceback(error).endswith("OSError: [Errno 5] boom")


def test_chains_may_be_long_shared_and_cyclic():
    first = error = ValueError(0)
    for n in range(2000):
        outer = ValueError(n)
        outer.__cause__ = outer.__context__ = outer.inner = error
        error = outer
    first.__context__ = error
    last = copy = loads(dumps_error(error))
    for _ in range(2000):
        assert last.__cause__ is last.__context__ is last.inner
        last = last.__cause__
    assert last.__context__ is copy


def test_an_attribute_that_cannot_be_encoded_becomes_its_repr():
    lock = threading.Lock()
    error = DeclinedError(1, detail=lock)
    error.huge = nested(90, lambda v: [v, v])
    copy = loads(dumps_error(error))
    assert (type(copy), copy.code, copy.detail, copy.huge) == (
        DeclinedError,
        1,
        repr(lock),
        "<list too large to encode>",
    )


def test_a_message_made_from_a_lost_attribute_is_kept():
    copy = loads(dumps_error(loads(dumps_error(ResponseError(types.SimpleNamespace(status=503))))))
    assert isinstance(copy, ResponseError)
    assert str(copy) == "status 503"


def test_an_attribute_that_cannot_be_decoded_becomes_its_repr(monkeypatch):
    data = dumps_error(DeclinedError(1, detail=Frozen(2)))
    monkeypatch.delitem(globals(), "Frozen")
    assert loads(data).detail == "Frozen(value=2)"


def test_a_hostile_exception_is_still_encoded():
    class HostileError(Exception):
        def __getattribute__(self, name):
            raise RuntimeError(name)

        def __str__(self):
            raise RuntimeError

    assert "unprintable" in plain(dumps_error(HostileError()))["message"]


def test_an_unloaded_exception_passes_through_as_remote_error(monkeypatch):
    data = dumps_error(raised(lambda: throw(DeclinedError(402, detail=Frozen(1)), KeyError("card"))))
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, __name__)
        remote = loads(data)
        data = dumps_error(remote)
    assert type(remote) is RemoteError
    assert (remote.type_name, remote.message) == (f"{__name__}.DeclinedError", "declined with 402")
    assert "in throw" in remote_traceback(remote)
    copy = loads(data)
    assert (type(copy), copy.detail, copy.__cause__.args) == (DeclinedError, Frozen(1), ("card",))


def test_fingerprints_ignore_dict_order_and_nothing_else():
    assert fingerprint([{"a": 1, "b": {1: 2, 3: (4,)}}]) == fingerprint([{"b": {3: (4,), 1: 2}, "a": 1}])
    values = [1, 1.0, True, "1", [1], (1,), {1}, OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), {"a": 1, "b": 2}]
    assert len(set(map(fingerprint, values))) == len(values)


def test_the_plain_view():
    value = {"id": UUID(int=1), "at": datetime(2024, 1, 2, tzinfo=UTC), "box": Frozen((1, 2))}
    assert plain(dumps(value)) == {
        "id": "00000000-0000-0000-0000-000000000001",
        "at": "2024-01-02T00:00:00+00:00",
        "box": {"__class__": f"{__name__}.Frozen", "value": [1, 2]},
    }


def test_different_content_gives_different_views():
    values = [
        *(b"a", "a", bytes(99), bytes(98) + b"a", np.zeros(99), np.ones(99), np.zeros(99, int), 2**9999, 2**9999 + 1),
        *({1: 0}, {"1": 0}, float("nan"), "nan", Frozen(1), plain(dumps(Frozen(1))), Decimal(1), "1"),
        *(User(name="a"), User(name="a", more=1), DeclinedError(1, detail=1), DeclinedError(1, detail=2)),
    ]
    assert len({json.dumps(plain(dumps(value))) for value in values}) == len(values)
