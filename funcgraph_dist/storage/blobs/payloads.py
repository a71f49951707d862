"""A payload is what a record holds in place of a value: the encoded value itself, or a reference to a blob of it."""

import hashlib
from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.errors import SerializationError

INLINE_BYTES = 8192
# A reference is this byte and the SHA-256 of the data. No encoded value starts with it, since msgpack never uses it.
_REFERENCE = 0xC1
_REFERENCE_BYTES = 33


def encode(value: Any, what: str) -> bytes:
    try:
        return codec.dumps(value)
    except SerializationError as error:
        raise SerializationError(f"Cannot encode {what}: {error}") from None


def decode(data: bytes, what: str) -> Any:
    try:
        return codec.loads(data)
    except SerializationError as error:
        raise SerializationError(f"Cannot decode {what}: {error}") from None


def payload_of(data: bytes, inline: int = INLINE_BYTES) -> bytes:
    """The data itself if it has at most `inline` bytes, and otherwise a reference to it."""
    if len(data) <= inline:
        return data
    return bytes([_REFERENCE]) + hashlib.sha256(data).digest()


def is_reference(payload: bytes) -> bool:
    return len(payload) == _REFERENCE_BYTES and payload[0] == _REFERENCE
