"""What becomes of a writer when Redis will never take one of its writes."""

import re

from funcgraph_dist import codec
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.storage.outbox import Op
from funcgraph_dist.storage.records import Outcome, pack


def fence_of(op: Op) -> str | None:
    return op[1] if len(op) > 1 and isinstance(op[1], str) and re.fullmatch(r"\w+-[\w.]*#\w+", op[1]) else None


def give_up(fence: str, process_id: str, error: SerializationError) -> Op:
    """The write that fails the leg or the call. Redis then refuses its later writes, which may name the lost value."""
    payload = codec.dumps_error(error)
    if "-#" in fence:
        return "close_run", fence, "failed", pack(Outcome(error=payload)), "", ""
    return "finish", fence, process_id, "failed", payload, 0
