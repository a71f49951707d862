"""Judges a chaos run by the tasks' own log and by Redis's record of its writes. It imports nothing of the engine."""

import itertools
import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.chaos import history, notes, terms

# What a caller may be told on the way to its value, and the fault that must have struck for that.
EXCUSES = {
    r"ThreadBusyError": None,
    r"WorkerLostError": None,  # `HistoryCheck` counts the deaths
    r"ValueError: .* is not waiting for an answer": "freeze_coordinator",
    r"FuncgraphError: The process that invoked run \w+ is gone": None,
    r"StorageError: Cannot use Redis": None,  # at a process's first use, which does not wait
    r"StorageError: Redis is out of memory": "fill_redis",
    r"RunCancelledError: .*celery purge": "purge_queue",
}
# Also, for an order that was open when Redis was emptied. Its two coordinators may then both send its input again.
LOSSES = [
    r"StorageError: Redis has lost run",
    r"FuncgraphError: Run \w+ is gone",
    r"LookupError: .* has no run to attach to",
    r"ValueError: .* is not waiting for an answer",
    r"RunCancelledError: .*replaced by new input",
]
ENGINE_FAILURES = re.compile(r".*(?:could not apply|background step failed|batch of writes to Redis failed).*")
KEPT_KEYS = re.compile(r"format|lease_clock|stats|stamp|processes|leases|crews|celery.*_kombu\.binding.*")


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
        # A coordinator that was frozen can still be carrying out an order that another has finished.
        ended = {each.thread: each.time for each in self.notes["value"]}
        for each in [*self.notes["start"], *self.notes["error"]]:
            if each.thread in ended:
                ended[each.thread] = max(ended[each.thread], each.time)
        emptyings = zip((f for f in self.notes["fault"] if f.name == "empty_redis"), self.notes["emptied"], strict=True)
        self.emptied = {
            thread
            for before, after in emptyings
            for thread, order in self.orders.items()
            if order.time < after.time and ended.get(thread, math.inf) > before.time
        }


def check_values(evidence):
    for each in evidence.notes["value"]:
        order = evidence.orders[each.thread]
        if each.value != terms.RIGHT_VALUE[order.flow](order.n):
            yield f"wrong value: {each.value!r} for {order}"
    for path in (evidence.folder / "open").iterdir():
        yield f"run never ended: {evidence.orders[path.stem]}"
    ended = {each.thread for each in evidence.notes["value"]}
    for thread in {each.thread for each in evidence.notes["start"]} - ended:
        yield f"run gave no value: {evidence.orders[thread]}"
    excuses = [text for text, fault in EXCUSES.items() if fault is None or evidence.faults[fault]]
    for thread, error in {(each.thread, each.error) for each in evidence.notes["error"]}:
        if not any(re.match(text, error) for text in excuses + LOSSES * (thread in evidence.emptied)):
            yield f"unexpected error: {error} {evidence.orders[thread]}"


def check_calls(evidence):
    runs, ids, results = defaultdict(set), defaultdict(set), defaultdict(set)
    for each in evidence.attempts.values():
        runs[each.thread].add(each.run)
        ids[each.run, each.step].add(each.call)
    for each in evidence.accepted:
        results[each.call].add(each.attempt)
    for thread in runs.keys() - evidence.emptied:
        if len(runs[thread]) > 1:
            yield f"run began again: {evidence.orders[thread]}"
    yield from (f"one step became two calls: {step} {calls}" for step, calls in ids.items() if len(calls) > 1)
    yield from (f"callers saw two results: {call} {found}" for call, found in results.items() if len(found) > 1)
    for each in evidence.notes["seen"]:
        attempt = evidence.attempts[terms.read_token(each.token)[0]]
        if attempt.run != each.run and not attempt.step.startswith("cached"):
            yield f"result went to another run: {each}"


def check_sleeps(evidence):
    fell_asleep = {each.run: evidence.ends[each.attempt] for each in evidence.accepted if each.step == "awake"}
    for each in evidence.attempts.values():
        if each.step == "woken":
            slept = each.time - fell_asleep[each.run]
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
            spoken[each.run] |= {terms.token(each.attempt, what) for what in ("first chunk", "last chunk")}
    for each in evidence.notes["stream"]:
        if each.rejoined != each.whole or len(set(each.whole)) < len(each.whole):
            yield f"rejoined stream differs: {each}"
        if missing := spoken[each.run] - set(each.rejoined):
            yield f"stream lacks chunks: {missing} {each}"


