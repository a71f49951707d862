"""Every message that Redis sends to a process's inbox, as a dataclass. `lua/messages.lua` has the sending side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

from funcgraph_dist.storage.redis.commands import StopReason
from funcgraph_dist.storage.redis.lanes import Lane, parse_lane


@dataclass(slots=True)
class JobGranted:
    """Admission has given this process an attempt of a call."""

    fence: str
    leg: str
    thread: str
    lane: Lane
    spec: bytes
    failures: int
    is_retry: bool  # The attempt before this one raised.
    first_started: int  # This is when the call's first attempt began, in milliseconds.
    grant_number: int  # Each worker's grants are numbered.
    watch_reads: bool
    has_lost_workers: bool  # Two or more have died under this call, whether it was running or waiting.
    overrides: str
    fields: tuple[bytes, ...]  # This is the message as it came, for a child of a prefork pool.


@dataclass(slots=True)
class JobCorrupt:
    """A `JobGranted` that cannot be read. Unless its attempt is failed, the call is granted again and again."""

    fence: str


@dataclass(slots=True)
class CallSettled:
    """A call that this process waits for has an outcome."""

    call_id: str
    status: str  # For a failure that no worker raised, this is its fault.
    order: int  # This is the outcome's place among those of its run.
    reads: list[str]
    payload: bytes


@dataclass(slots=True)
class Stop:
    """The author with this fence must stop."""

    fence: str
    reason: StopReason


@dataclass(slots=True)
class SlotBack:
    """An attempt that waited has its slot and its permits again."""

    fence: str


Finding: TypeAlias = Literal["missing", "repaired", "unserved", "stuck", "isolating"]


@dataclass(slots=True)
class Audited:
    call_id: str
    finding: Finding
    name: str  # This is the queue that is unserved, or the worker that is stuck or isolating a suspect.


@dataclass(slots=True)
class News:
    """Something has happened in a run that this process asked about."""

    run_id: str


@dataclass(slots=True)
class PolicyAsked:
    ticket: str
    asker: str
    question: bytes


@dataclass(slots=True)
class PolicyAnswered:
    ticket: str
    answer: bytes  # It is empty if the body has ended for good.


@dataclass(slots=True)
class ChunkRelayed:
    """A chunk for the LangGraph node that coordinates this run."""

    run_id: str
    mode: str
    payload: bytes


@dataclass(slots=True)
class Mark:
    """It says nothing, and only moves the reader's cursor."""


Message: TypeAlias = (
    JobGranted
    | JobCorrupt
    | CallSettled
    | Stop
    | SlotBack
    | Audited
    | News
    | PolicyAsked
    | PolicyAnswered
    | ChunkRelayed
    | Mark
)


def parse_job(*fields: bytes) -> JobGranted:
    fence, facts, thread, lane, spec = fields
    failures, is_retry, leg, first_started, grant_number, watch_reads, lost, overrides = facts.decode().split(" ")
    return JobGranted(
        fence.decode(),
        leg,
        thread.decode(),
        parse_lane(lane.decode()),
        spec,
        int(failures),
        is_retry == "1",
        int(first_started),
        int(grant_number),
        watch_reads == "1",
        int(lost) >= 2,
        overrides,
        fields,
    )


def _job(*fields: bytes) -> JobGranted | JobCorrupt:
    try:
        return parse_job(*fields)
    except (ValueError, LookupError, TypeError):
        return JobCorrupt(fields[0].decode())


def _outcome(call_id: bytes, facts: bytes, payload: bytes) -> CallSettled:
    status, order, *reads = facts.decode().split()
    return CallSettled(call_id.decode(), status, int(order), reads, payload)


# The fields of a stream's entry come in pairs, so some messages have an empty one at the end.
_PARSERS: dict[bytes, Callable[..., Message]] = {
    b"job": _job,
    b"outcome": _outcome,
    b"stop": lambda fence, reason, _: Stop(fence.decode(), cast(StopReason, reason.decode())),
    b"slot_back": lambda fence, *_: SlotBack(fence.decode()),
    b"audited": lambda call_id, finding, name: Audited(
        call_id.decode(), cast(Finding, finding.decode()), name.decode()
    ),
    b"news": lambda run_id, *_: News(run_id.decode()),
    b"policy_asked": lambda ticket, asker, question: PolicyAsked(ticket.decode(), asker.decode(), question),
    b"policy_answered": lambda ticket, answer, _: PolicyAnswered(ticket.decode(), answer),
    b"chunk": lambda run_id, mode, payload: ChunkRelayed(run_id.decode(), mode.decode(), payload),
    b"mark": lambda *_: Mark(),
}


def parse(kind: bytes, *fields: bytes) -> Message:
    return _PARSERS[kind](*fields)
