"""Instances of users' classes, taken apart and put together without running the classes' own code."""

import enum
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from funcgraph_dist.codec import wire
from funcgraph_dist.codec.names import type_name
from funcgraph_dist.codec.wire import expect
from funcgraph_dist.errors import SerializationError

_set = object.__setattr__


def slots(cls: type) -> dict[str, Any]:
    """The descriptors of what an instance keeps outside its `__dict__`: slots, and the fields of built-in classes."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if base not in (object, BaseException)
        for name, member in vars(base).items()
        if type(member) in (MemberDescriptorType, GetSetDescriptorType) and name not in ("__dict__", "__weakref__")
    }


def state(value: Any, slot_names: tuple[str, ...] = ()) -> dict[str, Any]:
    """An instance's attributes."""
    attributes = dict(getattr(value, "__dict__", ()))
    attributes.pop("__orig_class__", None)  # Left by `Box[int](...)` for type checkers.
    for name in slot_names:
        try:
            attributes[name] = object.__getattribute__(value, name)
        except AttributeError:
            continue
    return attributes


def restore(value: Any, descriptors: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """Set attributes, past any `__setattr__` or property."""
    if descriptors:
        for name in descriptors.keys() & attributes.keys():
            descriptors[name].__set__(value, attributes.pop(name))
    if attributes:
        object.__getattribute__(value, "__dict__").update(attributes)
    return value


def split_enum(ref: str, member: enum.Enum) -> list[Any]:
    if isinstance(member, enum.Flag):
        return [wire.ENUM, ref, member._value_]
    if type(member)._member_map_.get(member._name_) is not member:
        raise SerializationError(
            f"Cannot encode {member!r}: it is not a declared member of {type_name(type(member))}. Pass its value."
        )
    return [wire.ENUM, ref, member._name_]


def build_enum(cls: Any, key: Any) -> Any:
    if issubclass(cls, enum.Flag):
        member = cls._value2member_map_.get(expect(key, int))
        # Flag's own way to combine members, not the class's override of it.
        return vars(enum.Flag)["_missing_"].__func__(cls, key) if member is None else member
    if expect(key, str) not in cls._member_map_:
        raise _changed(cls, f"it has no member {key[:200]!r}")
    return cls._member_map_[key]


def split_named_tuple(ref: str, value: Any) -> list[Any]:
    return [wire.NAMED_TUPLE, ref, dict(zip(value._fields, tuple.__iter__(value), strict=True)), state(value)]


def build_named_tuple(cls: Any, fields: dict[str, Any], attributes: dict[str, Any]) -> Any:
    if expect(fields, dict).keys() != set(cls._fields):
        raise _changed(cls, "its fields are not the stored ones")
    return restore(tuple.__new__(cls, [fields[name] for name in cls._fields]), {}, expect(attributes, dict))


def split_dataclass(ref: str, slot_names: tuple[str, ...], value: Any) -> list[Any]:
    return [wire.DATACLASS, ref, state(value, slot_names)]


def build_dataclass(cls: type, descriptors: dict[str, Any], attributes: dict[str, Any]) -> Any:
    return restore(object.__new__(cls), descriptors, expect(attributes, dict))


def split_model(ref: str, model: Any) -> list[Any]:
    given = sorted(model.__pydantic_fields_set__)
    return [wire.MODEL, ref, model.__dict__, model.__pydantic_extra__, model.__pydantic_private__, *given]


def build_model(cls: type, is_root: bool, fields: Any, extra: Any, private: Any, *given: str) -> Any:
    model: Any = object.__new__(cls)
    _set(model, "__dict__", expect(fields, dict))
    _set(model, "__pydantic_fields_set__", set(map(str.__str__, given)))
    # A RootModel hides these two slots behind class attributes, so setting them would add to its fields.
    if not is_root:
        _set(model, "__pydantic_extra__", extra if extra is None else expect(extra, dict))
    if not is_root or private is not None:
        _set(model, "__pydantic_private__", private if private is None else expect(private, dict))
    return model


def _changed(cls: type, how: str) -> SerializationError:
    return SerializationError(
        f"Cannot decode a {type_name(cls)}: {how}. Run the version of the class that wrote the value."
    )