class HistoryCheck:
    """Goes through Redis's transactions in order."""

    def __init__(self, evidence):
        self.evidence = evidence
        self.kinds = {each.call: each.step for each in evidence.attempts.values()}
        self.cancelled_at = {each.run: each.time for each in reversed(evidence.notes["cancelled"])}
        self.returned_at = {
            (each.call, each.pid): evidence.ends.get(id, math.inf) for id, each in evidence.attempts.items()
        }
        self.written, self.recorded, self.granted = set(), set(), Counter()
        self.forget()

    def forget(self):
        self.holders, self.succeeded, self.runs, self.computed, self.metered, self.billed = {}, {}, {}, {}, [], []

    def is_a(self, kind, call):
        return self.kinds.get(call, "").startswith(kind)

    def number_of(self, call):
        return int(self.kinds[call].split()[-1])

    def __iter__(self):
        for step in history.steps(self.evidence.folder / "aof"):
            if step.empties:
                self.forget()
            yield from itertools.chain(self.writes(step), self.grants(step), self.records(step))
        # These two also fail if the history was misread, so that the others cannot pass on nothing.
        for call, pid in Counter((each.call, each.pid) for each in self.evidence.attempts.values()) - +self.granted:
            yield f"started without a grant, or was taken back while it ran: {call} in process {pid}"
        for each in self.evidence.accepted:
            if terms.token(each.attempt, "result") not in self.recorded:
                yield f"result seen but not recorded: {each}"

    def writes(self, step):
        for token in set(step.tokens) - self.written:
            id, what = terms.read_token(token)
            if self.holders.get((attempt := self.evidence.attempts[id]).call) != attempt.pid:
                yield f"stale attempt wrote: a {what}, {attempt}"
        self.written.update(step.tokens)

    def grants(self, step):
        self.granted.subtract((call, self.holders.get(call)) for call in step.returned)
        for call, pid in step.grants:
            run, time = call.partition("-")[0], step.calls[call]["started"]
            if call in self.succeeded:
                yield f"granted after success: {call}"
            if self.runs.get(run) == "cancelled" or time / 1000 > self.cancelled_at.get(run, math.inf):
                yield f"granted after a cancel: {call}"
            if self.is_a("metered", call):
                self.metered = [each for each in self.metered if each > time - 1000 * terms.PER] + [time]
                if len(self.metered) > terms.RATE:
                    yield f"granted beyond a rate: {call}"
            if self.is_a("billed", call):
                self.billed = [each for each in self.billed if each[0] > time - 1000 * terms.PER]
                self.billed.append((time, terms.tokens(self.number_of(call))))
                if sum(cost for _, cost in self.billed) > terms.TOKENS:
                    yield f"granted beyond a budget: {call}"
            self.holders[call] = pid
            self.granted[call, pid] += 1

    def records(self, step):
        for call, record in step.calls.items():
            outcome = step.outcomes.get(call, self.succeeded.get(call))
            if call in self.succeeded and (record["status"], outcome) != ("done", self.succeeded[call]):
                yield f"outcome changed after success: {call}"
            if record["status"] == "done":
                self.succeeded[call] = outcome
                self.recorded.update(token.decode() for token in terms.TOKEN.findall(outcome or b""))
                if self.is_a("cached", call) and self.computed.setdefault(self.kinds[call], outcome) != outcome:
                    yield f"cached result computed twice: {call}"
            if record["status"] != "running":
                self.holders.pop(call, None)
            if record.get("fault") == "lost" and record["attempt"] < 3:
                yield f"given up before three deaths: {call}"
        self.runs.update((run, record["status"]) for run, record in step.runs.items())
        if step.grants:
            time = step.calls[step.grants[0][0]]["started"]
            if len(seated := [call for call in self.holders if self.has_seat(call, time)]) > terms.SEATS:
                yield f"granted beyond a limit: {seated}"
            billed = [call for call in self.holders if self.is_a("billed", call)]
            if len({terms.tenant(self.number_of(call)) for call in billed}) < len(billed):
                yield f"granted beyond a tenant's limit: {billed}"

    def has_seat(self, call, time):
        """In a cancelled run, a call's record says "running" for a moment even if its attempt has returned."""
        has_returned = self.returned_at.get((call, self.holders[call]), math.inf) < (time + 1) / 1000
        return self.is_a("seated", call) and not (has_returned and self.runs.get(call.partition("-")[0]) == "cancelled")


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
    crews = {records[id].get("crew") for id in live}
    found = [f"the record of process {id}" for id in records.keys() - live]
    found += [f"a busy slot of process {id}" for id in live if any(dict(records[id]["busy"]).values())]
    for key in client.scan_iter(count=1000):
        name = key.decode(errors="replace").removeprefix("{funcgraph}:")
        kind, _, owner = name.partition(":")
        owned = kind in ("inbox", "batch", "reply") and owner in live
        owned |= kind in ("crew", "idle") and owner.partition(":")[0] in crews
        owned |= kind in ("crews_on", "crews_with") and {crew.decode() for crew in client.smembers(key)} <= crews
        if not (owned or KEPT_KEYS.fullmatch(name)) and client.ttl(key) == -1:
            found.append(name)
    return found


def check(folder, orphans):
    evidence = Evidence(folder)
    checks = (check_values, check_calls, check_sleeps, check_seats, check_streams, HistoryCheck, check_processes)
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
