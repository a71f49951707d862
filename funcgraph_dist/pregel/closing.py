"""Taking a leg through its supersteps, and recording how it ended. A coordinator and a worker share this path."""

import itertools
import logging
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from funcgraph_dist import codec, waiting
from funcgraph_dist.calls.holder import Holder, close_as_failed, stop_error
from funcgraph_dist.calls.pausing import Paused
from funcgraph_dist.errors import ReplayError, RunCancelledError
from funcgraph_dist.pregel.checkpoint import Checkpoint, number_of, store_all, stored_all
from funcgraph_dist.pregel.nodes import select, unwrap
from funcgraph_dist.pregel.supersteps import Supersteps
from funcgraph_dist.storage.events import News
from funcgraph_dist.storage.journal import Journal
from funcgraph_dist.storage.records import Outcome, Question, pack, unpack
from funcgraph_dist.storage.value import Value
from funcgraph_dist.types import INTERRUPT, GraphOutput, Interrupt

logger = logging.getLogger("funcgraph_dist")
_ONLY = ""  # in an `Outcome`, the name of an output that is one channel and not a dict of them


class Result(NamedTuple):
    value: Any
    interrupts: tuple[Interrupt, ...] = ()

    def shaped(self, version: str = "v1") -> Any:
        if version == "v2":
            return GraphOutput(self.value, self.interrupts)
        return {**(self.value or {}), INTERRUPT: list(self.interrupts)} if self.interrupts else self.value


def interrupts_of(journal: Journal, questions: Collection[Question]) -> tuple[Interrupt, ...]:
    return tuple(
        Interrupt(journal.load(each.value, "the question of an interrupt"), each.id, codec.loads(each.schema))
        for each in questions
    )


def result_of(journal: Journal, outcome: Outcome) -> Result:
    """What a leg gave its caller, read back from its record."""
    if outcome.error:
        raise journal.load(outcome.error, f"the error of run {journal.run_id}")
    values = stored_all(outcome.values or {}, journal)
    return Result(unwrap(values.get(_ONLY, values or None)), interrupts_of(journal, outcome.questions))


def restore(steps: Supersteps) -> None:
    """Carry on from the run's recorded progress. `steps.current` is the checkpoint that the run started from."""
    journal = steps.holder.journal
    (progress,) = journal.get(["progress"])
    if progress is None:
        raise stop_error("gone", journal.run_id)
    kind, data = unpack(progress)
    steps.replay = True
    if kind == "checkpoint":
        steps.current = Checkpoint.unpack(journal, data)
        steps.kept = number_of(steps.current.id) < steps.count
    else:
        steps.enter(None if data is None else stored_all(data, journal), kind)


def drive(steps: Supersteps, begin: Callable[[], None], answered: Collection[str] = (), *, run: bool = True) -> Result:
    """Call `begin`, run the graph and close the leg, however that goes. Raises `Paused` only for a long sleep."""
    holder = steps.holder
    try:
        try:
            begin()
            output = steps.run() if run else select(steps.current.values, steps.graph.output_channels)
        finally:
            steps.keep()
        close(holder, "done", _outcome(steps, output))
        return Result(unwrap(output))
    except Paused as pause:
        if not pause.questions:
            close(holder, "sleeping", Outcome())
            raise
        questions = pause.questions
    except BaseException as error:
        fail(holder, error)
        raise
    try:
        return _pause(steps, questions, answered)
    except BaseException as error:
        fail(holder, error)  # refused by the fence if the pause was recorded
        raise


def _outcome(steps: Supersteps, output: Any) -> Outcome:
    values = output if isinstance(output, dict) else {_ONLY: output} if output else {}
    return Outcome(store_all(values, steps.holder.journal)) if steps.checkpointed else Outcome()


def _pause(steps: Supersteps, questions: list[Question], answered: Collection[str]) -> Result:
    journal, channels = steps.holder.journal, steps.graph.output_channels
    output = None if isinstance(channels, str) else select(steps.current.values, channels)
    refusal = next((each.refusal for each in questions if each.refusal and each.id in answered), b"")
    asked = [[Value.stored(journal, each.value), each.id, Value.stored(journal, each.schema)] for each in questions]
    shown = select(steps.current.values, steps.graph.stream_channels)
    steps.emit("interrupt", [asked, shown if isinstance(shown, dict) else None])
    outcome = _outcome(steps, output)._replace(questions=questions, error=refusal)
    close(steps.holder, "paused", outcome)
    return result_of(journal, outcome)


def fail(holder: Holder, error: BaseException) -> None:
    if not isinstance(error, Exception):
        return abandon(holder, error)
    journal = holder.journal
    outcome = Outcome(error=journal.stow(codec.dumps_error(error)))
    if isinstance(error, ReplayError) and (questions := _take_back_answers(journal)):
        journal.request("close_run", "paused", pack(outcome._replace(questions=questions)), _ids(questions), -1)
    else:
        journal.link.request(close_as_failed(journal.fence, outcome.error))


def _take_back_answers(journal: Journal) -> list[Question]:
    """A `ReplayError` leaves the thread as it was: asking whatever nobody has acted on an answer to."""
    journal.link.request()
    asked = Outcome.unpack(journal.get(["outcome"])[0]).questions
    used = journal.get([f"{each.id}:used" for each in asked])
    questions = [each for each, is_used in zip(asked, used, strict=True) if not is_used]
    for each in questions:
        journal.write("put", f"{each.id}:answer", "")
    return questions


def abandon(holder: Holder, cause: BaseException) -> None:
    """The caller has gone: Ctrl-C, a cancelled `ainvoke`, a closed stream. Free the thread, which stays resumable."""
    error = RunCancelledError(f"The run was stopped by {type(cause).__name__}. Invoke with None to carry on.")
    holder.stop(error, withdraw=True)
    journal = holder.journal
    closed = journal.link.outbox.request(close_as_failed(journal.fence, codec.dumps_error(error)))
    waiting.wait(closed, 1)  # briefly: Redis may be away, and the garbage collector may have called this


def _ids(questions: Collection[Question]) -> str:
    return " ".join(each.id for each in questions)


def close(holder: Holder, status: str, outcome: Outcome) -> None:
    journal = holder.journal
    for tries in itertools.count():
        with journal.link.part(News).expect(journal.run_id) as news:
            (word,) = journal.request("close_run", status, pack(outcome), _ids(outcome.questions), holder.sleeps)
            if word == b"closed":
                return
            if word != b"open":
                raise holder.error or stop_error(word.decode(), journal.run_id)
            if tries == 10:
                logger.warning("Run %s is waiting for calls that nobody awaits any more.", journal.run_id)
            with holder.vacated():
                waiting.wait(news, 1)
