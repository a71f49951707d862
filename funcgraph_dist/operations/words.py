"""Values, errors and times as short text, for the terminal and the dashboard alike."""

import json
import re
from datetime import datetime
from typing import Any

from funcgraph_dist.operations.run_view import Attempt, Call, RunView
from funcgraph_dist.storage.journal.records import short_name

_NOT_ASCII = re.compile(r"[^ -~]")
_ENGINE_FRAME = re.compile(r'(?m)^  File "(?:.*/(?:funcgraph_dist|concurrent/futures)/|<frozen ).*\n(?:    .*\n)*')
_NO_FRAMES = re.compile(r"(?m)^Traceback \(most recent call last\):\n(?! )")
_JOINERS = "\u200c\u200d"  # These are invisible, but are part of the spelling of Persian, Indic scripts and emoji.


def printable(text: str, keep: str = "") -> str:
    """Spell out control codes, direction overrides and lone surrogates, so that text can only ever be text."""

    def spell(found: re.Match[str]) -> str:
        char = found[0]
        return char if char.isprintable() or char in keep + _JOINERS else ascii(char)[1:-1]

    return text if text.isprintable() else _NOT_ASCII.sub(spell, text)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def brief(value: Any, width: int = 60) -> str:
    """One line for a plain value. An object looks like the call that would make it."""
    if isinstance(value, dict) and "__class__" in value:
        fields = [(f"{name}=", item) for name, item in value.items() if name != "__class__"]
        return clip(f"{class_name(value)}({_series(fields, width)})", width)
    if isinstance(value, dict):
        return clip(f"{{{_series([(f'{brief(name, width)}: ', item) for name, item in value.items()], width)}}}", width)
    if isinstance(value, list):
        return clip(f"[{_series([('', item) for item in value[:width]], width)}]", width)
    return clip(json.dumps(value[:width] if isinstance(value, str) else value, ensure_ascii=False), width)


def _series(items: list[tuple[str, Any]], width: int) -> str:
    text = ""
    for label, item in items:
        if len(text) >= width:
            break
        text += f"{', ' if text else ''}{label}{brief(item, width - len(text))}"
    return text


def pretty(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def class_name(value: dict[str, Any]) -> str:
    return str(value["__class__"]).replace(":", ".").rpartition(".")[2]


def arguments(call: Call, width: int = 60) -> str:
    items = [*(("", each) for each in call.args), *((f"{name}=", each) for name, each in call.kwargs.items())]
    return clip(_series(items, width), width)


def signature(call: Call, width: int = 60) -> str:
    return f"{short_name(call.task)}({arguments(call, width)})"


def headline(error: dict[str, Any], width: int = 300) -> str:
    return clip(f"{class_name(error)}: {error['message']}" if error.get("message") else class_name(error), width)


def traceback(error: dict[str, Any]) -> str:
    """An error, then those of its chain or group. The engine's frames would bury the user's, so they are left out."""
    text = "\n\nRelated:\n".join(
        "\n".join([(each.get("traceback") or headline(each, 100_000)).rstrip(), *each.get("notes", ())])
        for each in (error, *error.get("linked", ()))
    )
    return _NO_FRAMES.sub("", _ENGINE_FRAME.sub("", text))


def duration(ms: float) -> str:
    if ms < 1000:
        return f"{max(ms, 0):.0f} ms"
    if ms < 59_950:
        return f"{ms / 1000:.1f} s"
    minutes, seconds = divmod(round(ms / 1000), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def moment(ms: float) -> str:
    return datetime.fromtimestamp(ms / 1000).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def age(run: RunView) -> str:
    took = duration((run.ended or run.now) - run.started)
    if not run.ended:
        return f"{took} so far"
    return f"paused after {took}, {duration(run.now - run.ended)} ago" if run.status == "paused" else f"took {took}"


def time_queued(attempt: Attempt, now: int) -> str:
    return "" if attempt.queued is None else duration((attempt.started or attempt.ended or now) - attempt.queued)


def time_running(attempt: Attempt, now: int) -> str:
    return "" if attempt.started is None else duration((attempt.ended or now) - attempt.started)


def wait(call: Call, now: int) -> str:
    if not call.waiting_for:
        return ""
    if call.due is None:
        return f"waiting for {call.waiting_for}"
    due = f"in {duration(call.due - now)}" if call.due > now else "which is overdue"
    return f"waiting for {call.waiting_for}, {due}"


def notes(call: Call, now: int) -> list[tuple[str, str]]:
    """The lines under a call, each with its kind: how its latest earlier attempts ended, its error, and its wait."""
    lines = [
        (f"attempt {number} on {each.worker}: {headline(each.error) if each.error else 'worker lost'}", "earlier")
        for number, each in enumerate(call.attempts, 1)
        if each.error or each.outcome == "lost"
    ][-3:]
    if call.error:
        lines.append((headline(call.error), "error"))
    if call.waiting_for:
        lines.append((wait(call, now), "wait"))
    return lines
