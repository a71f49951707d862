"""Values keep their types and their bytes; what cannot is refused with a reason."""

import dataclasses
import gc
import json
import os
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import msgpack
import numpy as np
import pytest

from funcgraph_dist.codec import (
    MAX_BYTES,
    MAX_DEPTH,
    dumps,
    fingerprint,
    loads,
    plain,
    register_type,
)
from funcgraph_dist.errors import SerializationError
from tests.harness import ROOT
from tests.samples import (
    ARRAYS,
    VALUES,
    Box,
    Frozen,
    Money,
    Page,
    User,
    constructed,
    nested,
)


def python(code, *arguments, cwd=None, seed="0"):
    """Run a new interpreter that can import the samples, and give its output."""
    env = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *(["-c", code] if code else []), *arguments]
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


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


@pytest.mark.slow
def test_bytes_and_fingerprints_are_the_same_in_every_process():
    code = """
from funcgraph_dist.codec import dumps, fingerprint
from tests.samples import *
values = [*VALUES, *ARRAYS, set("abcdefgh"), {frozenset("abc"), "d", 1}, DeclinedError(1, detail=set("abcdefgh"))]
print(dumps(values).hex(), fingerprint(values).hex())
"""
    assert python(code, seed="1") == python(code, seed="2")


@pytest.mark.slow
def test_a_generic_model_decodes_where_it_was_never_parametrised():
    data = dumps(Page[tuple[Frozen, ...]](items=[(Frozen(1),)]))
    code = f"import tests.samples; from funcgraph_dist.codec import loads; print(repr(loads({data!r})))"
    assert python(code) == "Page[tuple[Frozen, ...]](items=[(Frozen(value=1),)])"


@pytest.mark.slow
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
print({{"numpy", "pydantic", "tests.samples"}} & set(sys.modules))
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
@pytest.mark.slow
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


def test_fingerprints_ignore_dict_order_and_nothing_else():
    assert fingerprint([{"a": 1, "b": {1: 2, 3: (4,)}}]) == fingerprint([{"b": {3: (4,), 1: 2}, "a": 1}])
    values = [1, 1.0, True, "1", [1], (1,), {1}, OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), {"a": 1, "b": 2}]
    assert len(set(map(fingerprint, values))) == len(values)
