"""From values to bytes.

msgpack's C code has no limit on size and takes a bytearray for bytes, so a value is looked over before it is packed:
by a quick scan if it is plain and modest, and otherwise by an `_Encoder`, which turns it into nodes.
"""

from collections.abc import Iterable
from typing import Any

from funcgraph_dist.codec import exceptions, wire
from funcgraph_dist.codec.exceptions import Record, text_of
from funcgraph_dist.codec.kinds import plan_split, splits
from funcgraph_dist.codec.names import type_name
from funcgraph_dist.codec.standard import Repr
from funcgraph_dist.codec.wire import LARGE, MAX_BYTES, MAX_DEPTH, Raw, TooLargeError, is_too_large, pack, pack_large
from funcgraph_dist.errors import SerializationError

_ATOMS = frozenset({type(None), bool, int, float})
_STR = frozenset({str})
_SCAN_LIMIT = 1_000_000
_LONG = 32


def dumps(value: Any) -> bytes:
    """Encode a value, or raise SerializationError."""
    try:
        size = _plain_size(value)
        if size is not None:
            return pack(value) if size < LARGE else pack_large(value)
    except (TypeError, OverflowError, RuntimeError):
        pass  # A key that is not a str, an int past 64 bits, or a dict that changed: the encoder deals with each.
    return _Encoder().encode(value)


def dumps_error(error: BaseException) -> bytes:
    """Encode a failure, with its traceback. This never fails: what cannot be encoded is described instead."""
    try:
        return _Encoder(failure=True).encode(error)
    except SerializationError:
        record = exceptions.outline(error)
        return pack([wire.ERROR, list(record._replace(args=[[wire.REPR, record.message]]))])


def fingerprint(value: Any) -> bytes:
    """A digest for cache keys. It ignores the order of a dict's keys and the traceback of an exception."""
    import hashlib

    return hashlib.sha256(_Encoder(canonical=True).encode(value)).digest()


def _plain_size(value: Any) -> int | None:
    """About how many bytes a plain value takes, or None if it is anything else or may be past a limit."""
    level, size, count, depth = [value], 0, 0, 0
    while level:
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is str or kind is bytes:
                size += len(item)
            elif kind not in _ATOMS:
                if kind is not list and kind is not dict:
                    return None
                count += len(item)
                if count > _SCAN_LIMIT or size > MAX_BYTES or depth >= MAX_DEPTH:
                    return None
                if kind is dict:
                    size += len("".join(item))
                    below += item.values()
                elif len(item) < _LONG or not _ATOMS.issuperset(map(type, item)):
                    below += item
        level = below
        depth += 1
    return size + count if size <= MAX_BYTES else None


class _Encoder:
    """Turns one value into nodes, adding up a lower bound of their size as it goes."""

    def __init__(self, canonical: bool = False, failure: bool = False, chain: "_Chain | None" = None) -> None:
        self.canonical = canonical
        self.failure = failure
        self.chain = chain
        self.size = 0
        # By id: None while a value is being encoded, which shows a cycle; then its node, size and depth, so that
        # a value referred to a billion times is measured in a few steps. The entry keeps the value, and its id, alive.
        self.seen: dict[int, tuple[Any, int, int, Any] | None] = {}

    def encode(self, value: Any) -> bytes:
        try:
            node = (self.nodes([value], 0) or [value])[0]
            if is_too_large(self.size):
                raise TooLargeError
            return pack(node) if self.size < LARGE else pack_large(node)
        except SerializationError:
            raise
        except Exception as error:
            raise SerializationError(
                f"Cannot encode a value of type {type_name(type(value))} ({text_of(error)}). Check that it is "
                "complete, is not nested deeply, and is not being changed by another thread."
            ) from error

    def nodes(self, values: Iterable[Any], depth: int) -> list[Any] | None:
        """The node of each value, or None if they are all plain."""
        nodes = None
        size, index = 0, -1
        for value in values:
            index += 1
            kind = type(value)
            if kind is str or kind is bytes:
                size += len(value)
            elif value is None or kind is bool:
                pass
            elif kind is int and -0x8000000000000000 <= value <= 0xFFFFFFFFFFFFFFFF:
                size += value.bit_length() >> 3
            elif kind is float:
                size += 8
            elif (kind is not dict and kind is not list) or value or depth >= MAX_DEPTH:
                node = self.node(value, depth)
                if node is not value:
                    if nodes is None:
                        nodes = list(values)
                    nodes[index] = node
        self.size += size + index + 1
        return nodes

    def node(self, value: Any, depth: int) -> Any:
        """The node of a container or an object: the value itself if that is plain."""
        key, start, seen = id(value), self.size, self.seen
        if key in seen:
            entry = seen[key]
            if entry is None:
                raise SerializationError(
                    f"Cannot encode a {type_name(type(value))} that contains itself. Remove the cycle."
                )
            if depth <= entry[2]:
                self.size += entry[1]
                if is_too_large(self.size):
                    raise TooLargeError
                return entry[0]
        kind = type(value)
        if kind is Raw:
            self.size += value.size
            return value.node
        if depth >= MAX_DEPTH:
            raise SerializationError(
                f"Cannot encode a {type_name(kind)} nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
            )
        seen[key] = None
        node: Any
        if kind is dict and _STR.issuperset(map(type, value)):
            self.size += sum(map(len, value))
            node = {name: value[name] for name in sorted(value)} if self.canonical else value
            nodes = self.nodes(node.values(), depth + 1)
            if nodes is not None:
                node = [wire.DICT, dict(zip(node, nodes, strict=True))]
        elif kind is list:
            nodes = None if len(value) >= _LONG and self.count_numbers(value) else self.nodes(value, depth + 1)
            node = value if nodes is None else [wire.LIST, *nodes]
        else:
            split = splits.get(id(kind))
            if split is None and issubclass(kind, BaseException):
                node = self.error(value, depth + 1)
            else:
                tag, *parts = (split or plan_split(kind))(value)
                node = [tag, *(self.nodes(parts, depth + 1) or parts)]
                if tag is wire.SET or tag is wire.FROZENSET or (self.canonical and tag is wire.PAIRS):
                    self.sort(node)
        size = self.size - start
        if is_too_large(self.size):
            raise TooLargeError
        if size < _LONG:
            del seen[key]
        else:
            seen[key] = (node, size, depth, value)
        return node

    def count_numbers(self, values: list[Any]) -> bool:
        """Measure a list of plain numbers, such as an embedding, at the speed of C. False if it is anything else."""
        if is_too_large(len(values)):
            raise TooLargeError
        if not _ATOMS.issuperset(map(type, values)):
            return False
        try:
            self.size += sum(len(pack(values[at : at + 4096])) - 3 for at in range(0, len(values), 4096))
        except OverflowError:
            return False
        return True

    def sort(self, node: list[Any]) -> None:
        """Order items by their encoding, which unlike their hash is the same in every process."""
        if is_too_large(self.size):
            raise TooLargeError
        if node[0] is wire.PAIRS:
            pairs = sorted((node[at : at + 2] for at in range(1, len(node), 2)), key=lambda pair: pack(pair[0]))
            node[1:] = [part for pair in pairs for part in pair]
        else:
            node[1:] = sorted(node[1:], key=pack)

    def error(self, error: BaseException, depth: int) -> list[Any]:
        if self.chain is not None:
            return self.chain.link(error)
        chain = _Chain(self, depth)
        chain.link(error)
        return [wire.ERROR, *(chain.record(linked) for linked in chain.errors)]


