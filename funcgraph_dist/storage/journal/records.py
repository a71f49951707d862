"""What a run's journal holds. It is one hash, with these fields:

run               JSON, kept by the scripts: status, thread, owner, counts
outcome           how the latest leg ended: the output, the error or the questions
trace             with OpenTelemetry, the span that the run's next leg hangs from
given             JSON: the names of the context and config that it was given, and the settings that a resume keeps
progress          the run's input, and then its current checkpoint
<name>:start      the channels that a nested entrypoint with `checkpointer=True` started from
<name>:page:<n>   the events that a caller has read from a nested stream, to be read again on replay
<name>:held       the chunks of a nested body that wait to learn whether it fails
<name>:of         the record of the entrypoint that such a stream is of
<scope>.length    how many records a caller has made
<scope>.<n>       a `Spec`; this field's name is the record's name
<name>:state      JSON, kept by the scripts: status, attempt, worker, times
<name>:outcome    the call's result, error or questions
<name>:<attempt>  JSON: an earlier attempt's worker and times; its error is in "<name>:<attempt>:outcome"
<scope>:surroundings     what a node shares with its calls
<scope>:node      how a node ended; "<scope>:said:<leg>" counts the chunks that a started run's node has written
<id>:answer       the answer to a question; "<id>:used" is set once the asker has acted on it
"""

import hashlib
import secrets
import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import msgpack

from funcgraph_dist.errors import (
    FuncgraphError,
    RunCancelledError,
    SerializationError,
    UnknownTaskError,
    WorkerLostError,
)

Kind: TypeAlias = Literal["call", "sleep", "question", "nested", "note", "run"]
OPEN = frozenset({"queued", "delayed", "joined", "running"})


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value)
    return packed


def unpack(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise SerializationError(f"A record in Redis is corrupt ({error!r}). Run the thread with new input.") from None


class Spec(NamedTuple):
    """What a caller asked for, and where in its path. It never changes."""

    kind: Kind
    task: str
    digest: bytes = b""
    branch: int = 0
    position: int = 0
    code: bytes = b""  # a digest of the caller's code
    surroundings: str = ""
    args: list[bytes] = []  # noqa: RUF012
    kwargs: dict[str, bytes] = {}  # noqa: RUF012
    extra: dict[str, Any] | None = None
    origin: int = -1  # the branch that started its branch, if that one had made a call
    after: int = 0  # the order of the latest outcome that the caller had seen

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        fields = unpack(data)
        if type(fields) is not list or list(map(type, fields[:9])) != _SPEC_TYPES or len(fields) != len(cls._fields):
            raise SerializationError("A call's record in Redis is corrupt. Run the thread with new input.")
        return cls(*fields)


_SPEC_TYPES = [str, str, bytes, int, int, bytes, str, list, dict]


class Record(NamedTuple):
    name: str
    spec: Spec
    state: dict[str, Any]  # empty unless it is a call or a sleep
    outcome: bytes


class Question(NamedTuple):
    id: str
    value: bytes
    schema: bytes
    refusal: bytes = b""  # the error, if its latest answer did not fit the schema


def unpack_questions(data: bytes) -> list[Question]:
    return [Question(*fields) for fields in unpack(data)]


class Outcome(NamedTuple):
    """How a leg or a node ended. A pause can carry an error too: the answer or the replay that it refused."""

    values: dict[str, bytes] | None = None  # payloads: a node's writes by channel, or a leg's output
    questions: Sequence[Question] = ()
    error: bytes = b""

    @classmethod
    def unpack(cls, data: bytes | None) -> Self:
        values, questions, error = unpack(data) if data else (None, (), b"")
        return cls(values, [Question(*fields) for fields in questions], error)


def new_run_id() -> str:
    """Later runs have greater ids, which is what breaks ties in the queue and in listings."""
    ms, micros = divmod(time.time_ns() // 1000, 1000)
    return f"{ms:011x}{micros:03x}{secrets.randbits(44):011x}"


def scope_of(name: str) -> str:
    """The scope that holds the records made by the call or node of this name."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def question_id(run_id: str, name: str) -> str:
    return hashlib.sha256(f"{run_id}-{name}".encode()).hexdigest()[:32]


def short_name(identity: str) -> str:
    """The name that streams show for "module.qualname" or "module.qualname:name"."""
    path, _, name = identity.partition(":")
    return name or path.rpartition(".")[2]


def fault_error(fault: str, task: str) -> FuncgraphError:
    """The error for a call that the scripts settled, without a worker there to raise one."""
    if fault == "lost":
        return WorkerLostError(
            f"'{task}' was running when three or more workers died, the last time alone. "
            "Look in the workers' logs for a crash or a lack of memory; then resume the thread."
        )
    if fault == "unknown":
        return UnknownTaskError(
            f"No worker on its queue has '{task}'. Add its module to the workers' --include or FUNCGRAPH_IMPORTS, "
            "restart them, then resume the thread."
        )
    if fault == "corrupt":
        return SerializationError(
            f"The record of a call of '{task}' is gone from Redis. Run the thread with new input."
        )
    cause = "removed from its queue by `celery purge`" if fault == "purged" else "cancelled"
    return RunCancelledError(f"A call of '{task}' was {cause}. Resume the thread to run it again.")
