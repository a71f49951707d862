"""One run as a tree of calls, read without any of the user's modules. Times are in ms, by Redis's clock.

`read_run` reads what every call needs for a timeline. Values cost more, so `run_values` adds them for the calls
that are shown. Neither touches the `secrets` key or a checkpoint's metadata, so no value of config or context can leak.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from funcgraph_dist.errors import FuncgraphError
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.records import CallState, RunRecord, Spec, question_id, scope_of, unpack
from funcgraph_dist.storage.journal.states import parse_states
from funcgraph_dist.storage.key_spaces import SHARED
from funcgraph_dist.storage.redis.keys import thread_id_of, thread_key
from funcgraph_dist.storage.redis.reader import Reader
from funcgraph_dist.storage.redis.statuses import ACTIVE, OPEN

# A `Call` with one of these statuses has a result to show.
WITH_RESULT = frozenset({"done", "cached", "answered"})


class NotFoundError(FuncgraphError, LookupError):
    """There is no such thread, run, call or worker."""


@dataclass(slots=True)
class Attempt:
    outcome: str  # This is a call's status. An earlier attempt may also be "lost", "returned" or "slept".
    worker: str | None
    queued: int | None
    started: int | None
    ended: int | None
    error: Any = None


@dataclass(slots=True)
class Call:
    id: str  # It is unique within its run.
    kind: str  # This is "call", "sleep", "question" or "nested", or "run" for a started run's body job.
    task: str
    status: str  # This is the journal's status, or "cached", "answered", or "stopped" for what a run left unfinished.
    attempts: list[Attempt]  # It has only the latest until the values are added.
    parent: str | None = None
    depth: int = 0
    waiting_for: str | None = None
    due: int | None = None
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    error: Any = None


class QuestionView(TypedDict):
    id: str
    value: Any
    schema: Any
    refusal: Any  # This is the error, if the latest answer did not fit the schema.


class Stored(NamedTuple):
    spec: Spec
    state: CallState


@dataclass
class RunView:
    id: str
    thread_id: str
    entrypoint: str
    status: str
    started: int
    ended: int | None
    record: RunRecord
    now: int = 0
    body_job: Call | None = None
    calls: list[Call] = field(default_factory=list)  # Each is followed by those that it made.
    stored: dict[str, Stored] = field(default_factory=dict)
    waiting_for: list[str] = field(default_factory=list)
    questions: list[QuestionView] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)  # A resume must bring the context and config of these names.
    output: Any = None
    error: Any = None

    def counts(self) -> Counter[str]:
        return Counter(call.status for call in self.calls if call.kind == "call")


def find_run(reader: Reader, name: str) -> RunRecord:
    """The record of the latest run on the thread of this name, or else of the run with this id."""
    keys = reader.keys
    (run_id,) = reader.ask(["HGET", keys("thread", thread_key(SHARED, name)), "run"])
    if not run_id:  # An InMemorySaver keeps its threads in a key space of its own.
        (processes,) = reader.ask(["HKEYS", keys("processes")])
        owned = reader.ask(*(["SMEMBERS", keys("spaces", id.decode())] for id in processes))
        threads = [thread_key(key_space.decode(), name) for key_spaces in owned for key_space in key_spaces]
        run_ids = reader.ask(*(["HGET", keys("thread", each), "run"] for each in threads))
        run_id = max(filter(None, run_ids), default=b"")
    return get_run(reader, run_id.decode() or name)


def get_run(reader: Reader, run_id: str) -> RunRecord:
    text = re.fullmatch("[0-9a-f]+", run_id) and reader.ask(["HGET", reader.keys("journal", run_id), fields.RUN])[0]
    record: RunRecord = json.loads(text or "{}")
    if "thread" not in record or record.get("deleted"):
        raise NotFoundError(
            f"There is no thread or run {run_id!r:.200} in the namespace {reader.settings.namespace!r}. "
            "`funcgraph runs` lists those that are kept."
        )
    return record


def count_runs(reader: Reader, statuses: tuple[str, ...], entrypoint: str = "") -> dict[str, int]:
    counts = reader.ask(*(["ZCARD", reader.keys("index", f"{status}:{entrypoint}")] for status in statuses))
    return dict(zip(statuses, counts, strict=True))


def outline(record: RunRecord) -> RunView:
    """The run without its calls."""
    thread_id = thread_id_of(record["thread"])
    return RunView(
        record["id"], thread_id, record["flow"], record["status"], record["made"], record.get("ended"), record
    )


def read_run(reader: Reader, record: RunRecord) -> RunView:
    run, key = outline(record), reader.keys("journal", record["id"])
    with reader.client() as client:
        lengths = dict(client.hscan_iter(key, fields.length("*"), 5000))
    names: list[str] = []
    for length_field, length in lengths.items():
        scope_id = length_field.decode().rpartition(".")[0]
        names += (fields.record(scope_id, number) for number in range(int(length)))
    if "carrier" in record:
        names.append(record["carrier"])
    texts = reader.fields(key, [fields.state(name) for name in names])
    states = parse_states(texts)
    scopes: dict[str, list[Call]] = {}
    for name, data, state in zip(names, reader.fields(key, names), states, strict=True):
        if data and (spec := Spec.unpack(data)).kind != "note":
            run.stored[name] = Stored(spec, state)
            if spec.kind == "run":
                run.body_job = _call(run, name, spec, state)
            else:
                scopes.setdefault(name.partition(".")[0], []).append(_call(run, name, spec, state))
    run.calls = list(_walk(_children(reader, run, scopes)))
    _mark_questions(reader, run)
    return run


def _status(run: RunView, state: CallState) -> str:
    if state.get("cached"):
        return "cached"
    return state.get("status") or ("running" if run.status in ACTIVE else "stopped")


def _call(run: RunView, name: str, spec: Spec, state: CallState) -> Call:
    status = _status(run, state)
    attempts = []
    if spec.kind == "sleep":
        attempts = [Attempt(status, None, None, state.get("made"), state.get("ended"))]
    elif spec.kind in ("call", "run") and status != "delayed":
        queued = state.get("queued", state.get("made"))
        attempts = [Attempt(status, state.get("host"), queued, state.get("started"), state.get("ended"))]
    return Call(name, spec.kind, spec.task, status, attempts, due=state.get("due") if status in OPEN else None)


def _children(reader: Reader, run: RunView, scopes: dict[str, list[Call]]) -> dict[str | None, list[Call]]:
    """A scope id is a digest of its caller's name, so each caller is tried for the scope ids that it could have."""
    nested = [name for name, (spec, _) in run.stored.items() if spec.kind == "nested"]
    callers = {scope_of(name): name for name in run.stored} | {scope_of(f"{name}/0/"): name for name in nested}
    rest = [scope for scope in scopes if scope not in callers] if nested else []
    found = reader.fields(reader.keys("journal", run.id), [fields.surroundings(scope) for scope in rest])
    places = {(surroundings["step"], surroundings["node"]) for surroundings in map(unpack, filter(None, found))}
    for step, node in places:
        callers |= {scope_of(f"{name}/{step}/{label}"): name for name in nested for label in ("", node)}

    def began(scope: str) -> float:
        times = (run.stored[call.id].state.get("made") for call in scopes[scope])
        return float(next(filter(None, times), "inf"))

    children: dict[str | None, list[Call]] = {}
    for scope in sorted(scopes, key=began):
        children.setdefault(callers.get(scope), []).extend(scopes[scope])
    return children


