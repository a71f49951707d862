"""Adding values, errors and earlier attempts to a `RunView`. Values are as `codec.plain` shows them."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from funcgraph_dist import codec
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.operations.run_view import WITH_RESULT, Attempt, Call, RunView
from funcgraph_dist.runs.given import needs
from funcgraph_dist.storage.blobs import pieces
from funcgraph_dist.storage.blobs.payloads import is_reference
from funcgraph_dist.storage.blobs.reading import assemble
from funcgraph_dist.storage.encryption import MissingKeyError
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.records import ONLY_CHANNEL, Outcome, fault_error, pending_questions, question_id
from funcgraph_dist.storage.redis.reader import Reader
from funcgraph_dist.storage.redis.statuses import ACTIVE

# Of a value with more bytes than this, only the size is shown. Many calls are shown at once, so they get little each.
LARGEST, LARGEST_OF_MANY, LARGEST_ERROR = 16 * 2**20, 8192, 2**18


def add_outcome(reader: Reader, run: RunView, largest: int = LARGEST) -> None:
    """Of a run that has stopped: its output or error, its pending questions, and what a resume needs."""
    data, given = reader.fields(reader.keys("journal", run.id), [fields.OUTCOME, fields.GIVEN])
    outcome = Outcome.unpack(data)
    if given and run.status not in (*ACTIVE, "done"):
        with contextlib.suppress(SerializationError, MissingKeyError):  # Each value that is shown says what is wrong.
            run.needs = needs(reader.cipher().open(given), run.record)
    pending = pending_questions(run.record)
    run.questions = [
        {
            "id": each.id,
            "value": _value(reader, run, each.value, largest),
            "schema": _value(reader, run, each.schema, largest),
            "refusal": _value(reader, run, each.refusal, LARGEST_ERROR),
        }
        for each in outcome.questions
        if each.id in pending and run.status not in ACTIVE
    ]
    is_refusal = any(each.refusal == outcome.error for each in outcome.questions if each.refusal)
    if "fault" in run.record:
        run.error = _fault(run.record["fault"], run.entrypoint)
    elif run.status in ("failed", "paused") and not is_refusal:
        run.error = _value(reader, run, outcome.error, LARGEST_ERROR)
    elif run.status == "done":
        values = {name: _value(reader, run, payload, largest) for name, payload in (outcome.values or {}).items()}
        run.output = values.get(ONLY_CHANNEL, values or None)


def add_values(reader: Reader, run: RunView, calls: Sequence[Call], largest: int = LARGEST_OF_MANY) -> None:
    key = reader.keys("journal", run.id)
    names = [
        fields.answer(question_id(run.id, each.id)) if each.kind == "question" else fields.outcome(each.id)
        for each in calls
    ]
    for call, payload in zip(calls, reader.fields(key, names), strict=True):
        spec, state = run.stored[call.id]
        call.args = [_value(reader, run, each, largest) for each in spec.args]
        call.kwargs = {name: _value(reader, run, each, largest) for name, each in spec.kwargs.items()}
        if call.status in WITH_RESULT:
            call.result = _value(reader, run, state.get("outcome", payload), largest)
        elif "fault" in state:
            call.error = _fault(state["fault"], call.task)
        elif call.status == "failed":
            call.error = _value(reader, run, payload, LARGEST_ERROR)
    _add_earlier_attempts(reader, run, calls)


def _add_earlier_attempts(reader: Reader, run: RunView, calls: Sequence[Call]) -> None:
    key = reader.keys("journal", run.id)
    # The latest attempt is in the call's state for as long as that says when it started.
    earlier = [
        (call, fields.attempt(call.id, number))
        for call in calls
        if (state := run.stored[call.id].state)
        for number in range(state["attempt"] - ("started" in state), 0, -1)
    ]
    found = reader.fields(key, [field for _, name in earlier for field in (name, fields.outcome(name))])
    for (call, _), text, payload in zip(earlier, found[::2], found[1::2], strict=True):
        if past := json.loads(text or "{}"):
            error = _value(reader, run, payload, LARGEST_ERROR) if past["how"] == "failed" else None
            times = past.get("queued"), past.get("started"), past.get("ended")
            call.attempts.insert(0, Attempt(past["how"], past.get("host"), *times, error=error))


def _value(reader: Reader, run: RunView, payload: bytes | None, largest: int) -> Any:
    try:
        return _read_value(reader, run, payload, largest) if payload else None
    except (SerializationError, MissingKeyError) as error:  # One bad value must not hide the rest of the run.
        return {"__class__": "UnreadableValue", "message": str(error)}


def _read_value(reader: Reader, run: RunView, payload: bytes, largest: int) -> Any:
    if is_reference(payload):
        key = reader.keys("blobs", run.record["thread"])
        (size,) = reader.ask(["HSTRLEN", key, payload])
        root = reader.ask(["HGET", key, payload])[0] if size <= largest else None
        if (size := pieces.size_of(root) if root else size) > largest or (root and pieces.is_object(root)):
            return {"__class__": "LargeValue", "bytes": size}
        if not (found := root and assemble(reader.ask, key, payload, root, reader.cipher())):
            return {"__class__": "LostValue"}
        if len(payload := found[0]) > largest:
            return {"__class__": "LargeValue", "bytes": len(payload)}
    return codec.plain(reader.cipher().open(payload))


def _fault(fault: str, task: str) -> Any:
    return codec.plain(codec.dumps_error(fault_error(fault, task)))
