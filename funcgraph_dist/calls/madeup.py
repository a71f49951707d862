"""Whether two calls differ only in values that their caller made up, such as a fresh id or the time."""

import re
from collections.abc import Iterator
from typing import Any

_TOKEN = re.compile(
    r"""(
        (?<![0-9a-f]) (?: [0-9a-f]{8} (?:-[0-9a-f]{4}){3} -[0-9a-f]{12} | [0-9a-f]{32,} ) (?![0-9a-f])
        | \d{4}-\d\d-\d\d [T\ ] \d\d:\d\d (?: :\d\d (?:\.\d+)? )? (?: Z | [+-]\d\d:\d\d )?
    )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


def _normal(token: str) -> str:
    """One spelling for each value, so that `str(id)` and `id.hex`, or a time with and without its zone, are alike."""
    if ":" not in token:
        return token.replace("-", "").lower()
    return re.sub(r"\D", "", token[:10] + re.split("[Zz+-]", token[10:])[0]).rstrip("0")


def tokens(view: Any) -> Iterator[str]:
    """The ids and times in a `codec.plain` view."""
    if isinstance(view, str):
        yield from map(_normal, _TOKEN.findall(view))
    elif isinstance(view, list | dict):
        for item in view:
            yield from tokens(item)
        if isinstance(view, dict):
            yield from tokens(list(view.values()))


def shape(view: Any) -> str:
    """The same text for any two views that differ only in ids and times."""
    if isinstance(view, dict):
        return "{" + ",".join(sorted(f"{shape(key)}:{shape(item)}" for key, item in view.items())) + "}"
    if isinstance(view, list):
        return "[" + ",".join(map(shape, view)) + "]"
    return _TOKEN.sub("*", view) if isinstance(view, str) else repr(view)


def differences(old: Any, new: Any) -> list[tuple[str, str]] | None:
    """The ids and times in which two views differ, in pairs; None if they differ in anything else."""
    if type(old) is not type(new):
        return None
    if isinstance(old, dict):
        keys = list(old) if old.keys() == new.keys() else list(new)
        return differences([list(old), list(old.values())], [keys, [new[key] for key in keys]])
    if isinstance(old, list):
        found = [differences(*pair) for pair in zip(old, new, strict=False)]
        if len(old) != len(new) or None in found:
            return None
        return [pair for pairs in found for pair in pairs or ()]
    if old == new:
        return []
    if not isinstance(old, str):
        return None
    before, after = _TOKEN.split(old), _TOKEN.split(new)
    if before[::2] != after[::2]:
        return None
    pairs = [(one, other) for one, other in zip(before[1::2], after[1::2], strict=True) if one != other]
    # A long run of digits is a number in text, and a time never stands for an id.
    if any((one.isdigit() and other.isdigit()) or (":" in one) != (":" in other) for one, other in pairs):
        return None
    return [(_normal(one), _normal(other)) for one, other in pairs]
