"""The format: a tree of nodes, packed as msgpack.

A *plain* value is its own node: None, a bool, a 64-bit int, a float, a str, bytes, or a list or str-keyed dict of plain
values. Any other value is the list `[tag, *parts]`, where the tag is an empty msgpack extension and each part is a
node. Parts stand beside their tag, not inside it, so one pass of msgpack's C code handles the whole tree, and a large
part is not copied once for each level above it.
"""

import struct
from collections.abc import Callable
from typing import Any, TypeAlias

from msgpack import ExtType, Packer, Unpacker, unpackb

from funcgraph_dist import settings
from funcgraph_dist.errors import SerializationError

MAX_BYTES = 128 * 1024 * 1024
_MAX_BYTES_WITH_BUCKET = 2**32 - 1  # No length in msgpack can be more.
MAX_DEPTH = 200
LARGE = 256 * 1024

Tag: TypeAlias = ExtType
_TAGS = {code: Tag(code, b"") for code in range(128)}

# Stored data holds these numbers, so they never change.
LIST, DICT, PAIRS, TUPLE, SET, FROZENSET, BYTEARRAY, INT, COMPLEX, RANGE = (_TAGS[code] for code in range(10))
ORDERED_DICT, DEFAULT_DICT, DEQUE, COUNTER, CHAIN_MAP, WRAPPER = (_TAGS[code] for code in range(16, 22))
DATETIME, DATE, TIME, TIMEDELTA, TIMEZONE, ZONE, PYDANTIC_ZONE = (_TAGS[code] for code in range(32, 39))
DECIMAL, FRACTION, UUID, PATH, URL, SECRET = (_TAGS[code] for code in range(48, 54))
ARRAY, SCALAR = (_TAGS[code] for code in range(64, 66))
ENUM, NAMED_TUPLE, DATACLASS, MODEL, REGISTERED = (_TAGS[code] for code in range(80, 85))
ERROR, LINK, ATTRIBUTE, REPR = (_TAGS[code] for code in range(96, 100))

# Turns a value into `[tag, *parts]`, with the parts still to be encoded.
Split = Callable[[Any], list[Any]]

_idle_packers: list[Packer] = []


class Raw:
    """A part that is already a node, such as a view of an array's memory, and about how many bytes it packs to."""

    def __init__(self, node: Any, size: int) -> None:
        self.node = node
        self.size = size


class TooLargeError(SerializationError):
    """A value passes the limit."""

    def __init__(self) -> None:
        limit, advice = f"{MAX_BYTES >> 20} MB", "Set FUNCGRAPH_BLOB_URL, which raises the limit to 4 GB, or put"
        if settings.has_bucket():
            limit, advice = "4 GB", "Put"
        super().__init__(
            f"The value takes more than the limit of {limit} once encoded (an object counts each time "
            f"it is referred to). {advice} the data in a file or an object store and pass its name."
        )


def is_too_large(size: int) -> bool:
    return size > MAX_BYTES and (size > _MAX_BYTES_WITH_BUCKET or not settings.has_bucket())


def tag_of(node: Any) -> Tag | None:
    """The tag of a node, or None if the node is plain."""
    return node[0] if type(node) is list and node and type(node[0]) is Tag else None


def expect(part: Any, *kinds: type) -> Any:
    """Check a decoded part before it is used: `bytearray(part)` of an int, say, would fill the memory."""
    if type(part) not in kinds:
        raise TypeError(f"expected {kinds[0].__name__}, found {type(part).__name__}")
    return part


def pack(node: Any) -> bytes:
    """Pack a small node. Packers are lent out, as making one costs more than using it."""
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = Packer(strict_types=True)
    try:
        data: bytes = packer.pack(node)
    except UnicodeEncodeError:
        return pack_large(node)
    if len(data) < LARGE:  # A packer never gives back the buffer that it grew.
        _idle_packers.append(packer)
    return data


def pack_large(node: Any) -> bytes:
    """Give the same bytes as `pack`, but copy large binary parts near the top of the tree just once."""
    packer = Packer(strict_types=True, autoreset=False, unicode_errors="surrogatepass")
    blobs: list[tuple[int, bytes | memoryview]] = []
    stack, allowance = [node], 500
    while stack:
        node = stack.pop()
        kind = type(node)
        if kind in (bytes, memoryview) and len(node) >= LARGE:
            blobs.append((len(packer.getbuffer()), node))
        elif kind is list and len(node) <= allowance:
            allowance -= len(node)
            packer.pack_array_header(len(node))
            stack += reversed(node)
        elif kind is dict and len(node) <= allowance:
            allowance -= len(node)
            packer.pack_map_header(len(node))
            for key, item in reversed(node.items()):
                stack += (item, key)
        else:
            packer.pack(node)
    rest, start = packer.getbuffer(), 0
    pieces: list[bytes | memoryview] = []
    for end, blob in blobs:
        pieces += (rest[start:end], struct.pack(">BI", 0xC6, len(blob)), blob)
        start = end
    pieces.append(rest[start:])
    if is_too_large(sum(map(len, pieces))):
        raise TooLargeError
    return b"".join(pieces)


def unpack(data: bytes) -> Any:
    """The tree that `data` holds."""
    if is_too_large(len(data)):
        raise TooLargeError
    # msgpack allocates a list as soon as it reads its length, so nested false lengths could claim a thousand times
    # the size of the data. Long lists are believed only once a pass that builds nothing has found all their items.
    try:
        return unpackb(data, ext_hook=_TAGS.get, max_ext_len=0, max_array_len=4096, unicode_errors="surrogatepass")
    except ValueError:
        checker = Unpacker(max_buffer_size=max(MAX_BYTES, len(data)))
        checker.feed(data)
        checker.skip()
        del checker
    return unpackb(data, ext_hook=_TAGS.get, max_ext_len=0, unicode_errors="surrogatepass")


def unreadable(error: Exception) -> SerializationError:
    """The error for bytes that `dumps` did not write."""
    return SerializationError(
        f"The stored value cannot be decoded ({type(error).__name__}: {str(error)[:200]}). It is damaged, or other "
        "code wrote it. Check that every process runs the same version of funcgraph_dist and of your classes."
    )
