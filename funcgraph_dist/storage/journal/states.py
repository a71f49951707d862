"""Reading calls' states, which `lua/records.lua` writes.

A state is JSON. But nearly every call that Redis keeps has run and is done, so that one is a short msgpack array:
its order and attempt; when it was made, and the times from there to being queued, starting and ending; its worker's
name; JSON of any other fields, or false; and its result, if that is too small to be worth a field of its own.
"""

import json
from collections.abc import Sequence

import msgpack

from funcgraph_dist.storage.journal.records import CallState

_PACKED = (b"\x98", b"\x99")  # These begin an array of eight items, and of nine.


def parse_states(stored: Sequence[bytes | None]) -> list[CallState]:
    """A state that is missing is empty. One that is corrupt raises `ValueError`."""
    texts = [each for each in stored if each and not each.startswith(_PACKED)]
    # One call of the parser for all of them is much faster than one for each.
    parsed = json.loads(b"[%b]" % b",".join(texts))
    if len(parsed) != len(texts) or any(type(each) is not dict for each in parsed):
        raise ValueError("A call's state is not a JSON object.")
    from_json = iter(parsed)
    return [{} if not each else _unpack(each) if each.startswith(_PACKED) else next(from_json) for each in stored]


def _unpack(data: bytes) -> CallState:
    try:
        order, attempt, made, to_queued, to_started, to_ended, host, others, *result = msgpack.unpackb(data, raw=True)
        state: CallState = {
            "status": "done",
            "order": order,
            "attempt": attempt,
            "made": made,
            "queued": made + to_queued,
            "started": made + to_started,
            "ended": made + to_ended,
            "host": host.decode(errors="replace"),
        }
        if others:
            state.update(json.loads(others))
        if result:
            state["outcome"] = result[0]
    except (TypeError, AttributeError) as error:
        raise ValueError(f"A call's state has a field of the wrong type: {error}") from None
    return state
