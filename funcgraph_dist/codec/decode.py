"""From bytes to values. The bytes are not trusted: they choose among known types and loaded classes, and no more."""

from collections.abc import Callable
from typing import Any

from funcgraph_dist.codec import arrays, exceptions, standard, wire
from funcgraph_dist.codec.exceptions import Record
from funcgraph_dist.codec.kinds import plan_build
from funcgraph_dist.codec.names import find_class
from funcgraph_dist.codec.standard import Repr
from funcgraph_dist.codec.view import view
from funcgraph_dist.codec.wire import Raw, Tag, expect, tag_of, unpack
from funcgraph_dist.errors import SerializationError

_BUILDS: dict[Tag, Callable[..., Any]] = {
    **standard.BUILDS,
    wire.ARRAY: arrays.build_array,
    wire.SCALAR: arrays.build_scalar,
}
_OBJECTS = (wire.MODEL, wire.DATACLASS, wire.ENUM, wire.NAMED_TUPLE, wire.REGISTERED)


def loads(data: bytes) -> Any:
    """Decode a value, or raise SerializationError."""
    try:
        node = unpack(data)
        del data  # An array is about to be copied once more, and may take gigabytes.
        if type(node) is list and node and type(node[0]) is Tag:
            return _Decoder().value(node)
        return node
    except SerializationError:
        raise
    except Exception as error:
        raise wire.unreadable(error) from error


class _Decoder:
    def __init__(self) -> None:
        # Kept for one value only, since a module may be reloaded or a class collected.
        self.builds: dict[tuple[Tag, str], Callable[..., Any]] = {}
        self.chain: _Chain | None = None

    def value(self, node: Any) -> Any:
        if type(node) is not list or not node or type(node[0]) is not Tag:
            return node
        tag, value = node[0], self.value
        if tag is wire.DICT:
            _, items = node
            return {name: value(item) if type(item) is list else item for name, item in items.items()}
        if tag in _BUILDS:
            build, parts = _BUILDS[tag], node[1:]
        elif tag in _OBJECTS:
            key, parts = (tag, node[1]), node[2:]
            if key not in self.builds:
                self.builds[key] = plan_build(tag, expect(node[1], str))
            build = self.builds[key]
        elif tag is wire.ERROR and self.chain is None:
            try:
                self.chain = _Chain(self, node[1:])
                return self.chain.build()
            finally:
                self.chain = None
        elif tag is wire.LINK and self.chain is not None:
            return self.chain.error(expect(node[1], int))
        else:
            raise ValueError(f"unexpected tag {tag.code}")
        return build(*[value(part) if type(part) is list else part for part in parts])


class _Chain:
    """The records of an exception and of those it refers to. Each is created empty, then filled, to allow cycles."""

    def __init__(self, decoder: _Decoder, nodes: list[Any]) -> None:
        self.decoder = decoder
        self.records = [exceptions.read_record(node) for node in nodes]
        self.errors: dict[int, BaseException] = {}
        self.creating: set[int] = set()
        self.stand_ins: set[int] = set()

    def build(self) -> BaseException:
        # The innermost come first, so that creating a group seldom has to recurse.
        for index in reversed(range(len(self.records))):
            error, record = self.error(index), self.records[index]
            if index not in self.stand_ins:
                exceptions.fill(error, record._replace(contents=[]).with_values(self.attribute))
            cause, context = (
                None if link is None else self.error(expect(link[1], int)) for link in (record.cause, record.context)
            )
            exceptions.link(error, record._replace(cause=cause, context=context))
        for index in self.stand_ins:
            exceptions.remember(self.errors[index], self.records[index].with_values(self.keep))
        return self.errors[0]

    def error(self, index: int) -> BaseException:
        if index not in self.errors:
            if index < 0 or index in self.creating:
                raise ValueError("an exception is made of itself")
            record = self.records[index]
            self.creating.add(index)
            try:
                self.errors[index] = self.create(record)
            except Exception:  # Whatever kept it from being made, the failure itself must arrive.
                self.errors[index] = exceptions.stand_in(record)
                self.stand_ins.add(index)
        return self.errors[index]

    def create(self, record: Record) -> BaseException:
        cls = find_class(record.ref)
        if BaseException not in cls.__mro__:
            raise TypeError("not an exception")
        fix_message = record.fix_message is True
        if not fix_message and exceptions.has_own_str(cls):
            fix_message = any(map(_lacks_class, [*record.args, *record.attributes.values()]))
        return exceptions.create(cls, record.message, [self.attribute(node) for node in record.contents], fix_message)

    def attribute(self, node: Any) -> Any:
        """Something that an exception held, or its repr if that cannot be decoded here."""
        text = None
        if tag_of(node) is wire.ATTRIBUTE:
            _, text, node = node
        try:
            return self.decoder.value(node)
        except Exception:
            return Repr(repr(view(node)) if text is None else expect(text, str))

    def keep(self, node: Any) -> Any:
        """Leave a node encoded for a process that has its classes, unless it holds an index into this chain."""
        if any(inner[0] is wire.LINK for inner in _tagged(node)):
            return self.attribute(node)
        return Raw(node, len(wire.pack(node)))


def _tagged(node: Any) -> list[Any]:
    """Every tagged node within a node."""
    found: list[Any] = []
    stack = [node]
    while stack:
        node = stack.pop()
        tag = tag_of(node)
        if tag is not None:
            found.append(node)
            stack += node[1].values() if tag is wire.DICT else node[1:]
    return found


def _lacks_class(node: Any) -> bool:
    try:
        for inner in _tagged(node):
            if inner[0] in _OBJECTS:
                plan_build(inner[0], expect(inner[1], str))
    except SerializationError:
        return True
    return False
