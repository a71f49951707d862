"""What a cached call reads of its surroundings: the context, `previous`, and each entry of the config.

Its result is reused only for callers whose surroundings are equal in those. Redis compares them by digest.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from funcgraph_dist import codec, cpython
from funcgraph_dist.calls import secrets
from funcgraph_dist.calls.secrets import Guarded, Unavailable
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import pack
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.types import CONF, Config, Deferred, is_users_key

CONTEXT, PREVIOUS, METADATA = "context", "previous", "metadata"

# These modules only hand a config on, or put it in traces. What they read has no bearing on a result.
_PLUMBING = (
    *("funcgraph_dist.calls", "funcgraph_dist.pregel", "funcgraph_dist.runs", "funcgraph_dist.langgraph"),
    *("langchain_core.runnables.config", "langchain_core.callbacks", "langchain_core.tracers"),
    "langchain_core.language_models",
    *("langgraph._internal", "langgraph.pregel", "langgraph.runtime", "langgraph.prebuilt.tool_node"),
)


def name_of(part: str, key: object) -> str:
    """The name of one entry of the config. It is a digest, since a key may be any text."""
    part = CONF if key == "thread_id" else part  # The engine copies that one into the metadata.
    return hashlib.sha256(f"{part} {key!r}".encode(errors="surrogatepass")).hexdigest()[:12]


THREAD = name_of(CONF, "thread_id")


def digests(sealed: bytes, previous: bytes | None, salt: str = "") -> dict[str, str]:
    """The digest of each part of the surroundings, by its name.

    A client, or anything else that cannot be encoded, cannot be compared either. A worker never sees it, but code in
    this process does, so for that the `salt` makes it unlike any other.
    """

    def digest(*flats: list[Any]) -> str:
        unlike = "" if all(map(secrets.is_whole, flats)) else salt
        return hashlib.sha256(pack([flats, unlike])).hexdigest()[:32]

    parts, context = secrets.split(sealed)
    found = {CONTEXT: digest(context)} if context else {}
    if previous:
        found[PREVIOUS] = hashlib.sha256(previous).hexdigest()[:32]
    for part, entries in parts.items():
        named = {name_of(part, key): digest(flat) for key, flat in entries.items()}
        found |= named
        if own := sorted(name_of(part, key) for key in entries if is_users_key(key)):
            found[part] = hashlib.sha256(pack([(name, named[name]) for name in own])).hexdigest()[:32]
    return found


class Reads:
    """What one attempt, or a leg's body, has read."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._noted: set[str] = set()

    def add(self, names: Iterable[str]) -> None:
        if new := set(names) - self._noted:
            # The write comes first, so that no other thread can skip it and then report a result ahead of it.
            self._journal.write(commands.note_reads(names=new))
            self._noted |= new

    def on_use(self, name: str, read: Callable[[], Any]) -> Deferred:
        """A field of a `Runtime` that is noted when it is used."""

        def noting() -> Any:
            self.add([name])
            return read()

        return Deferred(noting)

    def add_for_caller(self, *names: str) -> None:
        """For a method that user code may have called. It counts unless that method's caller is plumbing."""
        reader = cpython.frame_above(2)
        while reader.f_back and reader.f_globals.get("__name__") == "dataclasses":  # `replace(runtime)` does this.
            reader = reader.f_back
        if not reader.f_globals.get("__name__", "").startswith(_PLUMBING):
            self.add(names)

    def watch(self, config: Config) -> Config:
        for part in (CONF, METADATA):
            if isinstance(entries := config.get(part), dict) and not isinstance(entries, Watched):
                config[part] = Watched.of(entries, part, self)
        return config


def _reading_one(method: Any) -> Any:
    def read(self: "Watched", key: Any, *default: Any) -> Any:
        self.reads.add_for_caller(name_of(self.part, key))
        value = method(self, key, *default)
        return value.fail() if self.is_guarded and isinstance(value, Unavailable) else value

    return read


def _reading_all(method: Any) -> Any:
    def read(self: "Watched", *others: Any) -> Any:
        self.reads.add_for_caller(self.part, THREAD)
        return method(self, *others)

    return read


class Watched(dict[Any, Any]):
    """The `configurable` or `metadata` of a config, noting what is read. Asking for an absent key is a read too."""

    part: str
    reads: Reads
    is_guarded: bool

    @classmethod
    def of(cls, entries: Mapping[Any, Any], part: str, reads: Reads) -> Self:
        watched = cls(entries.items())
        watched.part, watched.reads, watched.is_guarded = part, reads, isinstance(entries, Guarded)
        return watched

    def copy(self) -> Self:
        copied = self.of(self, self.part, self.reads)
        copied.is_guarded = self.is_guarded
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        self.reads.add([self.part, THREAD])
        return dict, (list(self.items()),)

    __getitem__, get, pop = map(_reading_one, (dict.__getitem__, dict.get, dict.pop))
    __contains__, setdefault = map(_reading_one, (dict.__contains__, dict.setdefault))
    __iter__, keys, values, items = map(_reading_all, (dict.__iter__, dict.keys, dict.values, dict.items))
    __eq__, __ne__, __repr__ = map(_reading_all, (dict.__eq__, dict.__ne__, dict.__repr__))
    __or__, __ror__, __reversed__ = map(_reading_all, (dict.__or__, dict.__ror__, dict.__reversed__))


codec.encode_as_dict(Watched)
