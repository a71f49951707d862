"""What Redis did, in order, read from its append-only files.

A task's log cannot say when its attempt was granted or its lease lapsed. These files can, and each script is one
transaction in them.
"""

import json
from dataclasses import dataclass, field

import msgpack

from tests.chaos.terms import TOKEN


@dataclass
class Step:
    """One transaction."""

    empties: bool = False
    grants: list = field(default_factory=list)  # (call, the worker's pid)
    returned: list = field(default_factory=list)  # calls whose attempt was taken back as never started
    calls: dict = field(default_factory=dict)  # their new records
    runs: dict = field(default_factory=dict)
    outcomes: dict = field(default_factory=dict)
    tokens: list = field(default_factory=list)


def _commands(folder):
    for path in sorted(folder.iterdir(), key=lambda path: int(path.name.split(".")[2])):
        with path.open("rb") as file:
            while header := file.readline():
                yield [file.read(int(file.readline()[1:]) + 2)[:-2] for _ in range(int(header[1:]))]


def _transactions(folder):
    commands = _commands(folder)
    for command in commands:
        if command[0].upper() == b"MULTI":
            yield list(iter(lambda: next(commands), [b"EXEC"]))
        else:
            yield [command]


def _state(stored):
    """The checker imports nothing of the engine, so it reads the short form of a finished call's state itself."""
    if stored.startswith(b"{"):
        return json.loads(stored)
    _, attempt, made, _, to_started, _, _, _, *result = msgpack.unpackb(stored, raw=True)
    return {"status": "done", "attempt": attempt, "started": made + to_started} | (
        {"outcome": result[0]} if result else {}
    )


def steps(folder):
    pids = {}
    for commands in _transactions(folder):
        step, grants = Step(empties=commands[0][0].upper() == b"FLUSHALL"), []
        for verb, key, *rest in (command for command in commands if command[0] in (b"HSET", b"XADD")):
            step.tokens += [token.decode() for token in TOKEN.findall(b" ".join(rest))]
            name, _, id = key.decode().partition("}:")[2].partition(":")
            if verb == b"XADD" and name == "inbox" and rest[-6:-5] == [b"job"]:
                grants.append((rest[-5].decode().partition("#")[0], id))
            for label, value in zip(rest[::2], rest[1::2], strict=True) if verb == b"HSET" else ():
                call, _, part = label.decode(errors="replace").partition(":")
                if name == "processes":
                    pids[call] = json.loads(value).get("worker", {}).get("pid")
                elif name == "journal" and label == b"run":
                    step.runs[id] = json.loads(value)
                elif name == "journal" and part == "state":
                    state = step.calls[f"{id}-{call}"] = _state(value)
                    if "outcome" in state:
                        step.outcomes[f"{id}-{call}"] = state["outcome"]
                elif name == "journal" and part == "outcome":
                    step.outcomes[f"{id}-{call}"] = value
                elif name == "journal" and part.isdigit() and json.loads(value)["how"] == "returned":
                    step.returned.append(f"{id}-{call}")
        step.grants = [(call, pids[process]) for call, process in grants]
        yield step
