"""A caller's path: the record that each of its calls and questions has, found by replay or newly made."""

import hashlib
import sys
from dataclasses import astuple
from typing import TYPE_CHECKING

from funcgraph_dist.calls import hooks, pausing
from funcgraph_dist.calls.branches import Branches
from funcgraph_dist.calls.completions import Completions
from funcgraph_dist.calls.notes import Notes
from funcgraph_dist.calls.questions import Questions
from funcgraph_dist.calls.replay import Replay
from funcgraph_dist.errors import ReplayError
from funcgraph_dist.storage import records
from funcgraph_dist.storage.journal import payload_of
from funcgraph_dist.storage.records import Kind, Record, Spec

if TYPE_CHECKING:
    from funcgraph_dist.calls.ledger import Ledger


class Path:
    """Its methods are called under the lock of the caller's `Completions`."""

    def __init__(self, ledger: "Ledger", past: list[Record], length: int) -> None:
        self._scope = scope = ledger.scope
        self._journal = scope.journal
        self.length = length
        self.notes = Notes(past)
        self.replay = Replay(scope, past, self.notes)
        self.questions = Questions(scope.journal, past)
        self.completions = Completions(ledger, scope.loop, self.notes.barriers)
        self.branches = Branches()

    def find(
        self, kind: Kind, identity: str, args: list[bytes], kwargs: dict[str, bytes]
    ) -> tuple[Spec, list[bytes], Record | None]:
        """What the caller asks for, its encoded arguments with keywords sorted, and its record unless it is new."""
        scope, completions, replay = self._scope, self.completions, self.replay
        scope.check()
        if (handling := sys.exception()) is not None:
            # A `finally` block that a pause passes through runs again, for real, after the resume.
            if pausing.is_pause(handling):
                raise handling
            self._blame_miss(handling)
        completions.missed = None
        scope.progress()
        payloads = [payload_of(data) for data in args]
        named = {name: payload_of(data) for name, data in kwargs.items()}
        digest = hashlib.sha256(records.pack([payloads, sorted(named.items())])).digest()[:16]
        values = [*args, *(kwargs[name] for name in sorted(kwargs))] if kwargs else args
        branch = self.branches.current()
        where = branch.number, branch.position, scope.function.code_digest, scope.frame.id
        spec = Spec(kind, identity, digest, *where, payloads, named, origin=branch.origin, after=completions.latest)
        record = None
        if replay.unmatched or replay.lent:
            ahead = self.questions.has_news and scope.loop is not None and not completions.is_empty()
            try:
                record = replay.match(spec, values, branch, ahead=ahead)
            except ReplayError as error:
                scope.abort(error, withdraw=False, noticed=True)
                raise
        if branch.number < 0:
            replay.number(branch)
        if spec.branch < 0:
            spec = spec._replace(branch=branch.number)
        branch.position += 1
        if record:
            self.notes.add_step(record.name)
        return spec, values, record

    def extend(self, spec: Spec, values: list[bytes]) -> tuple[str, bytes]:
        """Make room for a new record. Returns its name and its content, for the caller of this to write."""
        self.go_on()
        payloads = [*spec.args, *(spec.kwargs[name] for name in sorted(spec.kwargs))] if spec.kwargs else spec.args
        for payload, data in zip(payloads, values, strict=True):
            self._journal.store(payload, data)
        if hooks.describe_call:
            spec = spec._replace(extra=hooks.call_extra())
        self.notes.add_step(name := self._next_name())
        return name, records.pack(spec)

    def _next_name(self) -> str:
        self.length += 1
        return f"{self._scope.id}.{self.length - 1}"

    def _blame_miss(self, error: BaseException) -> None:
        """A `TimeoutError` is taken for the caller's latest miss only if it has made no call since."""
        if self.completions.missed is not None:
            for each in pausing.chain(error):
                if isinstance(each, TimeoutError):
                    self.notes.add_timeout(each, self.completions.missed)

    def go_on(self) -> None:
        """The caller is acting on what it has seen, so that becomes part of its path."""
        note, barriers = self.notes.next, self.completions.new_barriers
        if barriers:
            note["barriers"] = [astuple(barrier) for barrier in barriers]
            barriers.clear()
        if note:
            self._journal.write("append", self._next_name(), records.pack(Spec("note", "", extra=note)))
            note.clear()
        self.questions.mark_used()

    def end(self, error: BaseException | None = None) -> None:
        if self._scope.retrying:
            self.replay.retire_unmatched()
        if error is not None:
            self._blame_miss(error)
            self.notes.rewind(error)
            self.completions.new_barriers.clear()
        self.go_on()
