"""What replay knows of one branch of a caller: one of its asyncio tasks, threads or callbacks."""

from dataclasses import dataclass

from funcgraph_dist.storage.journal.records import Spec

# Records are looked up by who may own them: ("branch", its number), or, for a branch that has no number yet,
# ("origin", its origin) or ("place <its place>", its origin).
OwnerKey = tuple[str, int]


@dataclass(slots=True, kw_only=True)
class Branch:
    # This is the number of the nearest branch above it that had made a call, or -1.
    origin: int = -1
    # This says how far its origin had got when it started, and which callback or batch item it is.
    place: str = ""
    # It has no number until its first call, when it takes that of the record that it matches, or a new one.
    number: int = -1
    # This counts the calls that it has made.
    position: int = 0
    # Replay is sure which of the recorded branches this is.
    known: bool = False

    @property
    def key(self) -> OwnerKey:
        return ("origin", self.origin) if self.number < 0 else ("branch", self.number)

    @property
    def keys(self) -> list[OwnerKey]:
        """The keys that its records may be under, the most exact first."""
        return [(f"place {self.place}", self.origin), self.key] if self.number < 0 else [self.key]


def owners_of(spec: Spec) -> tuple[OwnerKey, ...]:
    """Who may own a record: its branch and, if it is that branch's first, any that starts from the same origin."""
    own = ("branch", spec.branch)
    if spec.position:
        return (own,)
    return own, ("origin", spec.origin), (f"place {place_of(spec)}", spec.origin)


def place_of(first: Spec) -> str:
    """The place of a branch, from the record of its first call."""
    place: str = (first.extra or {}).get("place", "")
    return place
