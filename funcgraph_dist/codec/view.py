"""A JSON-ready view of encoded bytes, made without any of the user's classes."""

import binascii
import math
from collections.abc import Callable
from typing import Any

from funcgraph_dist.codec import exceptions, standard, wire
from funcgraph_dist.codec.generics import model_name
from funcgraph_dist.codec.wire import Tag, expect, tag_of
from funcgraph_dist.errors import SerializationError

_SHORT_BYTES = 64
_MAX_INT_BITS = 2000  # Python may refuse to print an int of more than 640 digits.


class Masked(str):
    """The view of a secret. It prints as stars, and has a digest by which replay tells one secret from another."""

    digest: str


def plain(data: bytes) -> Any:
    """Show encoded bytes as dicts with str keys, lists, strs, ints, finite floats, bools and None."""
    try:
        return view(wire.unpack(data))
    except SerializationError:
        raise
    except Exception as error:
        raise wire.unreadable(error) from error


def view(node: Any) -> Any:
    """The view of one node."""
    kind = type(node)
    if kind is list:
        tag = tag_of(node)
        return list(map(view, node)) if tag is None else _VIEWS[tag](*node[1:])
    if kind is dict:
        if "__class__" in node or any(type(name) is not str for name in node):  # It must not pass for an object.
            return _pairs("dict", *(part for pair in node.items() for part in pair))
        return dict(zip(node, map(view, node.values()), strict=True))
    if kind is bytes:
        return _binary("bytes", node)
    if kind is float and not math.isfinite(node):
        return {"__class__": "float", "value": repr(node)}
    return expect(node, str, int, float, bool, type(None))


def _binary(name: str, data: bytes) -> dict[str, Any]:
    import hashlib

    if len(expect(data, bytes)) <= _SHORT_BYTES:
        return {"__class__": name, "value": repr(data)}
    digest = binascii.b2a_base64(hashlib.sha256(data).digest(), newline=False).decode()
    return {"__class__": name, "size": len(data), "sha256_base64": digest}


def _secret(text: str) -> Masked:
    import hashlib

    masked = Masked("**********")
    masked.digest = hashlib.sha256(expect(text, str).encode(errors="surrogatepass")).hexdigest()
    return masked


def _int(data: bytes) -> Any:
    value = standard.BUILDS[wire.INT](data)
    return value if value.bit_length() <= _MAX_INT_BITS else _binary("int", data)


def _pairs(name: str, *parts: Any) -> dict[str, Any]:
    return {"__class__": name, "items": [[view(parts[at]), view(parts[at + 1])] for at in range(0, len(parts), 2)]}


def _named(name: str, *fields: str) -> Callable[..., Any]:
    """Show the first parts under the names of `fields`, and any others as items."""

    def show(*parts: Any) -> dict[str, Any]:
        views = list(map(view, parts))
        shown = {"__class__": name, **dict(zip(fields, views, strict=False))}
        return shown if fields and len(views) <= len(fields) else {**shown, "items": views[len(fields) :]}

    return show


def _object(ref: str, *groups: Any) -> dict[str, Any]:
    shown = {"__class__": model_name(expect(ref, str))}
    for group in groups:
        for name, item in expect(view(group) if group else {}, dict).items():
            while name in shown:  # An extra may have the name of a field.
                name += "'"
                if name.endswith("'" * 4):
                    raise ValueError("too many fields share a name")
            shown[name] = item
    return shown


def _error(*nodes: Any) -> dict[str, Any]:
    first, *linked = map(_record, nodes)
    return {**first, "linked": linked} if linked else first


def _record(node: Any) -> dict[str, Any]:
    record = exceptions.read_record(node)
    shown = {"__class__": model_name(record.ref), "message": record.message, "traceback": record.traceback}
    for name in ("args", "attributes", "contents", "notes", "cause", "context"):
        if getattr(record, name):
            shown[name] = view(getattr(record, name))
    return shown


def _text(text: str, *_: Any) -> Any:
    return expect(text, str)


def _sequence(*items: Any) -> list[Any]:
    return list(map(view, items))


_VIEWS: dict[Tag, Any] = {
    wire.LIST: _sequence,
    wire.TUPLE: _sequence,
    wire.DICT: view,
    wire.PAIRS: lambda *parts: _pairs("dict", *parts),
    wire.SET: _named("set"),
    wire.FROZENSET: _named("frozenset"),
    wire.BYTEARRAY: lambda data: _binary("bytearray", data),
    wire.INT: _int,
    wire.COMPLEX: _named("complex", "real", "imag"),
    wire.RANGE: _named("range", "start", "stop", "step"),
    wire.ORDERED_DICT: lambda *parts: _pairs("collections.OrderedDict", *parts),
    wire.DEFAULT_DICT: _named("collections.defaultdict", "default_factory", "items"),
    wire.DEQUE: _named("collections.deque", "maxlen"),
    wire.COUNTER: _named("collections.Counter", "items"),
    wire.CHAIN_MAP: _named("collections.ChainMap"),
    wire.WRAPPER: _named("collections.User*", "data"),
    wire.DATETIME: _text,
    wire.DATE: _text,
    wire.TIME: _text,
    wire.TIMEDELTA: _named("datetime.timedelta", "days", "seconds", "microseconds"),
    wire.TIMEZONE: _named("datetime.timezone", "offset", "name"),
    wire.ZONE: _named("zoneinfo.ZoneInfo", "key"),
    wire.PYDANTIC_ZONE: _named("pydantic_core.TzInfo", "seconds"),
    wire.DECIMAL: _named("decimal.Decimal", "value"),
    wire.FRACTION: _named("fractions.Fraction", "numerator", "denominator"),
    wire.UUID: lambda data: str(standard.BUILDS[wire.UUID](data)),
    wire.PATH: lambda kind, text: {"__class__": f"pathlib.{_text(kind)}", "value": _text(text)},
    wire.URL: lambda kind, text: _text(text),
    wire.SECRET: _secret,
    wire.ARRAY: _named("numpy.ndarray", "dtype", "shape", "data"),
    wire.SCALAR: _named("numpy.generic", "value"),
    wire.ENUM: lambda ref, key: {**_object(ref), "member": view(key)},
    wire.NAMED_TUPLE: _object,
    wire.DATACLASS: _object,
    wire.MODEL: lambda ref, fields, extra, private, *given: _object(ref, fields, extra, private),
    wire.REGISTERED: lambda ref, value: {**_object(ref), "value": view(value)},
    wire.ERROR: _error,
    wire.LINK: lambda index: {"__class__": "link", "index": expect(index, int)},
    wire.ATTRIBUTE: lambda text, node: view(node),
    wire.REPR: _text,
}
