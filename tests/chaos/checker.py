"""Judges a chaos run by the tasks' own log and by Redis's record of its writes. It imports nothing of the engine."""

import itertools
import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.chaos import history, notes, terms

# What a caller may be told on the way to its value, and the fault that must have struck for that.
EXCUSES = {
    r"ThreadBusyError": None,
    r"WorkerLostError": None,  # `check_history` counts the deaths
    r"ValueError: .* is not waiting for an answer": "freeze_coordinator",
    r"FuncgraphError: The process that invoked run \w+ is gone": None,
    r"StorageError: Cannot use Redis": None,  # at a process's first use, which does not wait
    r"StorageError: Redis is out of memory": "fill_redis",
    r"RunCancelledError: .*celery purge": "purge_queue",
}
ENGINE_FAILURES = re.compile(r".*(?:could not apply|background step failed|batch of writes to Redis failed).*")
KEPT_KEYS = re.compile(r"format|clock|stats|pools|processes|leases|(serving|free):.*|celery.*_kombu\.binding\..*")


@dataclass
class Report:
    counts: dict
    violations: list

    def __str__(self):
        lines = [f"{name}: {count}" for name, count in self.counts.items()]
        for rule, found in itertools.groupby(sorted(self.violations), key=lambda text: text.partition(":")[0]):
            found = list(found)
            lines += [f"\nFAILED {len(found)} times: {rule}", *(f"  {text}" for text in found[:5])]
        return "\n".join(lines if self.violations else [*lines, "Every check passed."])


class Evidence:
    def __init__(self, folder):
        self.folder, self.notes = folder, defaultdict(list)
        for each in notes.read(folder):
            self.notes[each.kind].append(each)
        self.orders = {each.thread: each for each in self.notes["order"]}
        self.attempts = {each.attempt: each for each in self.notes["start"]}
        self.ends = {each.attempt: each.time for each in self.notes["end"]}
        self.faults = Counter(each.name for each in self.notes["fault"])
        # The attempts whose result some caller was given.
        self.accepted = [self.attempts[id] for id in {terms.read_token(each.token)[0] for each in self.notes["seen"]}]
        self.written = set()  # tokens that reached Redis


def check_values(evidence):
    for each in evidence.notes["value"]:
        order = evidence.orders[each.thread]
        if each.value != terms.RIGHT_VALUE[order.flow](order.n):
            yield f"wrong value: {each.value!r} for {order}"
    # A coordinator may be killed between logging an order and placing it.
    for path in (evidence.folder / "open").iterdir():
        yield f"run never ended: {evidence.orders[path.stem]}"
    ended = {each.thread for each in evidence.notes["value"]}
    for thread in {each.thread for each in evidence.notes["start"]} - ended:
        yield f"run gave no value: {evidence.orders[thread]}"
    excuses = [text for text, fault in EXCUSES.items() if fault is None or evidence.faults[fault]]
    for thread, error in {(each.thread, each.error) for each in evidence.notes["error"]}:
        if not any(re.match(text, error) for text in excuses):
            yield f"unexpected error: {error} {evidence.orders[thread]}"


def check_calls(evidence):
    ids, results = defaultdict(set), defaultdict(set)
    for each in evidence.attempts.values():
        ids[each.thread, each.step].add(each.call)
    for each in evidence.accepted:
        results[each.step if each.step.startswith("cached") else each.call].add(each.attempt)
    yield from (f"one step became two calls: {step} {calls}" for step, calls in ids.items() if len(calls) > 1)
    yield from (f"callers saw two results: {call} {found}" for call, found in results.items() if len(found) > 1)
    for each in evidence.notes["seen"]:
        attempt = evidence.attempts[terms.read_token(each.token)[0]]
        if attempt.thread != each.thread and not attempt.step.startswith("cached"):
            yield f"result went to another run: {each}"


def check_sleeps(evidence):
    fell_asleep = {each.thread: evidence.ends[each.attempt] for each in evidence.accepted if each.step == "awake"}
    for each in evidence.attempts.values():
        if each.step == "woken":
            slept = each.time - fell_asleep[each.thread]
            if slept < terms.nap_seconds(evidence.orders[each.thread].n) - 0.002:  # Redis counts whole ms
                yield f"sleep ended early: after {slept:.3f} s, {each}"


def check_seats(evidence):
    """An attempt whose result was taken had its permit throughout. Others may have outlived their lease."""
    seated = [each for each in evidence.accepted if each.step.startswith("seated")]
    changes = sorted(pair for each in seated for pair in ((each.time, 1), (evidence.ends[each.attempt], -1)))
    if (most := max(itertools.accumulate(change for _, change in changes), default=0)) > terms.SEATS:
        yield f"ran beyond a limit: {most} at once"


def check_streams(evidence):
    spoken = defaultdict(set)
    for each in evidence.accepted:
        if each.step.startswith("say"):
            spoken[each.thread] |= {terms.token(each.attempt, what) for what in ("first chunk", "last chunk")}
    for each in evidence.notes["stream"]:
        if each.rejoined != each.whole or len(set(each.whole)) < len(each.whole):
            yield f"rejoined stream differs: {each}"
        if missing := spoken[each.thread] - set(each.rejoined):
            yield f"stream lacks chunks: {missing} {each}"


