"""What a run was given besides its input, so that a resume cannot silently go on without it.

Context and the user's config entries may be credentials, so only their names are recorded. The settings that are no
secret are recorded whole, and a resume gets them back. Both are JSON in the journal's field `given`.

With encryption keys, the context and the entries are kept too, in the field `kept`, if they can be encoded.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from funcgraph_dist.calls import secrets
from funcgraph_dist.pregel.checkpoint import is_plain
from funcgraph_dist.runs.config import WITHOUT, for_tasks
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import RunRecord
from funcgraph_dist.types import CONF, Config, is_users_key

_MOST_NAMED = 20


class LackingError(ValueError):
    """A resume lacks something that its run was given. Its arguments are the thread's id and the names."""

    @property
    def names(self) -> list[str]:
        return list(self.args[1][:_MOST_NAMED])

    @property
    def cause(self) -> str:
        more = " and more" if len(self.args[1]) > _MOST_NAMED else ""
        return (
            f"The run on the thread {self.args[0]!r} was given {', '.join(self.names)}{more}, which this resume lacks. "
            "Such values are kept only if they can be encrypted. Nothing was changed."
        )

    def __str__(self) -> str:
        return f"{self.cause} Pass them again, or go on without: set configurable[{WITHOUT!r}] to {self.names}."


@dataclasses.dataclass(frozen=True)
class Given:
    config: Config
    context: Any
    offered: list[str]  # This leg has the context and config entries of these names.
    needed: list[str]  # The next leg must have these too.
    waived: bool | list[str]  # The caller goes on without these, or with True without any.

    @classmethod
    def of(cls, config: Config, context: Any, coerced: Any) -> Self:
        """`coerced` is what the entrypoint's `context_schema` made of `context`."""
        offered = [
            f"configurable.{key}" for key, value in config[CONF].items() if value is not None and is_users_key(key)
        ]
        if context is not None:
            offered = ["context", *(f"context.{key}" for key in _stated(context)), *offered]
        defaults = {f"context.{name}" for name, is_default, _ in _fields(coerced) if is_default}
        needed = [name for name in offered if name not in defaults]
        return cls(for_tasks(config), coerced, offered, needed, config[CONF].get(WITHOUT) or [])

    def resuming(self, journal: Journal, thread_id: str) -> Self:
        """As a leg that carries on from that run. Raises `LackingError`."""
        names, settings = _read(journal)
        given = self._with_kept(journal, names) if journal.cipher.has_keys else self
        if self.waived is not True:
            waived = self.waived or []
            excused = {*given.offered, *waived, *(f"configurable.{key}" for key in waived)}
            lacking = [name for name in names if name not in excused and name.partition(".")[0] not in waived]
            if lacking:
                raise LackingError(thread_id, lacking)
        return given._with(settings)

    def _with_kept(self, journal: Journal, names: list[str]) -> Self:
        """Add what that run has kept, unless this leg brings its own or has asked by name to go without."""
        (data,) = journal.get([fields.KEPT])
        if not data:
            return self
        kept = _Whole.of(journal.cipher.open(data, "The context"))
        unwanted = () if isinstance(self.waived, bool) else self.waived
        entries = {
            key: flat
            for key, flat in kept.entries.items()
            if key not in self.config[CONF] and key not in unwanted and f"configurable.{key}" not in unwanted
        }
        wants_context = self.context is None and not any(name.partition(".")[0] == "context" for name in unwanted)
        taken = _Whole(entries, kept.metadata, kept.context if wants_context else None)
        config = dict(self.config)
        for part, flats in ((CONF, taken.entries), ("metadata", taken.metadata)):
            config[part] = {key: secrets.rebuild(flat) for key, flat in flats.items()} | config[part]
        context = secrets.rebuild(taken.context) if taken.context else self.context
        restored = taken.among(names)
        return type(self)(config, context, self.offered + restored, self.needed + restored, self.waived)

    def updating(self, journal: Journal) -> Self:
        """As an update of that run's state. It executes nothing, so it passes the run's needs on to what follows."""
        names, settings = _read(journal)
        return dataclasses.replace(self._with(settings), needed=names)

    def _with(self, settings: dict[str, Any]) -> Self:
        config = settings | self.config
        config["tags"] = self.config["tags"] or settings.get("tags", [])
        config["metadata"] = settings.get("metadata", {}) | self.config["metadata"]
        return dataclasses.replace(self, config=config)

    def write(self, journal: Journal, *, is_new_run: bool) -> None:
        """Record it for the run's next leg."""
        cipher, kept = journal.cipher, []
        if cipher.has_keys:
            data = secrets.seal(self.config, self.context)
            kept = _Whole.of(data).among(self.needed)
            journal.put(fields.KEPT, cipher.seal(data))
        settings = self._settings()
        if self.needed or settings:
            record = {"names": self.needed, "settings": settings} | ({"kept": kept} if kept else {})
            journal.put(fields.GIVEN, cipher.seal(json.dumps(record).encode()))
        elif not is_new_run:
            journal.delete(fields.GIVEN)

    def _settings(self) -> dict[str, Any]:
        config = self.config
        settings = {name: config.get(name) for name in ("max_concurrency", "recursion_limit")}
        settings["tags"] = [tag for tag in config["tags"] if is_plain(tag)]
        settings["metadata"] = [pair for pair in config["metadata"].items() if all(map(is_plain, pair))]
        return {name: value for name, value in settings.items() if value}


