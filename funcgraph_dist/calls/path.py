"""A caller's path: the record that each of its calls and questions has, found by replay or newly made."""

import asyncio
import hashlib
import sys

from funcgraph_dist.calls import hooks
from funcgraph_dist.calls.branches import Branches, LiveBranch, has_racers
from funcgraph_dist.calls.caller import Caller
from funcgraph_dist.calls.questions import Questions
from funcgraph_dist.errors import ReplayError
from funcgraph_dist.futures.completions import Completions
from funcgraph_dist.futures.pausing import Paused, is_pause
from funcgraph_dist.replay.history import History
from funcgraph_dist.replay.matcher import Matcher
from funcgraph_dist.replay.missed_waits import MissedWaits
from funcgraph_dist.replay.views import in_order
from funcgraph_dist.storage.blobs.payloads import bare_payload_of, protected
from funcgraph_dist.storage.journal import fields, records
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import Kind, Record, Spec
from funcgraph_dist.storage.redis import commands


class Path:
    """Its methods are called under the lock of the caller's `Completions`."""

    def __init__(
        self,
        caller: Caller,
        journal: Journal,
        length: int,
        *,
        history: History,
        matcher: Matcher,
        missed_waits: MissedWaits,
        questions: Questions,
        branches: Branches,
        completions: Completions,
    ) -> None:
        self.length = length  # The caller has this many records.
        self._caller = caller
        self._journal = journal
        self._history = history
        self._matcher = matcher
        self._missed_waits = missed_waits
        self._questions = questions
        self._branches = branches
        self._completions = completions

    def find(
        self, kind: Kind, identity: str, args: list[bytes], kwargs: dict[str, bytes]
    ) -> tuple[Spec, list[bytes], Record | None]:
        """What the caller asks for, its encoded arguments with keywords sorted, and its record unless it is new."""
        handling = sys.exception()
        self._caller.check()
        self._refuse_during_pause(handling)
        self._caller.progress()
        branch = self._branches.current()
        missed = self._missed_waits.branch_goes_on(branch.number, handling)
        if handling is not None and missed is not None:
            self._history.add_timeouts(handling, missed)
        spec = self._describe(kind, identity, args, kwargs, branch)
        values = in_order(args, kwargs)
        matcher = self._matcher
        record = self._match(spec, values, branch) if matcher.unmatched or matcher.lent else None
        if branch.number < 0:
            matcher.number(branch)
        if spec.branch < 0:
            spec = spec._replace(branch=branch.number)
        self._branches.advance(branch)
        if record:
            self._history.add_step(record.name)
        return spec, values, record

    def _refuse_during_pause(self, handling: BaseException | None) -> None:
        completions = self._completions
        # A `finally` block that a pause passes through, or has cancelled, runs again, for real, after the resume.
        if handling is not None:
            if is_pause(handling):
                completions.hand_pause()
                raise handling
            if completions.is_cancelled_by_pause(handling):
                raise handling
        if completions.is_held():
            completions.hand_pause()
            raise Paused(self._questions.pending.values())

    def _describe(
        self, kind: Kind, identity: str, args: list[bytes], kwargs: dict[str, bytes], branch: LiveBranch
    ) -> Spec:
        positional = [bare_payload_of(data) for data in args]
        named = {name: bare_payload_of(data) for name, data in kwargs.items()}
        digest = hashlib.sha256(records.pack([positional, sorted(named.items())])).digest()[: records.BARE_DIGEST]
        if (cipher := self._journal.cipher).has_keys:
            digest = records.keyed_digest(digest, cipher)
            positional = [protected(each, cipher) for each in positional]
            named = {name: protected(each, cipher) for name, each in named.items()}
        return Spec(
            kind,
            identity,
            digest,
            branch.number,
            branch.position,
            surroundings=self._caller.surroundings.id,
            args=positional,
            kwargs=named,
            extra={"place": branch.place} if branch.place and not branch.position else None,
            origin=branch.origin,
            after=self._completions.latest,
        )

    def _match(self, spec: Spec, values: list[bytes], branch: LiveBranch) -> Record | None:
        try:
            return self._matcher.match(
                spec,
                values,
                branch,
                has_new_answer=self._questions.has_new_answer,
                others_are_behind=not self._completions.is_empty(),
                starts_in_order=lambda: self._starts_in_order(branch),
            )
        except ReplayError as error:
            self._caller.halt(error)
            raise

    def _starts_in_order(self, branch: LiveBranch) -> bool:
        here = branch.runs_in()
        if branch.is_callback or here is self._caller.main:
            return True
        if isinstance(here, asyncio.Task):
            return self._completions.is_releasing() or not has_racers(here)
        return self._completions.on_own_loop()  # On the loop and in no task, it is one of the loop's callbacks.

    def extend(self, spec: Spec, values: list[bytes]) -> tuple[str, bytes]:
        """Make room for a new record. Returns its name and its content, which the ledger then writes."""
        self._go_on()
        for payload, data in zip(in_order(spec.args, spec.kwargs), values, strict=True):
            self._journal.store(payload, data)
        if hooks.describe_call:
            extra = {**(spec.extra or {}), **hooks.call_extra()}
            spec = spec._replace(extra=extra or None)
        name = self._next_name()
        self._history.add_step(name)
        return name, records.pack(spec)

    def _next_name(self) -> str:
        self.length += 1
        return fields.record(self._caller.id, self.length - 1)

    def _go_on(self) -> None:
        """The caller is acting on what it has seen, so that becomes part of its path."""
        if self._missed_waits.new:
            self._history.add_missed_waits(self._missed_waits.take_new())
        if note := self._history.take_note():
            self._journal.write(commands.append_record(name=self._next_name(), spec=records.pack(note)))
        self._questions.mark_used()

    def may_leave_past(self) -> None:
        """From here on the caller may differ from its records, and is not to be refused for that."""
        self._history.mark_stale(self._matcher.unmatched)

    def end(self, error: BaseException | None = None) -> None:
        if self._caller.retrying:  # If it took another path, a resume must not trip over the failed try's calls.
            self.may_leave_past()
        if error is not None:
            # A `TimeoutError` is taken for the caller's latest miss only if it has made no call since.
            if (missed := self._missed_waits.latest) is not None:
                self._history.add_timeouts(error, missed)
            self._history.rewind(error)
            self._missed_waits.new.clear()
        self._go_on()
