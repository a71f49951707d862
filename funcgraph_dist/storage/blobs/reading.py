"""Putting a value together from its pieces."""

from collections.abc import Callable, Iterable
from typing import Any

from funcgraph_dist.storage.blobs import payloads
from funcgraph_dist.storage.blobs.pieces import Children, Parser
from funcgraph_dist.storage.encryption import Cipher

_PER_READ = 256


def assemble(
    read: Callable[..., list[Any]],
    key: str,
    reference: bytes,
    root: bytes,
    cipher: Cipher,
    known: Callable[[bytes], bytes | Children | None] = lambda digest: None,
) -> tuple[bytes, dict[bytes, bytes | Children]] | None:
    """The value and the parts that had to be read for it, or None if any of it is gone or corrupt.

    `read` takes Redis commands, `key` is the hash that has the blobs, and `root` is the reference's record in it.
    """
    parser, parts = Parser(cipher), dict[bytes, bytes | Children]()
    try:
        level = [parser.parse(root)]
        while nodes := [part for part in level if isinstance(part, tuple)]:
            children = {digest: known(digest) for node in nodes for digest in node}
            wanted = [digest for digest, part in children.items() if part is None]
            for digest, record in zip(wanted, _records(read, key, wanted), strict=True):
                if record is None:
                    return None
                children[digest] = parts[digest] = parser.parse(record)
            level = [
                each
                for part in level
                for each in ([children[digest] or b"" for digest in part] if isinstance(part, tuple) else [part])
            ]
    except ValueError:
        return None
    data = b"".join(part for part in level if isinstance(part, bytes))
    return (data, parts) if payloads.is_reference_to(reference, data, cipher) else None


def _records(read: Callable[..., list[Any]], key: str, digests: list[bytes]) -> Iterable[bytes | None]:
    pages = [("HMGET", key, *digests[at : at + _PER_READ]) for at in range(0, len(digests), _PER_READ)]
    return (record for page in (read(*pages) if pages else ()) for record in page)
