"""The signal that unwinds a caller which has to wait for an answer."""

from collections.abc import Iterable

from funcgraph_dist.storage.journal.records import Question


class Paused(BaseException):
    """Not an `Exception`, so that `except Exception` around `interrupt()` cannot swallow the pause.

    Without questions it means that a started run is giving up its worker for a long sleep.
    """

    def __init__(self, questions: Iterable[Question] = ()) -> None:
        super().__init__("The run is pausing. Let this propagate.")
        self.questions = list(questions)

    @property
    def is_for_sleep(self) -> bool:
        return not self.questions


def without_pauses(error: BaseException | None) -> BaseException | None:
    """What is left of the error once pauses are taken out; a TaskGroup wraps them."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(Paused)[1]
    return None if isinstance(error, Paused) else error


def is_pause(error: BaseException | None) -> bool:
    return error is not None and without_pauses(error) is None
