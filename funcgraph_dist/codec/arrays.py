"""NumPy arrays and scalars, as a dtype, a shape and the items in C order. NumPy is never imported here."""

import re
import sys
from typing import Any

from funcgraph_dist.codec import wire
from funcgraph_dist.codec.wire import Raw, expect
from funcgraph_dist.errors import SerializationError

# numpy.dtype parses a whole language; data may use only what `dtype.str` gives.
_SIMPLE_DTYPE = r"\|O|[<>|][biufcSUVMm]\d{1,9}(\[([1-9]\d{0,8})?[A-Za-z]{1,2}\])?"


def split_array(array: Any) -> list[Any]:
    dtype = _describe(array.dtype)
    if wire.is_too_large(array.nbytes):  # Before a broadcast view is made whole.
        raise wire.TooLargeError
    if dtype == "|O":
        return [wire.ARRAY, dtype, list(array.shape), list(array.flat)]
    if array.dtype.hasobject or not array.itemsize:
        raise _refusal(array.dtype)
    items = _without_padding(_numpy().ascontiguousarray(array).reshape(-1))
    return [wire.ARRAY, dtype, list(array.shape), Raw(items.view("u1").data, array.nbytes)]


def split_scalar(scalar: Any) -> list[Any]:
    if isinstance(scalar, str | bytes):  # An array would drop trailing NULs.
        return [wire.SCALAR, str.__str__(scalar) if isinstance(scalar, str) else bytes(memoryview(scalar))]
    return [wire.SCALAR, _numpy().asarray(scalar)]


def build_array(description: Any, shape: list[int], items: Any) -> Any:
    numpy, dtype = _numpy(), _dtype(description)
    shape = [expect(length, int) for length in expect(shape, list)]
    if description == "|O":
        return numpy.fromiter(expect(items, list), dtype, len(items)).reshape(shape)
    # frombuffer refuses a dtype that holds pointers. The copy makes the array writable.
    return numpy.frombuffer(bytearray(expect(items, bytes)), dtype).reshape(shape)


def build_scalar(content: Any) -> Any:
    numpy = _numpy()
    if type(content) in (str, bytes):
        return (numpy.str_ if type(content) is str else numpy.bytes_)(content)
    return expect(content, numpy.ndarray).reshape(())[()]


def _numpy() -> Any:
    if "numpy" not in sys.modules:
        raise SerializationError(
            "Cannot decode a NumPy value: this process has not loaded NumPy, and data never causes an import. "
            "Import 'numpy' here first (on a worker, add it to FUNCGRAPH_IMPORTS)."
        )
    return sys.modules["numpy"]


def _refusal(dtype: Any) -> SerializationError:
    return SerializationError(f"Cannot encode a NumPy array of dtype {dtype}. Convert it with astype() or tolist().")


def _describe(dtype: Any) -> Any:
    if dtype.names is not None:
        fields = [[name, _describe(dtype[name]), dtype.fields[name][1]] for name in dtype.names]
        return {"fields": fields, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}
    if dtype.subdtype is not None:
        return [_describe(dtype.base), list(dtype.shape)]
    if not re.fullmatch(_SIMPLE_DTYPE, dtype.str) or _numpy().dtype(dtype.str) != dtype:
        raise _refusal(dtype)
    return dtype.str


def _dtype(description: Any) -> Any:
    dtype = _numpy().dtype
    if type(description) is dict:
        fields = [expect(field, list) for field in expect(description["fields"], list)]
        layout = {
            "names": [expect(name, str) for name, _, _ in fields],
            "formats": [_dtype(inner) for _, inner, _ in fields],
            "offsets": [expect(offset, int) for _, _, offset in fields],
            "itemsize": expect(description["itemsize"], int),
        }
        return dtype(layout, align=expect(description["aligned"], bool))
    if type(description) is list:
        base, shape = description
        return dtype((_dtype(base), tuple(expect(length, int) for length in expect(shape, list))))
    if not re.fullmatch(_SIMPLE_DTYPE, description):
        raise ValueError("not a dtype")
    return dtype(description)


def _without_padding(items: Any) -> Any:
    """Zero the unused bytes of each item, which hold whatever was in memory and so differ between processes."""
    numpy, dtype = _numpy(), items.dtype
    if dtype.names is not None:
        clean = numpy.zeros(items.shape, dtype)
        for name in dtype.names:
            clean[name] = _without_padding(items[name])
        return clean
    if dtype.char in "gG" and dtype.isnative and numpy.finfo(dtype).nmant == 63:  # x86 uses 10 bytes of a long double.
        items = items.copy()
        items.view("u1").reshape(-1, numpy.dtype("g").itemsize)[:, 10:] = 0
    return items