class _Chain:
    """An exception and all those it refers to, as a flat list of records that link to each other by index.

    Exceptions often refer to one another twice (as cause and as context), in cycles, and in very long chains.
    """

    def __init__(self, owner: _Encoder, depth: int) -> None:
        self.owner = owner
        self.depth = depth
        self.errors: list[BaseException] = []
        self.indexes: dict[int, int] = {}
        self.replaced: dict[int, Repr] = {}

    def link(self, error: BaseException) -> list[Any]:
        index = self.indexes.setdefault(id(error), len(self.errors))
        if index == len(self.errors):
            self.errors.append(error)
        return [wire.LINK, index]

    def record(self, error: BaseException) -> list[Any]:
        owner, record = self.owner, exceptions.take_apart(error)
        # The frames of this process differ between a run and its replay, so only a failure records them.
        find_traceback = exceptions.full_traceback if owner.failure else exceptions.remote_traceback
        traceback = None if owner.canonical else find_traceback(error)
        owner.size += len(record.message) + len(traceback or "") + sum(map(len, record.notes))
        if is_too_large(owner.size):
            raise TooLargeError
        self.replaced.clear()
        encoded: Record = record.with_values(self.attribute)._replace(
            traceback=traceback,
            cause=None if record.cause is None else self.link(record.cause),
            context=None if record.context is None else self.link(record.context),
        )
        if self.replaced and not record.fix_message:
            arriving = record.with_values(lambda value: self.replaced.get(id(value), value))
            encoded = encoded._replace(fix_message=not exceptions.prints_the_same(error, arriving))
        return list(encoded)

    def attribute(self, value: Any) -> Any:
        """The node of something that an exception holds, or of its repr."""
        owner = self.owner
        encoder = _Encoder(owner.canonical, owner.failure, self)
        encoder.size = owner.size
        try:
            nodes = encoder.nodes([value], self.depth)
            if is_too_large(encoder.size):
                raise TooLargeError
        except Exception as error:
            if owner.canonical:  # Two different objects may have one repr, and must not share a cache entry.
                raise
            too_large = isinstance(error, TooLargeError)
            text = f"<{type_name(type(value))} too large to encode>" if too_large else text_of(value)
            self.replaced[id(value)] = Repr(text)
            owner.size += len(text)
            return [wire.REPR, text]
        is_small, owner.size = encoder.size - owner.size < LARGE, encoder.size
        if nodes is None:
            return value
        # The reader may lack a class. A repr can differ between processes, so only a failure carries one.
        if owner.failure and is_small and not isinstance(value, Raw | Repr | BaseException):
            return [wire.ATTRIBUTE, text_of(value), nodes[0]]
        return nodes[0]
