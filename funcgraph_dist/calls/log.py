"""Writing the events that streams are made from, other than those of calls, which Redis logs itself."""

import itertools
from typing import Any

import msgpack

from funcgraph_dist.errors import SerializationError
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Fenced

STORED, STASHED = 1, 2  # These are the msgpack extension codes for a `Value` inside an event.


class Log:
    def __init__(self, *, stash: bool = False) -> None:
        # With the reader in this same process, even a value that cannot be encoded can reach it.
        self.stash: dict[bytes, Any] | None = {} if stash else None
        self._tickets = itertools.count()

    def emit(
        self, journal: Journal, mode: str, ns: tuple[str, ...], data: Any, step: int = 0, place: tuple[Any, ...] = ()
    ) -> None:
        """`place` is who wrote a chunk and its number among theirs, by which a nested stream knows a repeat."""
        # A chunk's value goes in the same write, so that a full Redis refuses both.
        large: list[tuple[bytes, bytes]] = []

        def embed(value: Value) -> Any:
            try:
                if place:
                    large.extend(filter(None, [value.as_blob(journal.cipher)]))
                    return msgpack.ExtType(STORED, value.payload(journal.cipher))
                return msgpack.ExtType(STORED, value.store(journal))
            except SerializationError:
                if self.stash is None:
                    raise
            ticket = f"<{type(value.get()).__name__} {next(self._tickets)}, which cannot be encoded>".encode()
            self.stash[ticket] = value.get()
            return msgpack.ExtType(STASHED, ticket)

        payload = msgpack.packb([ns, data, *place], default=embed, unicode_errors="surrogatepass")

        def log_event(upload: bytes = b"") -> Fenced[None]:
            return commands.log_event(mode=mode, step=step, payload=payload, upload=upload)

        if large:
            journal.write_with_blob(*large[0], log_event)
        else:
            journal.write(log_event())