class _Whole(NamedTuple):
    """The user's parts of a sealed config and context that lost nothing in being encoded, still in that form."""

    entries: dict[Any, list[Any]]
    metadata: dict[Any, list[Any]]
    context: list[Any] | None

    @classmethod
    def of(cls, sealed: bytes) -> Self:
        parts, context = secrets.split(sealed)
        entries, metadata = (
            {key: flat for key, flat in parts.get(part, {}).items() if is_users_key(key) and secrets.is_whole(flat)}
            for part in (CONF, "metadata")
        )
        return cls(entries, metadata, context if context and secrets.is_whole(context) else None)

    def among(self, names: list[str]) -> list[str]:
        own = {f"configurable.{key}" for key in self.entries}
        return [name for name in names if name in own or (self.context and name.partition(".")[0] == "context")]


def needs(record: bytes, run: RunRecord) -> list[str]:
    """The names that a resume must bring, from the opened field `given`."""
    given = json.loads(record)
    kept = set() if run.get("over") else set(given.get("kept", ()))
    return [name for name in given["names"] if name not in kept]


def _read(journal: Journal) -> tuple[list[str], dict[str, Any]]:
    (text,) = journal.get([fields.GIVEN])
    if not text:
        return [], {}
    record = json.loads(journal.cipher.open(text, "The config"))
    settings = record["settings"]
    return record["names"], settings | {"metadata": dict(settings.get("metadata", ()))}


def _stated(context: Any) -> list[str | int]:
    """The parts of a context that its maker chose. A field that is left out takes its default without a word."""
    if isinstance(context, Mapping):
        return [key for key in context if isinstance(key, str | int)]
    return [name for name, _, is_stated in _fields(context) if is_stated]


def _fields(context: Any) -> Iterator[tuple[str, bool, bool]]:
    """Each field's name as a dict would give it, whether it has its default, and whether it was stated."""
    if dataclasses.is_dataclass(context) and not isinstance(context, type):
        for field in dataclasses.fields(context):
            if field.init:
                value = getattr(context, field.name, None)
                is_default = _is_default(value, field.default, field.default_factory)
                yield field.name, is_default, not is_default
    for name, info in getattr(type(context), "model_fields", {}).items():
        is_default = _is_default(getattr(context, name, None), info.default, info.default_factory)
        yield info.alias or name, is_default, name in context.model_fields_set


def _is_default(value: Any, default: Any, factory: Any) -> bool:
    """Other factories are the user's code, and may give another value each time, so they are not called."""
    if factory in (list, dict, set, tuple):
        default = factory()
    return value is default or (type(value) is type(default) and (value == default) is True)
