"""The log that tasks, coordinators and the driver keep, outside Redis: one JSON line for each thing they did."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace


def shared_folder():
    return Path(os.environ["CHAOS_FOLDER"])


def note(kind, folder=None, **facts):
    line = json.dumps({"kind": kind, "time": time.time(), "pid": os.getpid(), **facts})
    # One append, and no lock: a process may be frozen or killed at any point.
    with open((folder or shared_folder()) / "notes.jsonl", "ab", buffering=0) as file:
        file.write(f"\n{line}".encode())


def place(folder, thread, flow, n, how, owner=0):
    """Order a run. One without an owner goes to any coordinator."""
    note("order", folder, thread=thread, flow=flow, n=n, how=how)
    (draft := folder / thread).write_text(json.dumps([thread, flow, n, how]))
    return draft.rename(folder / "open" / f"{thread}.{owner}")


def read(folder):
    lines = (folder / "notes.jsonl").read_text().splitlines()
    # A kill can cut a write short where it crosses a page.
    return [SimpleNamespace(**json.loads(line)) for line in lines if line.count("{") == line.count("}") > 0]
