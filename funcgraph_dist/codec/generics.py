"""References to pydantic's parametrised models.

`Page[Item]` exists only in a process that has evaluated that expression, so its reference is the JSON of
`[origin, *arguments]`, from which another process can ask pydantic for the same class.
"""

import operator
import types
import typing
from collections.abc import Callable
from functools import reduce
from typing import Any

from funcgraph_dist.codec.names import display_name, find_class, reference, type_name
from funcgraph_dist.codec.wire import expect
from funcgraph_dist.errors import SerializationError

_MAX_LENGTH = 2000
_LITERALS = (str, int, bool, type(None))
_CONTAINERS = (list, dict, tuple, set, frozenset)
# To pydantic, `Page[List[int]]` is not the class `Page[list[int]]`.
_ALIASES = ("List", "Dict", "Tuple", "Set", "FrozenSet")
_CONSTANTS: dict[str, Any] = {"None": type(None), "Any": Any, "...": ..., "object": object}

# Whether the codec can make instances of a class. Data may name no other class as an argument.
Known = Callable[[type], bool]


def model_reference(cls: type, known: Known) -> str:
    """Name a model. One with arguments that data cannot name is known to this process alone."""
    import json

    try:
        description = _describe(cls, known) if _origin(cls) else None
    except LookupError:
        description = None
    text = json.dumps(description)
    return text if description and len(text) <= _MAX_LENGTH else reference(cls)


def find_model(ref: str, known: Known) -> type:
    """The class that a reference from `model_reference` names."""
    cls: type = _resolve(_parse(ref), known) if ref.startswith("[") else find_class(ref)
    return cls


def model_name(ref: str) -> str:
    """A reference as people write it."""
    return _show(_parse(ref) if ref.startswith("[") else ref)


def _parse(ref: str) -> Any:
    import json

    if len(ref) > _MAX_LENGTH:
        raise ValueError("the name of a class is too long")
    return json.loads(ref)


def _origin(hint: Any) -> Any:
    return getattr(hint, "__pydantic_generic_metadata__", {}).get("origin")


def _describe(hint: Any, known: Known) -> Any:
    for name, constant in _CONSTANTS.items():
        if hint is constant or (hint is None and name == "None"):
            return name
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal and all(type(argument) in _LITERALS for argument in arguments):
        return ["Literal", *arguments]
    if origin in (typing.Union, types.UnionType):
        return ["Union" if origin is typing.Union else "|", *(_describe(argument, known) for argument in arguments)]
    if origin in _CONTAINERS and getattr(hint, "_name", None) in _ALIASES:
        return [hint._name, *(_describe(argument, known) for argument in arguments)]
    if origin is None and _origin(hint):
        origin, arguments = _origin(hint), hint.__pydantic_generic_metadata__["args"]
    elif origin is None and isinstance(hint, type) and known(hint):
        return reference(hint)
    elif origin not in _CONTAINERS:
        raise LookupError(hint)
    return [reference(origin), *(_describe(argument, known) for argument in arguments)]


def _resolve(description: Any, known: Known) -> Any:
    # A str must never reach pydantic as an argument: it would be evaluated as a forward reference.
    if type(description) is str:
        if description in _CONSTANTS:
            return _CONSTANTS[description]
        cls = find_class(description)
        if not known(cls):
            raise SerializationError(f"{type_name(cls)} cannot be a model's type argument. Give it to register_type.")
        return cls
    head, *rest = expect(description, list)
    if head == "Literal":
        return operator.getitem(typing.cast(Any, typing.Literal), tuple(expect(item, *_LITERALS) for item in rest))
    arguments = tuple(_resolve(item, known) for item in rest)
    if head == "|":
        return reduce(operator.or_, arguments)
    if head == "Union" or head in _ALIASES:
        return getattr(typing, head)[arguments]
    origin = _resolve(expect(head, str), known)
    if origin not in _CONTAINERS and "__pydantic_generic_metadata__" not in vars(origin):
        raise TypeError("not a generic model")
    return origin[arguments]


def _show(description: Any) -> str:
    if type(description) is not list:
        return display_name(description)
    head, *rest = description
    return f"{_show(head)}[{', '.join(map(repr if head == 'Literal' else _show, rest))}]"
