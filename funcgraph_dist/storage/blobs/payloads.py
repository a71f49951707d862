"""A payload is what a record holds in place of a value: the encoded value itself, or a reference to a blob of it."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.storage.encryption import Cipher

INLINE_BYTES = 8192
# A reference is this byte and the SHA-256 of the data. No encoded value starts with it, since msgpack never uses it.
_REFERENCE = 0xC1
_REFERENCE_BYTES = 33
_MOST_REPEATED = 3


def encode(value: Any, what: str) -> bytes:
    try:
        return codec.dumps(value)
    except SerializationError as error:
        raise SerializationError(f"Cannot encode {what}: {error}") from None


def load(fetch: Callable[[bytes], bytes], payload: bytes, what: str) -> Any:
    """No variable here holds the data, so that the codec can free it before it builds the value."""
    try:
        return codec.loads(fetch(payload))
    except SerializationError as error:
        raise SerializationError(f"Cannot decode {what}: {error}") from None


class Repeated(bytes):
    """An encoded value that is used many times, and so keeps its reference."""

    @functools.cached_property
    def reference(self) -> bytes:
        return _reference_to(self)


class Encoder:
    """Encodes one caller's arguments. A large text or bytes object cannot change, so it is encoded only once."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[object, bytes]] = {}  # The key is the id of the object, which is kept alive.

    def encode(self, value: Any, what: str) -> bytes:
        if type(value) not in (bytes, str) or len(value) <= INLINE_BYTES:
            return encode(value, what)
        _, data = self._latest.pop(id(value), (None, b""))
        if data and not isinstance(data, Repeated):
            data = Repeated(data)
        data = data or encode(value, what)
        self._latest = dict([*self._latest.copy().items(), (id(value), (value, data))][-_MOST_REPEATED:])
        return data


def payload_of(data: bytes, cipher: Cipher, inline: int = INLINE_BYTES) -> bytes:
    """The data, sealed, if it has at most `inline` bytes, and otherwise a reference to it."""
    return protected(bare_payload_of(data, inline), cipher)


def protected(bare: bytes, cipher: Cipher) -> bytes:
    if not cipher.has_keys:
        return bare
    return bare[:1] + cipher.keyed(bare[1:]) if is_reference(bare) else cipher.seal(bare)


def bare_payload_of(data: bytes, inline: int = INLINE_BYTES) -> bytes:
    """The payload as it would be without keys. It must be `protected` before it leaves the process."""
    if len(data) <= inline:
        return data
    return data.reference if isinstance(data, Repeated) else _reference_to(data)


def _reference_to(data: bytes) -> bytes:
    return bytes([_REFERENCE]) + hashlib.sha256(data).digest()


def is_reference_to(reference: bytes, data: bytes, cipher: Cipher) -> bool:
    bare = _reference_to(data)  # The value may be from before the namespace had keys.
    return reference in (bare, protected(bare, cipher))


def is_reference(payload: bytes) -> bool:
    return len(payload) == _REFERENCE_BYTES and payload[0] == _REFERENCE
