"""Every command that changes Redis, as a typed function. No other module knows their names or their arguments.

The Lua of each is in `lua/commands/`, under the same heading. Those that give a `Fenced` are sent through a `Journal`.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

from funcgraph_dist.storage.redis.command import Argument, Command, Fenced, Reply
from funcgraph_dist.storage.redis.lanes import Lane

# Redis refuses an author with one of these words, and withdraws an attempt with the last.
StopReason: TypeAlias = Literal["full", "gone", "superseded", "cancelled", "withdrawn"]


def _nothing(reply: Reply) -> None:
    pass


def _word(reply: Reply) -> str:
    return reply[0].decode()


# Processes


def tick() -> Command[None]:
    """Renew the sender's lease, reap the processes whose leases have lapsed, and fire the timers that are due."""
    return Command("tick", (), _nothing)


def leave() -> Command[None]:
    return Command("leave", (), _nothing, ends_batch=True)


def keep_alive(*, is_stuck: bool, unbegun: Collection[str]) -> Command[None]:
    """A keeper renews its worker's lease. `unbegun` are the fences of the jobs that a stuck worker gives up."""
    return Command("keep_alive", (int(is_stuck), " ".join(unbegun)), _nothing)


def mark_stopping() -> Command[None]:
    """The worker has been told to stop, so its death will be no call's fault."""
    return Command("mark_stopping", (), _nothing)


def report_death() -> Command[None]:
    """A keeper has seen its worker die, so nobody need wait for the lease."""
    return Command("report_death", (), _nothing)


@dataclass(frozen=True)
class WorkerFacts:
    """These are for people to read."""

    pid: int
    version: str
    format: int
    pool: str


def offer_worker_slots(
    *, name: str, sync_slots: int, async_slots: int, queues: Collection[str], tasks: Collection[str], facts: WorkerFacts
) -> Command[None]:
    """Workers that offer the same queues and tasks make up a crew, so both are sorted."""
    offer = json.dumps({"queues": sorted(queues), "tasks": sorted(tasks)})
    return Command("offer_worker_slots", (name, sync_slots, async_slots, offer, json.dumps(vars(facts))), _nothing)


def offer_local_slots(*, sync_slots: int, async_slots: int) -> Command[None]:
    return Command("offer_local_slots", (sync_slots, async_slots), _nothing)


@dataclass(frozen=True)
class Refusals:
    """The calls that a process takes none of for now, though it has free slots."""

    crowded: Collection[tuple[int, int, str]] = ()  # It has too many waiting attempts of each depth, rank and task.
    least_depth: int | None = None  # It is shutting down, and takes only the children that its attempts may need.
    loop_is_stuck: bool = False

    def encode(self) -> str:
        fields: dict[str, object] = {}
        if self.crowded:
            fields["crowded"] = {f"{depth} {rank} {task}": True for depth, rank, task in self.crowded}
        if self.least_depth is not None:
            fields["least_depth"] = self.least_depth
        if self.loop_is_stuck:
            fields["loop_is_stuck"] = True
        return json.dumps(fields) if fields else ""


def set_refusals(*, refusals: Refusals) -> Command[None]:
    return Command("set_refusals", (refusals.encode(),), _nothing)


# Runs


@dataclass(frozen=True)
class ThreadOptions:
    """What a checkpointer asks for its thread. Each leg states it again. Times are in milliseconds."""

    ttl: int | None = None  # The thread is deleted this long after its run has ended.
    keep: int | None = None  # A graph's node uses this in place of `ttl` unless it is done.
    keep_runs: int | None = None  # The thread keeps this many of its ended runs.
    leased: bool = False  # The thread is listed in its key space, to be deleted with it.
    seize: bool = False  # The thread is taken even from a live coordinator, since LangGraph says who runs a node.


@dataclass(frozen=True)
class Opened:
    events: int  # So many were logged before this leg.
    checkpoints: int
    base: bytes  # This is the checkpoint that the run starts from, if it has one.


