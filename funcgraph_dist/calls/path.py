"""A caller's path: the record that each of its calls and questions has, found by replay or newly made."""

import asyncio
import hashlib
import sys
from typing import TYPE_CHECKING

from funcgraph_dist.calls import hooks
from funcgraph_dist.calls.branches import Branch, Branches, has_racers
from funcgraph_dist.calls.questions import Questions
from funcgraph_dist.errors import ReplayError
from funcgraph_dist.futures import pausing
from funcgraph_dist.futures.completions import Completions
from funcgraph_dist.replay.history import Notes
from funcgraph_dist.replay.matcher import Replay
from funcgraph_dist.replay.missed_waits import Barriers
from funcgraph_dist.storage.blobs.payloads import payload_of
from funcgraph_dist.storage.journal import records
from funcgraph_dist.storage.journal.records import Kind, Record, Spec
from funcgraph_dist.storage.redis import commands

if TYPE_CHECKING:
    from funcgraph_dist.calls.ledger import Ledger


class Path:
    """Its methods are called under the lock of the caller's `Completions`."""

    def __init__(self, ledger: "Ledger", past: list[Record], length: int) -> None:
        self._scope = scope = ledger.scope
        self._journal = scope.journal
        self.length = length
        self.notes = Notes(past)
        self.questions = Questions(scope.journal, past)
        self.replay = Replay(scope, past, self.notes, self.questions)
        self._barriers = Barriers(self.notes.barriers)
        self.completions = Completions(ledger, scope.loop, self._barriers)
        self.branches = Branches()

    def find(
        self, kind: Kind, identity: str, args: list[bytes], kwargs: dict[str, bytes]
    ) -> tuple[Spec, list[bytes], Record | None]:
        """What the caller asks for, its encoded arguments with keywords sorted, and its record unless it is new."""
        scope, completions, replay = self._scope, self.completions, self.replay
        scope.check()
        # A `finally` block that a pause passes through, or has cancelled, runs again, for real, after the resume.
        if (handling := sys.exception()) is not None and (
            pausing.is_pause(handling) or (completions.unwinding and isinstance(handling, asyncio.CancelledError))
        ):
            if pausing.is_pause(handling):
                completions.hand_pause()
            raise handling
        if completions.holds.applies():
            completions.hand_pause()
            raise pausing.Paused(self.questions.pending.values())
        scope.progress()
        payloads = [payload_of(data) for data in args]
        named = {name: payload_of(data) for name, data in kwargs.items()}
        digest = hashlib.sha256(records.pack([payloads, sorted(named.items())])).digest()[:16]
        values = [*args, *(kwargs[name] for name in sorted(kwargs))] if kwargs else args
        branch = self.branches.current()
        if self._barriers.doubts:
            self._barriers.confirm(branch.number)
        if self._barriers.new and (handling is None or isinstance(handling, TimeoutError)):
            self._barriers.detach(branch.number)
        if handling is not None:
            self._blame_miss(handling)
        self._barriers.missed = None
        where = branch.number, branch.position, b"", scope.surroundings.id
        spec = Spec(kind, identity, digest, *where, payloads, named, origin=branch.origin, after=completions.latest)
        if branch.place and not branch.position:
            spec = spec._replace(extra={"place": branch.place})
        record = None
        if replay.unmatched or replay.lent:
            news = self.questions.has_news and scope.loop is not None
            try:
                behind, in_order = not completions.is_empty(), lambda: self._starts_in_order(branch)
                record = replay.match(spec, values, branch, news=news, behind=behind, in_order=in_order)
            except ReplayError as error:
                scope.abort(error, withdraw=False, noticed=True)
                raise
        if branch.number < 0:
            replay.number(branch)
        if spec.branch < 0:
            spec = spec._replace(branch=branch.number)
        self.branches.advance(branch)
        if record:
            self.notes.add_step(record.name)
        return spec, values, record

    def _starts_in_order(self, branch: Branch) -> bool:
        owner, completions = branch.owner(), self.completions
        if branch.is_callback or owner is self._scope.main:
            return True
        if isinstance(owner, asyncio.Task):
            return completions.is_releasing() or not has_racers(owner)
        return completions.on_own_loop()  # a callback there

    def extend(self, spec: Spec, values: list[bytes]) -> tuple[str, bytes]:
        """Make room for a new record. Returns its name and its content, for the caller of this to write."""
        self.go_on()
        payloads = [*spec.args, *(spec.kwargs[name] for name in sorted(spec.kwargs))] if spec.kwargs else spec.args
        for payload, data in zip(payloads, values, strict=True):
            self._journal.store(payload, data)
        if hooks.describe_call:
            spec = spec._replace(extra={**(spec.extra or {}), **hooks.call_extra()} or None)
        self.notes.add_step(name := self._next_name())
        return name, records.pack(spec)

    def _next_name(self) -> str:
        self.length += 1
        return f"{self._scope.id}.{self.length - 1}"

    def _blame_miss(self, error: BaseException) -> None:
        """A `TimeoutError` is taken for the caller's latest miss only if it has made no call since."""
        if self._barriers.missed is not None:
            for each in pausing.chain(error):
                if isinstance(each, TimeoutError):
                    self.notes.add_timeout(each, self._barriers.missed)

    def go_on(self) -> None:
        """The caller is acting on what it has seen, so that becomes part of its path."""
        note = self.notes.next
        if self._barriers.new:
            note["barriers"] = self._barriers.take_new()
        if note:
            self._journal.write(
                commands.append_record(name=self._next_name(), spec=records.pack(Spec("note", "", extra=note)))
            )
            note.clear()
        self.questions.mark_used()

    def end(self, error: BaseException | None = None) -> None:
        if self._scope.retrying:  # if it took another path, a resume must not trip over the failed try's calls
            self.notes.mark_stale(self.replay.unmatched)
        if error is not None:
            self._blame_miss(error)
            self.notes.rewind(error)
            self._barriers.new.clear()
        self.go_on()
