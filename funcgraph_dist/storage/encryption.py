"""Encrypting values, and keying their digests.

A sealed value is a mark, the id of its key, and its AES-SIV ciphertext (RFC 5297). That mode needs no nonce, so no
number of values wears a key out. It shows which values are equal, but so do the digests by which they are shared.

Digests are keyed by one random key for each namespace, which outlasts every rotation. Redis keeps it sealed.
"""

import hmac
import secrets
from collections.abc import Sequence

from funcgraph_dist.errors import SerializationError, StorageError

_MARK = b"\xd7"  # In msgpack this starts an extension that has content, so no encoded value starts with it.
_HEAD = 5  # The mark and the key's id take this many bytes.
_FINGERPRINT = 16  # The stored digest key starts with this many hex digits, which `lua/encryption.lua` compares.


class MissingKeyError(StorageError):
    """Something is encrypted with a key that this process lacks."""


class Cipher:
    """A process without keys has this one, which changes nothing."""

    has_keys = False
    seed = 0  # This decides where a large value is cut.
    stored_key = b""  # This is the namespace's digest key, as Redis is to keep it.

    def seal(self, data: bytes) -> bytes:
        return data

    def open(self, data: bytes, what: str = "A stored value") -> bytes:
        """What was stored before the namespace had keys is given as it is."""
        if data[:1] == _MARK:
            raise _missing_key(what, data[1:_HEAD].hex(), ())
        return data

    def keyed(self, digest: bytes) -> bytes:
        """In place of a digest of up to 32 bytes, one as long that cannot be used to test a guess at the value."""
        return digest

    def keyed_hex(self, digest: str) -> str:
        return self.keyed(bytes.fromhex(digest)).hex()


NO_KEYS = Cipher()


class _WithKeys(Cipher):
    has_keys = True

    def __init__(self, keys: Sequence[str], wrapped: bytes, what: str) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV

        self._by_head = {_MARK + bytes.fromhex(id_of(key)): AESSIV(_derive(key, b"values", 64)) for key in keys}
        self._head = next(iter(self._by_head))
        self._digest_key = self.open(wrapped, what) if wrapped else secrets.token_bytes(32)
        self.seed = int.from_bytes(self.keyed(b"cutting")) or 1
        fingerprint = self.keyed(b"fingerprint").hex()[:_FINGERPRINT]
        self.stored_key = (fingerprint + self.seal(self._digest_key).hex()).encode()

    def seal(self, data: bytes) -> bytes:
        return self._head + self._by_head[self._head].encrypt(data, [self._head])

    def open(self, data: bytes, what: str = "A stored value") -> bytes:
        from cryptography.exceptions import InvalidTag

        if data[:1] != _MARK:
            return data
        if (head := data[:_HEAD]) not in self._by_head:
            raise _missing_key(what, head[1:].hex(), [each[1:].hex() for each in self._by_head])
        try:
            return self._by_head[head].decrypt(memoryview(data)[_HEAD:], [head])
        except (InvalidTag, ValueError):
            raise SerializationError(
                f"{what} has been damaged or altered since it was encrypted. Restore it from a backup."
            ) from None

    def keyed(self, digest: bytes) -> bytes:
        return hmac.digest(self._digest_key, digest, "sha256")[: len(digest)]


def cipher_for(keys: Sequence[str], namespace: str, stored_key: bytes | None) -> Cipher:
    """`stored_key` is what Redis has for the namespace. If it has none, a process with keys makes one."""
    wrapped, what = bytes.fromhex((stored_key or b"")[_FINGERPRINT:].decode()), f"The namespace {namespace!r}"
    if keys:
        return _WithKeys(keys, wrapped, what)
    NO_KEYS.open(wrapped, what)
    return NO_KEYS


def _missing_key(what: str, key_id: str, present: Sequence[str]) -> MissingKeyError:
    return MissingKeyError(
        f"{what} is encrypted with the key whose id is {key_id}, and this process has "
        f"{'only ' + ', '.join(present) if present else 'no keys'}. Add that key to FUNCGRAPH_ENCRYPTION_KEYS."
    )


def new_key() -> str:
    return secrets.token_hex(32)


def id_of(key: str) -> str:
    """The name of a key in stored values and in errors. It says nothing of the key itself."""
    return _derive(key, b"id", _HEAD - len(_MARK)).hex()


def _derive(key: str, purpose: bytes, size: int) -> bytes:
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    return HKDF(SHA256(), size, salt=None, info=b"funcgraph " + purpose).derive(bytes.fromhex(key))