@dataclass(frozen=True)
class Repeated:
    """The idempotency key was used before, by this run. Nothing was written."""

    run_id: str
    events: int


def open_run(
    *,
    run_id: str,
    leg: str,
    thread: str,
    thread_options: ThreadOptions,
    flow: str,
    is_async: bool,
    logs_events: bool,
    relays_chunks: bool = False,
    expected_leg: str | None = None,
    base: int | None = None,
    unanswered: Collection[str] = (),
    idempotency_key: str | None = None,
    tenant: str | None = None,
) -> Command[Opened | Repeated | Literal["busy", "full", "no_base"]]:
    """Make the sender the one author of a thread, for a new run or for another leg of its latest one.

    Runs of one `tenant`, which is a word without spaces, take turns in the queue as one.
    """
    options = {
        **vars(thread_options),
        "flow": flow,
        "kind": "async" if is_async else "sync",
        "events": logs_events,
        "relay": relays_chunks,
        "expect": expected_leg,
        "base": base,
        "pending": " ".join(unanswered) or None,
        "key": idempotency_key,
        "tenant": tenant,
    }
    stated = {name: value for name, value in options.items() if value is not None and value is not False}
    return Command("open_run", (run_id, leg, thread, json.dumps(stated)), _parse_opening)


def _parse_opening(reply: Reply) -> Opened | Repeated | Literal["busy", "full", "no_base"]:
    if reply[0] == b"opened":
        return Opened(int(reply[1]), int(reply[2]), reply[3])
    if reply[0] == b"repeated":
        return Repeated(reply[1].decode(), int(reply[2]))
    return cast(Literal["busy", "full", "no_base"], _word(reply))


def hand_over(*, spec: bytes, lane: Lane) -> Fenced[None]:
    """Give the leg that has just been opened to whichever worker takes the job of its body."""
    return Fenced("hand_over", (spec, lane.name), _nothing)


Ending: TypeAlias = Literal["done", "failed", "paused", "sleeping"]


def close_run(
    *,
    status: Ending,
    outcome: bytes,
    wait_for_open_calls: bool,
    questions: Collection[str] = (),
    sleeps: Collection[str] = (),
) -> Fenced[Literal["closed", "open"] | StopReason]:
    """End a leg and free its thread. "open" says that nothing was written, and news comes when the calls settle."""
    arguments = status, outcome, int(wait_for_open_calls), " ".join(questions), " ".join(sleeps)
    return Fenced("close_run", arguments, lambda reply: cast(Literal["closed", "open"] | StopReason, _word(reply)))


def cancel_run(*, run_id: str) -> Command[None]:
    return Command("cancel_run", (run_id,), _nothing)


def follow_events(*, run_id: str, seen: int | None) -> Command[None]:
    """Ask for `News` once the run has more events than `seen`. With None, ask for it at the next event."""
    return Command("follow_events", (run_id, "" if seen is None else seen), _nothing)


def await_end(*, run_id: str) -> Command[None]:
    """Ask for `News` once the run has ended or paused."""
    return Command("await_end", (run_id,), _nothing)


def need_run(*, run_id: str) -> Fenced[None]:
    """The author waits for another run, whose calls must therefore get past workers that are full of such waiters."""
    return Fenced("need_run", (run_id,), _nothing)


# Journals


def put_field(*, field: str, value: Argument) -> Fenced[None]:
    return Fenced("put_field", (field, value), _nothing)


def delete_field(*, field: str) -> Fenced[None]:
    return Fenced("delete_field", (field,), _nothing)


def append_record(*, name: str, spec: bytes) -> Fenced[None]:
    """Add a record that is not queued, such as a question, to a caller's records."""
    return Fenced("append_record", (name, spec), _nothing)


def put_secret(*, field: str, value: bytes) -> Fenced[None]:
    return Fenced("put_secret", (field, value), _nothing)


def put_blob(*, upload: bytes) -> Fenced[None]:
    """Store what `Blobs.upload` has made, and hold it for the run."""
    return Fenced("put_blob", (upload,), _nothing, stores_value=True)


