"""The types of the standard library, each as a pair: split a value into parts, and build it from them.

Modules that are slow to import are named by string and imported when data first holds one of their types.
"""

import re
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, UserString, defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta, timezone
from functools import partial
from itertools import chain
from typing import Any

from funcgraph_dist import settings
from funcgraph_dist.codec import wire
from funcgraph_dist.codec.names import loaded
from funcgraph_dist.codec.wire import Split, Tag, expect
from funcgraph_dist.errors import SerializationError

_FACTORIES = {
    cls.__name__: cls
    for cls in (bool, bytes, dict, float, frozenset, int, list, set, str, tuple, Counter, OrderedDict, deque)
}
_WRAPPERS: dict[type, type] = {dict: UserDict, list: UserList, str: UserString}
_URLS = ("AnyUrl", "AnyHttpUrl", "HttpUrl", "AnyWebsocketUrl", "WebsocketUrl", "FileUrl", "FtpUrl")
_PATHS = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_MAX_COLLISIONS = 256
_MAX_RANGE_BITS = 4096


class Repr(str):
    """The repr of something that an exception held and that could not travel. It prints as the original did."""

    text: str | None = None

    def __repr__(self) -> str:
        return str.__str__(self)

    def __str__(self) -> str:
        return repr(self) if self.text is None else self.text


def check_keys(keys: Sequence[Any]) -> Sequence[Any]:
    """Refuse keys that share one hash by the hundred: a set or dict of them takes quadratic time to build."""
    if len(keys) > _MAX_COLLISIONS and max(Counter(map(hash, keys)).values()) > _MAX_COLLISIONS:
        raise SerializationError(
            f"More than {_MAX_COLLISIONS} keys of a set or dict have the same hash. Use a list, or other keys."
        )
    return keys


def _check_range(*bounds: int) -> Sequence[int]:
    # Making a range divides its bounds, which takes quadratic time.
    if any(expect(bound, int).bit_length() > _MAX_RANGE_BITS for bound in bounds):
        raise SerializationError(f"A range has a bound of more than {_MAX_RANGE_BITS} bits. Pass the bounds as ints.")
    return bounds


def _split_pairs(tag: Tag, mapping: dict[Any, Any]) -> list[Any]:
    check_keys(list(mapping))
    return [tag, *chain.from_iterable(mapping.items())]


def _build_pairs(*parts: Any) -> dict[Any, Any]:
    return dict(zip(check_keys(parts[::2]), parts[1::2], strict=True))


def _split_default_dict(value: defaultdict[Any, Any]) -> list[Any]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise SerializationError(
            f"Cannot encode a defaultdict whose default_factory is {factory!r}: functions do not travel. "
            f"Convert it with dict(), or use one of {', '.join(_FACTORIES)}."
        )
    return [wire.DEFAULT_DICT, factory and factory.__name__, dict(value)]


def _split_timezone(value: timezone) -> list[Any]:
    return [wire.TIMEZONE, *value.__getinitargs__()]  # type: ignore[attr-defined]


def _split_zone(value: Any) -> list[Any]:
    if value.key is None:
        raise SerializationError("Cannot encode a ZoneInfo that was read from a file. Make it with ZoneInfo(key).")
    return [wire.ZONE, value.key]


def _build_zone(key: str) -> Any:
    import zoneinfo

    if not re.fullmatch(r"[A-Za-z][\w+-]{0,40}(/[A-Za-z][\w+-]{0,40}){0,3}", key, re.ASCII):
        raise ValueError("not the name of a time zone")
    try:
        return zoneinfo.ZoneInfo(key)
    except zoneinfo.ZoneInfoNotFoundError:
        raise SerializationError(f"This machine does not know the time zone {key!r}. Install tzdata.") from None


def _build_pydantic_zone(seconds: int) -> Any:
    cls = loaded("pydantic_core", "TzInfo")
    if cls is None:
        raise SerializationError("Cannot decode a time whose zone is pydantic's TzInfo. Import pydantic here first.")
    return cls(expect(seconds, int))


def _build_decimal(text: str) -> Any:
    import decimal

    return decimal.Decimal(expect(text, str))


def _build_fraction(numerator: int, denominator: int) -> Any:
    import fractions

    if expect(denominator, int) <= 0:
        raise ValueError("a denominator must be positive")
    # The constructor would reduce the fraction again, in quadratic time.
    value: Any = object.__new__(fractions.Fraction)
    value._numerator, value._denominator = expect(numerator, int), denominator
    return value


def _build_uuid(data: bytes) -> Any:
    import uuid

    return uuid.UUID(bytes=expect(data, bytes))


def _build_path(kind: str, text: str) -> Any:
    import pathlib

    if kind not in _PATHS:
        raise ValueError("not a kind of path")
    return getattr(pathlib, kind)(expect(text, str))


def _split_url(kind: str, value: Any) -> list[Any]:
    return [wire.URL, kind, str(value)]


def _build_url(kind: str, text: str) -> Any:
    if kind not in _URLS:
        raise ValueError("not a kind of URL")
    cls = loaded("pydantic.networks", kind)
    if cls is None:
        raise SerializationError(f"Cannot decode a {kind}. Import it from pydantic here first.")
    return cls(expect(text, str))


