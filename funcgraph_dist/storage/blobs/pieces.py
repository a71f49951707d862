"""Cutting an encoded value into a tree of pieces, so that a value that is mostly an earlier one costs its difference.

The cuts follow the content, so an edit moves only those beside it. The list of the pieces' digests is cut into nodes in
the same way, until it is short. `lua/blobs.lua` reads these records too. Each is a mark, a letter, and its content:

    r  a piece as it is
    z  a compressed piece
    e  one of those two records, encrypted
    n  a node: the size of the whole value if it is the root, and its children's digests
    b  a bundle, which the cache makes: all of a value's pieces in order, each after its length
    o  an object in the bucket, which is always a root: the value's size, and the object's name

A record without the mark is a whole value, as format 1 stored it.
"""

import functools
import hashlib
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import zstandard
from pyfastcdc import FastCDC

from funcgraph_dist.errors import SerializationError
from funcgraph_dist.storage.encryption import Cipher

RAW, COMPRESSED, ENCRYPTED, NODE, BUNDLE = b"\xc1r", b"\xc1z", b"\xc1e", b"\xc1n", b"\xc1b"
OBJECT, OBJECT_RECORD_BYTES = b"\xc1o", 40
_DIGEST, _SIZE, _LENGTH = 16, 6, 4  # These are numbers of bytes.

_LARGEST_WHOLE = 4096
_HEAD = 64  # A list's length comes first and changes with each item, so the start of a value is a piece of its own.
_LARGEST_ROOT, _MEAN_NODE, _LARGEST_NODE = 12, 8, 64  # These are numbers of children.
_SAMPLE = 4096
_WORTH_COMPRESSING = 0.9

Children: TypeAlias = tuple[bytes, ...]
Part: TypeAlias = bytes | memoryview | Children


class Tree(NamedTuple):
    root: Part
    parts: dict[bytes, Part]  # The key is the digest.
    compresses: bool


def cut(data: bytes, cipher: Cipher) -> Tree:
    if len(data) <= _LARGEST_WHOLE:
        return Tree(data, {}, compresses=True)
    view = memoryview(data)
    compresses = _compresses(view)
    cutter = _cutter(_mean_piece(len(data), is_text=compresses), cipher.seed)
    pieces = [view[:_HEAD], *(chunk.data for chunk in cutter.cut_buf(view[_HEAD:]))]
    head, *level = digests = [cipher.keyed(hashlib.sha256(piece).digest()[:_DIGEST]) for piece in pieces]
    parts: dict[bytes, Part] = dict(zip(digests, pieces, strict=True))
    while len(level) > _LARGEST_ROOT:
        nodes = list(_nodes(level))
        # A node has the other half of its hash, so that no piece can be made to pass for one.
        level = [hashlib.sha256(b"".join(node)).digest()[_DIGEST:] for node in nodes]
        parts.update(zip(level, nodes, strict=True))
    return Tree((head, *level), parts, compresses)


def uncut(data: bytes) -> Tree:
    return Tree(data, {}, _compresses(memoryview(data)))


def _compresses(view: memoryview) -> bool:
    step = max(_SAMPLE, len(view) // 4)
    sample = b"".join(view[at : at + _SAMPLE] for at in range(0, len(view), step))
    return len(zstandard.compress(sample, 1)) < _WORTH_COMPRESSING * len(sample)


def _mean_piece(size: int, *, is_text: bool) -> int:
    """Small pieces suit a conversation. They only slow an array or an image, which seldom changes just a little."""
    if size <= (4 * 2**20 if is_text else 2**17):
        return 2**10
    return 2**14 if size <= 32 * 2**20 else 2**17


@functools.lru_cache(16)
def _cutter(mean: int, seed: int) -> FastCDC:
    """With a secret seed, the sizes of the pieces cannot be compared with those of a known text."""
    return FastCDC(mean, seed=seed)


def _nodes(digests: list[bytes]) -> Iterator[Children]:
    start = 0
    for end, digest in enumerate(digests, 1):
        count = end - start
        if (count > 1 and digest[0] % _MEAN_NODE == 0) or count == _LARGEST_NODE or end == len(digests):
            yield tuple(digests[start:end])
            start = end


class Recorder:
    """Makes the records of one value. A compressor serves one thread at a time, so each value has its own."""

    def __init__(self, tree: Tree, cipher: Cipher) -> None:
        self._cipher = cipher
        self._compressor = zstandard.ZstdCompressor(level=1) if tree.compresses else None

    def record(self, part: Part, size: int = 0) -> bytes:
        if isinstance(part, tuple):
            return b"".join((NODE, size.to_bytes(_SIZE), *part))
        leaf = self._leaf(part)
        return ENCRYPTED + self._cipher.seal(leaf) if self._cipher.has_keys else leaf

    def _leaf(self, part: bytes | memoryview) -> bytes:
        if self._compressor and len(smaller := self._compressor.compress(part)) < _WORTH_COMPRESSING * len(part):
            return COMPRESSED + smaller
        return RAW + part


def with_length(record: bytes) -> tuple[bytes, bytes]:
    return len(record).to_bytes(_LENGTH), record


class Parser:
    """Reads the records of one value. It raises `ValueError` for one that is corrupt."""

    def __init__(self, cipher: Cipher) -> None:
        self._cipher = cipher
        self._decompressor = zstandard.ZstdDecompressor()

    def parse(self, record: bytes) -> bytes | Children:
        kind = record[:2]
        if kind == NODE:
            return tuple([record[at : at + _DIGEST] for at in range(2 + _SIZE, len(record), _DIGEST)])
        return self._content(record)

    def _content(self, record: bytes) -> bytes:
        kind = record[:2]
        if kind == RAW:
            return record[2:]
        if kind == ENCRYPTED:
            try:
                return self._content(self._cipher.open(record[2:]))
            except SerializationError as error:
                raise ValueError(error) from None
        if kind == BUNDLE:
            return b"".join(map(self._content, _bundled(record)))
        if kind != COMPRESSED:
            return record
        try:
            return self._decompressor.decompress(memoryview(record)[2:])
        except zstandard.ZstdError as error:
            raise ValueError(error) from None


def _bundled(bundle: bytes) -> Iterator[bytes]:
    at = 2
    while at < len(bundle):
        start = at + _LENGTH
        at = start + int.from_bytes(bundle[at:start])
        yield bundle[start:at]


def size_of(root: bytes) -> int:
    """The size of a value, from its root's record. It may be less than that if the record is not a node."""
    return int.from_bytes(root[2 : 2 + _SIZE]) if root[:2] in (NODE, OBJECT) else len(root)


def object_record(name: str, size: int) -> bytes:
    return OBJECT + size.to_bytes(_SIZE) + name.encode()


def object_name(record: bytes) -> str:
    return record[2 + _SIZE : OBJECT_RECORD_BYTES].decode()


def is_object(record: bytes) -> bool:
    return record[:2] == OBJECT
