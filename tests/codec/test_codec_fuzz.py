"""Any bytes give a value or SerializationError, in bounded memory, and import or call nothing."""

import contextlib
import copy
import importlib.util
import json
import random
import struct
import sys
import tracemalloc
import types

import msgpack
import pytest

from funcgraph_dist.codec import dumps, dumps_error, loads, plain, wire
from funcgraph_dist.errors import RemoteError, SerializationError
from tests.samples import ARRAYS, VALUES, Box, Frozen, Page, constructed, failures

SAMPLES = [*map(dumps, VALUES + ARRAYS), *map(dumps_error, failures())]
CLASS_TAGS = [wire.ENUM, wire.NAMED_TUPLE, wire.DATACLASS, wire.MODEL, wire.REGISTERED]
ODD = [-1, 0, 2**31, 2**63 - 1, 1e308, "", "os:system", "builtins:type", "|O", b"", b"\xff" * 9, None, True, [], {}]


def places(node):
    """Every (container, key) within a tree."""
    keys = range(len(node)) if type(node) is list else node if type(node) is dict else ()
    for key in list(keys)[:20]:
        yield node, key
        yield from places(node[key])


PARTS = [container[key] for sample in SAMPLES for container, key in places([wire.unpack(sample)])]


def damage_bytes(rng):
    data = bytearray(rng.choice(SAMPLES))
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 8])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
    return bytes(data)


def damage_tree(rng):
    """Well-formed msgpack with parts in the wrong places, which gets much further than random bytes do."""
    root = [wire.unpack(rng.choice(SAMPLES))]
    for _ in range(rng.randint(1, 3)):
        container, key = rng.choice(list(places(root)))
        container[key] = copy.deepcopy(rng.choice(rng.choice([ODD, PARTS])))
    return wire.pack(root[0])


@contextlib.contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def error_record(ref, args=(), attributes=None, contents=()):
    return [ref, "message", None, list(args), attributes or {}, list(contents), [], None, None, False, False]


@pytest.mark.parametrize("damage", [damage_bytes, damage_tree])
@pytest.mark.slow
def test_damaged_data_gives_a_value_or_the_one_error(damage):
    for sample in SAMPLES:
        loads(sample)
    rng = random.Random(1)
    inputs = [damage(rng) for _ in range(5000)]
    modules, refused = set(sys.modules), 0
    constructed.clear()
    with memory_below(20 * 2**20):
        for data in inputs:
            try:
                loads(data)
            except SerializationError:
                refused += 1
            with contextlib.suppress(SerializationError):
                json.dumps(plain(data), allow_nan=False)
    assert 0 < refused < len(inputs)
    assert not constructed
    # Looking for a time zone may load the database of zones.
    assert not {name for name in set(sys.modules) - modules if not name.startswith(("tzdata", "importlib."))}


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xc1",
        b"\x01\x01",
        b"\x91" * 100_000,
        b"\xc6\xff\xff\xff\xff",
        (b"\xdd" + struct.pack(">I", 500_000)) * 1000 + bytes(500_000),
        msgpack.packb(msgpack.Timestamp(1)),
        wire.pack([msgpack.ExtType(127, b"")]),
        wire.pack([wire.BYTEARRAY, 2**40]),
        wire.pack([wire.COUNTER, [wire.RANGE, 0, 2**60, 1]]),
        wire.pack([wire.ARRAY, "<f8", [2**40], b""]),
        wire.pack([wire.ARRAY, "|O", [1], b"\x01" * 8]),
        wire.pack([wire.ARRAY, ["|O", [1]], [1], b"\x01" * 8]),
        wire.pack([wire.ZONE, "../../etc/hostname"]),
        wire.pack([wire.SET, *(wire.unpack(dumps(n * (2**61 - 1))) for n in range(5000))]),
    ],
    ids=lambda data: data[:12].hex(),
)
def test_small_data_cannot_ask_for_much(data):
    with memory_below(20 * 2**20), pytest.raises(SerializationError):
        loads(data)


def test_data_cannot_run_code_by_naming_it(monkeypatch, tmp_path):
    calls = []

    class Watching(type):
        def __getattr__(cls, name):
            calls.append(name)

    class Ordinary(metaclass=Watching):
        def __new__(cls, *args):
            calls.append("new")

    class Proxy:
        def __getattribute__(self, name):
            calls.append(name)

    module = types.ModuleType("trap")
    vars(module).update(__getattr__=calls.append, function=calls.append, Ordinary=Ordinary, proxy=Proxy())
    monkeypatch.setitem(sys.modules, "trap", module)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("unloaded", "lazy"):
        (tmp_path / f"{name}.py").write_text("import trap; trap.function('imported')")
    spec = importlib.util.find_spec("lazy")
    lazy = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(lazy)
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    calls.clear()

    names = ["missing", "function", "Ordinary", "Ordinary.missing", "proxy", "proxy.inner"]
    for ref in [*(f"trap:{name}" for name in names), "unloaded:Thing", "lazy:Thing", "builtins:type"]:
        nodes = [[tag, ref, *parts] for tag in CLASS_TAGS for parts in ([{}], [{}, {}], [{}, None, None])]
        nodes.append([wire.MODEL, json.dumps([f"{Page.__module__}:Page", ref]), {}, None, None])
        for node in nodes:
            with pytest.raises(SerializationError):
                loads(wire.pack(node))
        assert type(loads(wire.pack([wire.ERROR, error_record(ref)]))) is RemoteError
    assert not calls


def test_a_class_is_made_only_as_its_own_kind():
    node = wire.unpack(dumps(Box(1)))
    assert loads(wire.pack([node[0], f"{Frozen.__module__}:Frozen", {"value": 1}])) == Frozen(1)
    with pytest.raises(SerializationError, match="kind of class"):
        loads(wire.pack([node[0], f"{Page.__module__}:Page", {"items": 1}]))


@pytest.mark.parametrize(
    "fields", [{"object": 1, "start": 0, "end": 1}, {"object": b"a", "start": -(2**40), "end": 1 - 2**40}]
)
def test_a_forged_unicode_error_is_safe_to_print(fields):
    record = error_record("builtins:UnicodeDecodeError", attributes={"encoding": "x", "reason": "y", **fields})
    assert str(loads(wire.pack([wire.ERROR, record]))) == ""


def test_a_group_cannot_contain_itself():
    record = error_record("builtins:ExceptionGroup", contents=["group", [wire.LINK, 0]])
    assert type(loads(wire.pack([wire.ERROR, record]))) is RemoteError