def hold_blob(*, reference: bytes) -> Fenced[None]:
    return Fenced("hold_blob", (reference,), _nothing)


def put_thread_field(*, field: str, value: bytes, references: Sequence[bytes]) -> Fenced[None]:
    """The field outlives the run, so it holds the references in its value itself."""
    return Fenced("put_thread_field", (field, value, b"".join(references)), _nothing)


def put_checkpoint(*, number: int, data: bytes) -> Fenced[None]:
    return Fenced("put_checkpoint", (number, data), _nothing)


def log_event(*, mode: str, step: int, payload: bytes, upload: bytes = b"") -> Fenced[None]:
    """`upload` is the value of a large chunk, which a full Redis must refuse along with the event."""
    return Fenced("log_event", (mode, step, payload, upload), _nothing)


def start_logging() -> Fenced[int]:
    """Log the run's events from now on, if it did not. The reply is how many there are so far."""
    return Fenced("start_logging", (), lambda reply: int(reply[1]) if reply[1:] else 0)


# Calls


@dataclass(frozen=True, slots=True)
class CacheRequest:
    """Where a result is looked up and kept. With a `key_func` it has a `depth`, and otherwise `digests`."""

    key_space: str
    entry: str
    ttl: int  # This is in milliseconds, and 0 keeps the result for good.
    depth: int | None = None  # The call joins only calls of this depth.
    digests: Mapping[str, str] | None = None  # These are of the caller's surroundings, by name.

    def encode(self) -> str:
        text = f"{self.key_space} {self.entry} {self.ttl}"
        if self.digests is None:
            return f"{text}:{self.depth or 0}"
        return f"{text} |" + "".join(f" {name}={digest}" for name, digest in self.digests.items())


@dataclass(frozen=True, slots=True)
class Again:
    """In place of a spec: the call is recorded already, and its caller does not accept the outcome of this order."""

    rejected_order: int
    is_retry: bool = False


def _spec_or_again(spec: bytes | Again) -> tuple[bytes, int, int]:
    return (spec, 0, 0) if isinstance(spec, bytes) else (b"", spec.rejected_order, int(spec.is_retry))


def submit_call(
    *,
    name: str,
    spec: bytes | Again,
    lane: Lane,
    cache: CacheRequest | None,
    watch_reads: bool,
    costs: Sequence[int] = (),
    overrides: str = "",
) -> Fenced[None]:
    """Record a call and queue it. Its outcome comes as a `CallSettled`.

    `costs` has one for each limit of the lane, unless all are 1. `overrides` is a word that its jobs carry.
    """
    listed = json.dumps(costs) if costs else ""
    arguments = (
        name,
        *_spec_or_again(spec),
        lane.name,
        listed,
        overrides,
        cache.encode() if cache else "",
        int(watch_reads),
    )
    return Fenced("submit_call", arguments, _nothing)


def submit_sleep(*, name: str, spec: bytes | Again, milliseconds: int) -> Fenced[None]:
    return Fenced("submit_sleep", (name, *_spec_or_again(spec), milliseconds), _nothing)


def settle_nested(*, name: str, status: Literal["done", "failed", "paused"], payload: bytes) -> Fenced[None]:
    """A nested entrypoint ran inside its caller, and now takes its place in the order of outcomes."""
    return Fenced("settle_nested", (name, status, payload), _nothing)


def withdraw_call(*, name: str, stop_if_running: bool) -> Fenced[None]:
    return Fenced("withdraw_call", (name, int(stop_if_running)), _nothing)


def revoke_call(*, call_id: str) -> Command[str]:
    """Fail a call that has no outcome yet. The reply is the fence of the attempt that was running, or ""."""
    return Command("revoke_call", (call_id,), _word)


@dataclass(frozen=True)
class Purged:
    count: int
    next_page: int | None  # This is None after the last.


def purge_queue(*, queue: str, page: int) -> Command[Purged]:
    """Fail a page of the queue's waiting calls. The first page is 0."""

    def parse(reply: Reply) -> Purged:
        return Purged(int(reply[0]), int(reply[1]) if reply[1:] else None)

    return Command("purge_queue", (queue, page), parse)