def _split_secret(value: Any) -> list[Any]:
    if not settings.current().encryption_keys:
        raise SerializationError(
            "Cannot encode a SecretStr, which would be stored as plain text. Pass it in the context or the config, "
            "or set FUNCGRAPH_ENCRYPTION_KEYS."
        )
    return [wire.SECRET, expect(value.get_secret_value(), str)]


def _build_secret(text: str) -> Any:
    from pydantic import SecretStr

    return SecretStr(expect(text, str))


SPLITS: dict[type, Split] = {
    dict: lambda value: _split_pairs(wire.PAIRS, value),
    tuple: lambda value: [wire.TUPLE, *value],
    set: lambda value: [wire.SET, *check_keys(list(value))],
    frozenset: lambda value: [wire.FROZENSET, *check_keys(list(value))],
    bytearray: lambda value: [wire.BYTEARRAY, wire.Raw(memoryview(value), len(value))],
    int: lambda value: [wire.INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True)],
    complex: lambda value: [wire.COMPLEX, value.real, value.imag],
    range: lambda value: [wire.RANGE, *_check_range(value.start, value.stop, value.step)],
    OrderedDict: lambda value: _split_pairs(wire.ORDERED_DICT, value),
    defaultdict: _split_default_dict,
    deque: lambda value: [wire.DEQUE, value.maxlen, *value],
    Counter: lambda value: [wire.COUNTER, dict(value)],
    ChainMap: lambda value: [wire.CHAIN_MAP, *value.maps],
    **dict.fromkeys(_WRAPPERS.values(), lambda value: [wire.WRAPPER, expect(value.data, *_WRAPPERS)]),
    datetime: lambda value: [wire.DATETIME, value.isoformat(), value.fold, value.tzinfo],
    date: lambda value: [wire.DATE, value.isoformat()],
    time: lambda value: [wire.TIME, value.isoformat(), value.fold, value.tzinfo],
    timedelta: lambda value: [wire.TIMEDELTA, value.days, value.seconds, value.microseconds],
    timezone: _split_timezone,
    Repr: lambda value: [wire.REPR, repr(value)],
}

NAMED_SPLITS: dict[tuple[str, str], Split] = {
    ("zoneinfo", "ZoneInfo"): _split_zone,
    # pydantic gives this zone to every time that it parses.
    ("pydantic_core", "TzInfo"): lambda value: [wire.PYDANTIC_ZONE, int(value.utcoffset(None).total_seconds())],
    # The case of the exponent's letter depends on the thread's decimal context.
    ("decimal", "Decimal"): lambda value: [wire.DECIMAL, str(value).replace("e", "E")],
    ("fractions", "Fraction"): lambda value: [wire.FRACTION, value.numerator, value.denominator],
    ("pydantic.types", "SecretStr"): _split_secret,
    ("uuid", "UUID"): lambda value: [wire.UUID, value.bytes],
    **{("pathlib", name): lambda value: [wire.PATH, type(value).__name__, str(value)] for name in _PATHS},
    **{("pydantic.networks", name): partial(_split_url, name) for name in _URLS},
}

BUILDS: dict[Tag, Callable[..., Any]] = {
    wire.LIST: lambda *items: list(items),
    wire.PAIRS: _build_pairs,
    wire.TUPLE: lambda *items: items,
    wire.SET: lambda *items: set(check_keys(items)),
    wire.FROZENSET: lambda *items: frozenset(check_keys(items)),
    wire.BYTEARRAY: lambda data: bytearray(expect(data, bytes)),
    wire.INT: lambda data: int.from_bytes(expect(data, bytes), signed=True),
    wire.COMPLEX: lambda real, imag: complex(expect(real, float), expect(imag, float)),
    wire.RANGE: lambda start, stop, step: range(*_check_range(start, stop, step)),
    wire.ORDERED_DICT: lambda *parts: OrderedDict(_build_pairs(*parts)),
    wire.DEFAULT_DICT: lambda name, items: defaultdict(None if name is None else _FACTORIES[name], expect(items, dict)),
    wire.DEQUE: lambda maxlen, *items: deque(items, expect(maxlen, int, type(None))),
    wire.COUNTER: lambda items: Counter(expect(items, dict)),
    wire.CHAIN_MAP: ChainMap,
    wire.WRAPPER: lambda data: _WRAPPERS[type(data)](data),
    wire.DATETIME: lambda text, fold, zone: datetime.fromisoformat(text).replace(fold=expect(fold, int), tzinfo=zone),
    wire.DATE: date.fromisoformat,
    wire.TIME: lambda text, fold, zone: time.fromisoformat(text).replace(fold=expect(fold, int), tzinfo=zone),
    wire.TIMEDELTA: lambda *parts: timedelta(*(expect(part, int) for part in parts)),
    wire.TIMEZONE: timezone,
    wire.ZONE: _build_zone,
    wire.PYDANTIC_ZONE: _build_pydantic_zone,
    wire.DECIMAL: _build_decimal,
    wire.FRACTION: _build_fraction,
    wire.UUID: _build_uuid,
    wire.PATH: _build_path,
    wire.URL: _build_url,
    wire.SECRET: _build_secret,
    wire.REPR: lambda text: Repr(expect(text, str)),
}


def encode_as_dict(cls: type[dict[Any, Any]]) -> None:
    """For a subclass of ours that stands in for a user's plain dict."""
    SPLITS[cls] = SPLITS[dict]