def _walk(children: dict[str | None, list[Call]]) -> Iterator[Call]:
    stack = children.get(None, [])[::-1]  # Calls can nest deeper than Python may recurse.
    while stack:
        yield (call := stack.pop())
        for child in reversed(children.get(call.id, ())):
            child.parent, child.depth = call.id, call.depth + 1
            stack.append(child)


def _mark_questions(reader: Reader, run: RunView) -> None:
    asked = {question_id(run.id, call.id): call for call in run.calls if call.kind == "question"}
    answers = reader.fields(reader.keys("journal", run.id), [fields.answer(id) for id in asked])
    unanswered = "stopped" if run.record.get("over") else "paused"
    for call, answer in zip(asked.values(), answers, strict=True):
        call.status = "answered" if answer else unanswered


def pick(run: RunView, most: int) -> list[Call]:
    """The calls that most need a look, in the order of the tree, with those that made them."""
    ranks = {"failed": 0, "paused": 0, "running": 1, "delayed": 2, "queued": 3, "joined": 3}

    def rank(call: Call) -> int:
        return ranks.get(call.status, 4 if run.stored[call.id].state.get("attempt", 0) > 1 else 5)

    parents = {call.id: call.parent for call in run.calls}
    chosen: set[str] = set()
    for call in sorted(run.calls, key=rank):
        if len(chosen) >= most:
            break
        name: str | None = call.id
        while name and name not in chosen:
            chosen.add(name)
            name = parents[name]
    return [call for call in run.calls if call.id in chosen]
