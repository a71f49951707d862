"""What happens when a replayed caller asks for something other than it did before: an error, or a person's choice."""

from collections.abc import Callable
from typing import Literal

from funcgraph_dist.errors import ReplayError
from funcgraph_dist.replay.history import History
from funcgraph_dist.replay.views import Views
from funcgraph_dist.storage.journal.records import Record, Spec

Choice = Literal["reuse", "rerun"]


class Mismatches:
    """Each method raises `ReplayError` unless a choice settles the matter. `values` are a call's encoded arguments."""

    def __init__(
        self, caller: str, history: History, views: Views, on_mismatch: Callable[[], Choice | None], *, is_retry: bool
    ) -> None:
        self._caller = caller
        self._history = history
        self._views = views
        self._chosen = on_mismatch
        self._is_retry = is_retry

    def _choice(self) -> Choice | None:
        """A retry is free to take another path than the try that failed."""
        return "rerun" if self._is_retry else self._chosen()

    def has_no_result(self, record: Record) -> bool:
        """Whether the call would run afresh anyway, having failed for good or never started."""
        never_started = record.state.get("status") == "cancelled" and not record.state.get("attempt")
        return never_started or self._history.gets_another_chance(record)

    def changed_arguments(self, record: Record, spec: Spec, values: list[bytes]) -> Record | None:
        """The call is where the record's was, with other arguments. Returns the record if it is to be reused."""
        choice = "rerun" if self.has_no_result(record) else self._choice()
        if choice is None:
            raise ReplayError(
                f"'{self._caller}' now calls {self._views.show(spec, values)} where it called "
                f"{self._views.show(record.spec)} before. Nothing was changed. Move whatever differs each time, such "
                "as ids, clocks and the order of sets, into a task. To go on with this run, undo the change, "
                "or resume with configurable['on_replay_mismatch'] set to 'reuse' or 'rerun'."
            )
        if choice == "rerun":
            self._history.mark_stale([record.name])
            return None
        self._history.add_alias(record.name, spec.digest)
        return record

    def spent_loan(self, spec: Spec, values: list[bytes]) -> None:
        """The call's record was lent to another branch, and cannot be taken back."""
        if self._choice() is None:
            raise ReplayError(
                f"Two branches of '{self._caller}' call {self._views.show(spec, values)}, and one was given "
                "the other's outcome. Make the two calls differ, or resume with configurable['on_replay_mismatch'] "
                "set to 'rerun'."
            )

    def may_swap(self, spec: Spec, values: list[bytes]) -> bool:
        """Several records with different outcomes could be this call's. Says whether it may take any of them."""
        choice = self._chosen()
        if choice is None:
            raise ReplayError(
                f"Several threads or asyncio tasks of '{self._caller}' call {self._views.show(spec, values)} "
                "in no repeatable order, so there is no telling which outcome is whose. Nothing was changed. Give each "
                "an argument of its own. If any of them may have any outcome, resume with "
                "configurable['on_replay_mismatch'] set to 'reuse'."
            )
        return choice == "reuse"

    def renamed(self, record: Record, spec: Spec, values: list[bytes]) -> None:
        """The call has the arguments of a record whose task is no longer declared."""
        if self._chosen() != "rerun":
            raise ReplayError(
                f"'{self._caller}' now calls {self._views.show(spec, values)}, and it called '{record.spec.task}', "
                f"which is no longer declared, with the same arguments. Nothing was changed. If that was renamed, "
                f"declare '{spec.task}' with aliases=[\"{record.spec.task}\"]. If the new call should run, resume "
                "with configurable['on_replay_mismatch'] set to 'rerun'."
            )
        self._history.mark_replaced(record.name)