def check_history(evidence):
    steps = {each.call: each.step for each in evidence.attempts.values()}
    cancelled_at = {each.run: each.time for each in reversed(evidence.notes["cancelled"])}
    holders, succeeded, runs, granted, metered, seated = {}, {}, {}, Counter(), [], set()
    for step in history.steps(evidence.folder / "aof"):
        for token in set(step.tokens) - evidence.written:
            id, what = terms.read_token(token)
            if holders.get((attempt := evidence.attempts[id]).call) != attempt.pid:
                yield f"stale attempt wrote: a {what}, {attempt}"
        evidence.written.update(step.tokens)
        for call, pid in step.grants:
            run, time = call.partition("-")[0], step.calls[call].get("started", 0) / 1000
            if call in succeeded:
                yield f"granted after success: {call}"
            if runs.get(run) == "cancelled" or time > cancelled_at.get(run, time):
                yield f"granted after a cancel: {call}"
            holders[call] = pid
            granted[call, pid] += 1
            if steps.get(call, "").startswith("metered"):
                metered.append(time)
            if steps.get(call, "").startswith("seated"):
                seated.add(call)
        for call, record in step.calls.items():
            outcome = step.outcomes.get(call, succeeded.get(call))
            if call in succeeded and (record["status"], outcome) != ("done", succeeded[call]):
                yield f"outcome changed after success: {call}"
            if record["status"] == "done":
                succeeded[call] = outcome
            if record["status"] != "running":
                holders.pop(call, None)
                seated.discard(call)
            if record.get("fault") == "lost" and record["attempt"] < 3:
                yield f"given up before three deaths: {call}"
        if step.grants and len(seated) > terms.SEATS:
            yield f"granted beyond a limit: {sorted(seated)}"
        runs |= {run: record["status"] for run, record in step.runs.items()}
    for first, last in zip(metered, metered[terms.RATE :], strict=False):
        if last - first < terms.PER:
            yield f"granted beyond a rate: {terms.RATE + 1} attempts in {last - first:.3f} s"
    # These two also fail if the history was misread, so that the checks above cannot pass on nothing.
    for call, pid in Counter((each.call, each.pid) for each in evidence.attempts.values()) - granted:
        yield f"started without a grant: {call} in process {pid}"
    for each in evidence.accepted:
        if terms.token(each.attempt, "result").encode() not in (succeeded.get(each.call) or b""):
            yield f"result seen but not recorded: {each}"


def check_processes(evidence):
    poisoned = {each.pid for each in evidence.attempts.values() if each.step == "poison"}
    for each in evidence.notes["exit"]:
        expected = each.code == 0 or (each.code == -9 and (each.struck or each.process in poisoned))
        if not (expected or "Cannot use Redis" in each.last):
            yield f"process died: {each}"
    yield from (f"process never exited: {each}" for each in evidence.notes["stuck"])
    for path in (evidence.folder / "output").iterdir():
        for line in ENGINE_FAILURES.findall(path.read_text(errors="replace")):
            yield f"engine logged a failure: {path.name} {line}"


def orphans(client, pids):
    """With every thread deleted and nothing running: the keys that never expire and belong to no live worker."""
    records = {id.decode(): json.loads(text) for id, text in client.hgetall("{funcgraph}:processes").items()}
    live = {id for id, record in records.items() if record.get("worker", {}).get("pid") in pids}
    found = [f"the record of process {id}" for id in records.keys() - live]
    found += [f"a busy slot of process {id}" for id in live if any(dict(records[id]["busy"]).values())]
    for key in client.scan_iter(count=1000):
        name = key.decode(errors="replace").removeprefix("{funcgraph}:")
        kind, _, owner = name.partition(":")
        owned = kind in ("inbox", "reply", "knows") and owner in live
        if not (owned or KEPT_KEYS.fullmatch(name)) and client.ttl(key) == -1:
            found.append(name)
    return found


def check(folder, orphans):
    evidence = Evidence(folder)
    checks = (check_values, check_calls, check_sleeps, check_seats, check_streams, check_history, check_processes)
    violations = [text for each in checks for text in each(evidence)]
    violations += [f"key without an owner: {name}" for name in orphans]
    errors = {(each.thread, each.error.partition(":")[0]) for each in evidence.notes["error"]}
    counts = {
        "faults": evidence.faults.total(),
        "faults by kind": dict(evidence.faults.most_common()),
        "runs": len({each.thread for each in evidence.notes["value"]}),
        "runs resumed after an error": dict(Counter(kind for _, kind in errors)),
        "runs cancelled": len({each.thread for each in evidence.notes["cancelled"]}),
        "streams rejoined": len(evidence.notes["stream"]),
        "calls": len({each.call for each in evidence.attempts.values()}),
        "attempts": len(evidence.attempts),
        "attempts that died with their worker": len(evidence.attempts.keys() - evidence.ends.keys()),
    }
    return Report(counts, violations)