def ask_policy(*, run_id: str, body: str, ticket: str, question: bytes) -> Command[None]:
    """Pass a question to the process that runs a body. `body` is the call that it runs in, or "" for the run's own."""
    return Command("ask_policy", (run_id, body, ticket, question), _nothing)


def answer_policy(*, asker: str, ticket: str, answer: bytes) -> Command[None]:
    return Command("answer_policy", (asker, ticket, answer), _nothing)


# Attempts

# "retry" and "slept" bring another attempt later. "returned" never began, and "died" took down a child of the pool.
Verdict: TypeAlias = Literal["done", "failed", "paused", "cancelled", "retry", "slept", "returned", "died"]


def finish_attempt(
    *, worker_id: str, verdict: Verdict, payload: bytes = b"", delay_ms: int = 0, hold_ms: int = 0
) -> Fenced[None]:
    """The payload is the result, the error, the questions, or the names of the sleeps, joined by spaces.

    The next attempt waits for `delay_ms`, and every call under the same rate limits for `hold_ms`.
    """
    return Fenced("finish_attempt", (worker_id, verdict, payload, delay_ms, hold_ms), _nothing)


def give_up_slot(*, refusals: Refusals) -> Fenced[None]:
    """The attempt waits, so its slot and its permits go to others."""
    return Fenced("give_up_slot", (refusals.encode(),), _nothing)


def take_slot_back(*, refusals: Refusals) -> Fenced[None]:
    """The attempt is ready to go on. If its lane has limits or a crowd, it must wait for `SlotBack`."""
    return Fenced("take_slot_back", (refusals.encode(),), _nothing)


# Audits


def audit_call(*, call_id: str, seen_order: int = 0) -> Command[None]:
    """Repair whatever Redis has dropped of a call. It answers with the outcome again, or an `Audited`, or nothing."""
    return Command("audit_call", (call_id, seen_order), _nothing)


def check_fence() -> Fenced[None]:
    """Redis answers with a `Stop` if the fence has gone stale."""
    return Fenced("check_fence", (), _nothing)


@dataclass(frozen=True)
class Legs:
    fences: list[str]
    next_page: int  # This is 0 after the last.


def list_own_legs(*, page: int = 0) -> Command[Legs]:
    """The legs that Redis takes the sender to be coordinating."""
    return Command("list_own_legs", (page,), lambda reply: Legs(reply[1].decode().split(), int(reply[0])))


def count_jobs() -> Command[int]:
    """The reply is how many attempts Redis takes the sender to have."""
    return Command("count_jobs", (), lambda reply: int(reply[0]))


def reconcile_jobs(*, cursor: bytes, fences: Collection[str]) -> Command[None]:
    """Take back the attempts whose jobs never reached the sender. It had these when it had read up to `cursor`."""
    return Command("reconcile_jobs", (cursor, " ".join(fences)), _nothing)


# The cache


def note_reads(*, names: Collection[str]) -> Fenced[None]:
    return Fenced("note_reads", (" ".join(names),), _nothing)


@dataclass(frozen=True)
class CacheHit:
    payload: bytes
    reads: list[str]


def cache_get(*, request: CacheRequest) -> Fenced[CacheHit | None]:
    def parse(reply: Reply) -> CacheHit | None:
        return CacheHit(reply[1], reply[2].decode().split()) if reply[1:] else None

    return Fenced("cache_get", (request.encode(),), parse, ends_batch=True)


def cache_put(*, request: CacheRequest, payload: bytes) -> Fenced[None]:
    return Fenced("cache_put", (request.encode(), payload), _nothing)


def cache_drop(*, key_space: str, entry: bytes) -> Command[None]:
    return Command("cache_drop", (key_space, entry), _nothing)


def cache_rename(*, key_space: str, entry: bytes, new_name: bytes) -> Command[None]:
    return Command("cache_rename", (key_space, entry, new_name), _nothing, ends_batch=True)


