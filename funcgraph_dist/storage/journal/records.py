"""The records that a run's journal holds, and their statuses. `fields.py` says where each is kept."""

import hashlib
import secrets
import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypeAlias, TypedDict

import msgpack

from funcgraph_dist.errors import (
    FuncgraphError,
    RunCancelledError,
    SerializationError,
    UnknownTaskError,
    WorkerLostError,
)
from funcgraph_dist.storage.encryption import Cipher
from funcgraph_dist.types import RunStatus

Kind: TypeAlias = Literal["call", "sleep", "question", "nested", "note", "run"]

# A call with one of these statuses has ended without a result.
UNSUCCESSFUL = frozenset({"failed", "cancelled"})
# These are the ways in which the Lua library fails a call itself. `fault_error` gives the error for each.
FAULTS = frozenset({"lost", "unknown", "purged", "revoked", "corrupt"})
# A run with one of these statuses has stopped short, and carries on only if it is retried.
RETRYABLE = frozenset({"failed", "cancelled", "abandoned"})


class RunRecord(TypedDict):
    """The parts of a run's record that Python reads. Only the Lua library writes it. Times are in ms."""

    id: str
    thread: str  # This is the thread's key, or "" for a run without a checkpointer.
    flow: str  # This is the entrypoint's identity.
    kind: Literal["sync", "async"]
    status: RunStatus
    made: int
    ended: NotRequired[int]
    leg: str  # This is the id of the latest leg.
    events: NotRequired[int]  # The run has logged this many events.
    leg_start: int  # It had logged this many when the latest leg began.
    pending: NotRequired[str]  # These are the ids of its unanswered questions, with spaces between them.
    owner: NotRequired[str]  # This process coordinates a run that was invoked.
    carrier: NotRequired[str]  # This is the name of the body job of a run that was started.
    base: NotRequired[int]  # The run started from the checkpoint with this number.
    fault: NotRequired[str]  # The body job ended in this one of the `FAULTS`.
    ttl: NotRequired[int]
    keep_runs: NotRequired[int]
    over: NotRequired[bool]  # The run's calls are being cancelled, and its questions can no longer be answered.
    deleted: NotRequired[bool]


class CallState(TypedDict, total=False):
    """The parts of a call's state that Python reads. Only the Lua library writes it. Times are in ms."""

    status: str
    attempt: int
    order: int  # Redis numbers the outcomes of a run, and callers see them in that order.
    made: int
    queued: int
    started: int
    ended: int
    due: int  # A sleep ends, or the next attempt is queued, at this time.
    lane: str
    rank: int
    waiting_since: int  # It was first queued then, if it has been put back since.
    costs: list[int]
    crowd: int  # Workers died while it ran, so it goes only to one that runs fewer calls than this.
    worker: str  # This is the id of the process that has the current attempt.
    host: str  # This is that worker's name.
    cached: bool
    reads: str  # It read these parts of its surroundings, which have spaces between them.
    fault: str
    outcome: bytes  # A small result is kept here, and what the call's outcome field holds then does not count.


def pending_questions(run: RunRecord) -> list[str]:
    """The ids of the questions that the run is waiting to have answered."""
    return run.get("pending", "").split()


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
    code: bytes = b""  # Nothing uses this any more, but stored records have it.
    surroundings: str = ""
    args: list[bytes] = []  # noqa: RUF012
    kwargs: dict[str, bytes] = {}  # noqa: RUF012
    extra: dict[str, Any] | None = None
    origin: int = -1  # This numbers the branch that started this one, or is -1 if that had made no call.
    after: int = 0  # This is the order of the latest outcome that the caller had seen.

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        fields = unpack(data)
        if type(fields) is not list or list(map(type, fields[:9])) != _SPEC_TYPES or len(fields) != len(cls._fields):
            raise SerializationError("A call's record in Redis is corrupt. Run the thread with new input.")
        return cls(*fields)


_SPEC_TYPES = [str, str, bytes, int, int, bytes, str, list, dict]


BARE_DIGEST = 16  # Without keys, the digest of a call's arguments has this many bytes.


def keyed_digest(digest: bytes, cipher: Cipher) -> bytes:
    """It is made from the bare digest, and is longer, so that a record from before the keys can still be matched."""
    return cipher.keyed(digest) + b"k" if cipher.has_keys and len(digest) == BARE_DIGEST else digest


class Record(NamedTuple):
    name: str
    spec: Spec
    state: CallState  # It is empty for a record that the Lua library keeps no state of, such as a question.
    outcome: bytes


class Question(NamedTuple):
    id: str
    value: bytes
    schema: bytes
    refusal: bytes = b""  # This is the error, if its latest answer did not fit the schema.


def unpack_questions(data: bytes) -> list[Question]:
    return [Question(*fields) for fields in unpack(data)]


# An output that is one channel, and not a dict of them, has this name in `Outcome.values`.
ONLY_CHANNEL = ""


class Outcome(NamedTuple):
    """How a leg or a node ended. A pause can carry an error too: the answer or the replay that it refused."""

    values: dict[str, bytes] | None = None  # These payloads are a node's writes by channel, or a leg's output.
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
    """The scope id under which the call or node of this name files its records."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def question_id(run_id: str, name: str) -> str:
    return hashlib.sha256(f"{run_id}-{name}".encode()).hexdigest()[:32]


def short_name(identity: str) -> str:
    """The name that streams show for "module.qualname" or "module.qualname:name"."""
    path, _, name = identity.partition(":")
    return name or path.rpartition(".")[2]


def fault_error(fault: str, task: str) -> FuncgraphError:
    """The error for a call that the Lua library settled, without a worker there to raise one."""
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
    cause = {"purged": "removed from its queue by `celery purge`", "revoked": "revoked"}.get(fault, "cancelled")
    return RunCancelledError(f"A call of '{task}' was {cause}. Resume the thread to run it again.")
