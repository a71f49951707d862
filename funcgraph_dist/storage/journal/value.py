"""A value that may be an object, a payload in Redis, or both, and is converted only when needed and only once."""

from typing import Any, Self

from funcgraph_dist.storage.blobs.payloads import encode, is_reference, payload_of
from funcgraph_dist.storage.encryption import Cipher
from funcgraph_dist.storage.journal.journal import Journal

_UNREAD: Any = object()
# A channel's value is in checkpoints, events and surroundings alike, so all but the smallest are stored by reference.
_INLINE_BYTES = 256


class Value:
    __slots__ = ("_data", "_inline", "_journal", "_object", "_payload", "what")

    def __init__(self, value: Any, what: str, inline: int = _INLINE_BYTES) -> None:
        self.what = what
        self._inline = inline
        self._object = value
        self._data: bytes | None = None
        self._payload: bytes | None = None
        self._journal: Journal | None = None

    @classmethod
    def stored(cls, journal: Journal, payload: bytes, what: str = "a stored value") -> Self:
        value = cls(_UNREAD, what)
        value._journal, value._payload = journal, payload
        return value

    def get(self) -> Any:
        if self._object is _UNREAD:
            self._object = self.copy()
        return self._object

    def copy(self) -> Any:
        """The value as it was stored, whatever has been done to the object since."""
        if self._journal is None or self._payload is None:
            return self._object
        return self._journal.load(self._payload, self.what)

    def afresh(self) -> Self:
        """The same value for a reader who must not see what others have done to the object."""
        if self._journal is None or self._payload is None:
            return self
        return self.stored(self._journal, self._payload, self.what)

    def encode(self) -> Self:
        """Fail now, before anything has been written, if the value cannot be stored."""
        if self._payload is None and self._data is None:
            self._data = encode(self._object, self.what)
        return self

    def payload(self, cipher: Cipher) -> bytes:
        if self._payload is None:
            data = self.encode()._data
            assert data is not None
            self._payload = payload_of(data, cipher, self._inline)
        return self._payload

    def as_blob(self, cipher: Cipher) -> tuple[bytes, bytes] | None:
        """The reference and the data, for a caller that stores them itself. It is None if the payload has the data."""
        payload = self.payload(cipher)
        return (payload, self._data) if self._data is not None and is_reference(payload) else None

    def store(self, journal: Journal) -> bytes:
        payload = self.payload(journal.cipher)
        if self._data is not None:
            journal.store(payload, self._data)
            self._journal, self._data = journal, None
        else:
            journal.hold(payload)
        return payload
