"""Which classes can travel, and how. Encoding and decoding ask the same question, so data can make nothing else."""

import enum
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar

from funcgraph_dist.codec import arrays, objects, standard, wire
from funcgraph_dist.codec.generics import find_model, model_name, model_reference
from funcgraph_dist.codec.names import find_class, loaded, reference, type_name
from funcgraph_dist.codec.wire import Split, Tag
from funcgraph_dist.errors import SerializationError

T = TypeVar("T")

_PLAIN = (type(None), bool, int, float, str, bytes, list, dict)
# No registered type would mend these: the step that gives the value has been left out.
_UNFINISHED = {
    Future: "It is a future: take its .result(), or await it",
    CoroutineType: "Await it. A decorator between @task and an `async def` needs an `async def` wrapper",
    GeneratorType: "Make a list of it, or stream its items with a `writer` parameter",
    AsyncGeneratorType: "Make a list of it, or stream its items with a `writer` parameter",
}

_registered: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}

# By the id of the class, and holding no reference to it, so that a class defined in a function can be collected.
splits: dict[int, Split] = {}


def register_type(cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Let instances of exactly `cls` be arguments and results.

    `encode(obj)` gives any value that can be encoded, and `decode(value)` gives the object back. Call this in every
    process that handles the type, most simply in the module that defines it.
    """
    if not (isinstance(cls, type) and callable(encode) and callable(decode)):
        raise TypeError("register_type takes a class and two functions: register_type(cls, encode, decode).")
    if cls in _PLAIN or cls in standard.SPLITS or issubclass(cls, BaseException):
        raise TypeError(f"{type_name(cls)} has a fixed encoding and needs no register_type. Remove the call.")
    reference(cls)  # A class without an importable name can be decoded from now on.
    _registered[cls] = (encode, decode)
    splits.pop(id(cls), None)


def plan_split(cls: type) -> Split:
    """Work out how to split instances of a class, and remember it in `splits`."""
    split = _object_split(cls) or _fixed_split(cls)
    if split is None:
        raise _refusal(cls)
    splits[id(cls)] = split
    weakref.finalize(cls, splits.pop, id(cls), None)
    return split


def plan_build(tag: Tag, ref: str) -> Callable[..., Any]:
    """The function that makes an instance of the named class from its parts."""
    cls = find_model(ref, _known) if tag is wire.MODEL else find_class(ref)
    if tag is wire.REGISTERED and cls in _registered:
        return partial(_call_hook, cls, 1)
    if tag is not _object_tag(cls):
        raise SerializationError(
            f"Cannot decode a {model_name(ref)}: here it is not the kind of class that wrote the value. "
            "Run the same code, with the same calls to register_type, in every process."
        )
    if tag is wire.MODEL:
        return partial(objects.build_model, cls, loaded("pydantic.root_model", "RootModel") in cls.__mro__)
    if tag is wire.DATACLASS:
        return partial(objects.build_dataclass, cls, objects.slots(cls))
    return partial(objects.build_enum if tag is wire.ENUM else objects.build_named_tuple, cls)


def _object_tag(cls: type) -> Tag | None:
    bases = cls.__mro__
    if loaded("pydantic.main", "BaseModel") in bases:
        return wire.MODEL
    if enum.Enum in bases:
        return wire.ENUM
    if tuple in bases:
        return wire.NAMED_TUPLE if any("_fields" in vars(base) for base in bases) else None
    # A dataclass that extends a built-in class holds more than its attributes.
    if any("__dataclass_fields__" in vars(base) for base in bases) and not any(map(_is_native, bases[:-1])):
        return wire.DATACLASS
    return None


def _is_native(cls: type) -> bool:
    return type(vars(cls).get("__new__")) is type(object.__new__)


def _object_split(cls: type) -> Split | None:
    if cls in _registered:
        ref = reference(cls)
        return lambda value: [wire.REGISTERED, ref, _call_hook(cls, 0, value)]
    tag = _object_tag(cls)
    if tag is wire.MODEL:
        return partial(objects.split_model, model_reference(cls, _known))
    if tag is wire.DATACLASS:
        return partial(objects.split_dataclass, reference(cls), tuple(objects.slots(cls)))
    if tag is None:
        return None
    return partial(objects.split_enum if tag is wire.ENUM else objects.split_named_tuple, reference(cls))


def _fixed_split(cls: type) -> Split | None:
    for (module, name), split in standard.NAMED_SPLITS.items():
        if cls is loaded(module, name):
            return split
    if cls is loaded("numpy", "ndarray"):
        return arrays.split_array
    if loaded("numpy", "generic") in cls.__mro__ and cls.__module__ == "numpy":
        return arrays.split_scalar
    return standard.SPLITS.get(cls)


def _known(cls: type) -> bool:
    is_typed_dict = dict in cls.__mro__ and "__total__" in vars(cls)
    return is_typed_dict or cls in _PLAIN or cls in _registered or bool(_object_tag(cls) or _fixed_split(cls))


def _call_hook(cls: type, which: int, value: Any) -> Any:
    try:
        return _registered[cls][which](value)
    except Exception as error:
        raise SerializationError(
            f"The {('encode', 'decode')[which]} function given to register_type for {type_name(cls)} raised "
            f"{error!r}. Make it handle this value."
        ) from error


def _refusal(cls: type) -> SerializationError:
    for kind, step in _UNFINISHED.items():
        if kind in cls.__mro__:
            return SerializationError(f"Cannot encode a value of type {type_name(cls)}. {step}.")
    base = next((base for base in cls.__mro__[1:] if base in _PLAIN or _fixed_split(base)), None)
    if base is None:
        advice = "Pass plain data, a dataclass or a pydantic model instead"
    else:
        advice = f"It would come back as its base class. Convert it to {type_name(base)}"
    return SerializationError(
        f"Cannot encode a value of type {type_name(cls)}. {advice}, or call register_type(cls, encode, decode)."
    )