def cache_mark_keyed(*, key_space: str) -> Command[None]:
    """Note that no entry is left to be given a keyed name."""
    return Command("cache_mark_keyed", (key_space,), _nothing)


def cache_clear(*, key_space: str) -> Command[None]:
    return Command("cache_clear", (key_space,), _nothing)


# Objects


def begin_upload(
    *, address: str, ticket: str, name: str, owner: str, reference: bytes, sample: Sequence[bytes]
) -> Command[tuple[str, str]]:
    """Hold an object until `end_upload`. `sample` has digests of some of the value's pieces.

    The reply is "held" and this name or that of the owner's object of the same value; or "pieces", if the value is
    better kept in those; or "elsewhere" and the address of the namespace's bucket.
    """
    arguments: tuple[Argument, ...] = (address, ticket, name, owner, reference, *sample)
    return Command("begin_upload", arguments, lambda reply: (_word(reply), reply[1].decode()))


def end_upload(*, ticket: str, name: str) -> Command[None]:
    return Command("end_upload", (ticket, name), _nothing)


def forget_objects(*, names: Sequence[bytes]) -> Command[None]:
    """These have been deleted from the bucket."""
    return Command("forget_objects", tuple(names), _nothing)


# Threads and key spaces


def delete_thread(*, thread: str) -> Command[None]:
    return Command("delete_thread", (thread,), _nothing)


def lease_key_space(*, key_space: str) -> Command[None]:
    """Tie a key space to the sender's life."""
    return Command("lease_key_space", (key_space,), _nothing)


def delete_key_space(*, key_space: str) -> Command[None]:
    return Command("delete_key_space", (key_space,), _nothing)


# The store

# "gone" says that the key space's lease has ended, "missing" that a value which should be there already is not.
Stored: TypeAlias = Literal["stored", "full", "gone", "missing", "exists"]


def _stored(reply: Reply) -> Stored:
    return cast(Stored, _word(reply))


def store_put(*, key_space: str, name: bytes, ttl_ms: int, value: bytes) -> Command[Stored]:
    return Command("store_put", (key_space, name, ttl_ms, value), _stored)


def store_delete(*, key_space: str, name: bytes) -> Command[None]:
    return Command("store_delete", (key_space, name), _nothing)


def store_refresh(*, key_space: str, names: Sequence[bytes]) -> Command[None]:
    return Command("store_refresh", (key_space, *names), _nothing, ends_batch=True)


def store_sweep(*, key_space: str) -> Command[bool]:
    """Delete a page of expired items. The reply says whether there may be more."""
    return Command("store_sweep", (key_space,), lambda reply: reply == [b"more"])


# LangGraph's threads


def graph_put(
    *, thread: str, ns: str, checkpoint_id: str, run: str, record: bytes, values: Mapping[str, bytes | None]
) -> Command[Stored]:
    """Store a checkpoint with its values, or nothing. A value that is None should be there already."""
    pairs = (part for name, value in values.items() for part in (name, value or b""))
    return Command("graph_put", (thread, ns, checkpoint_id, run, record, *pairs), _stored)


@dataclass(frozen=True)
class GraphWrite:
    name: str
    data: bytes
    replaces: bool  # Otherwise the first write of this name counts.


def graph_put_writes(*, thread: str, writes: Sequence[GraphWrite]) -> Command[Stored]:
    parts: list[Argument] = []
    for write in writes:
        parts += (write.name, write.data, int(write.replaces))
    return Command("graph_put_writes", (thread, *parts), _stored)


def graph_drop(*, thread: str, names: Sequence[str]) -> Command[None]:
    return Command("graph_drop", (thread, *names), _nothing, ends_batch=True)


def graph_delete(*, thread: str) -> Command[bool]:
    """A thread with very many runs takes several of these. The reply says whether another is needed."""
    return Command("graph_delete", (thread,), lambda reply: reply == [b"more"], ends_batch=True)


def graph_copy(*, source: str, target: str) -> Command[Stored]:
    return Command("graph_copy", (source, target), _stored, ends_batch=True)
