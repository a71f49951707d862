"""Taking a leg through its supersteps, and recording how it ended. Invoked and started runs share this path."""

import itertools
import logging
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from funcgraph_dist import async_bridge, codec
from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.stopping import fail_leg, stop_error
from funcgraph_dist.errors import ReplayError, RunCancelledError
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.pregel.checkpoint import Checkpoint, number_of, store_all, stored_all
from funcgraph_dist.pregel.nodes import Selected, select, unwrap
from funcgraph_dist.pregel.supersteps import Supersteps
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import ONLY_CHANNEL, Outcome, Question, pack, unpack
from funcgraph_dist.storage.journal.value import Value
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.commands import Ending
from funcgraph_dist.types import INTERRUPT, GraphOutput, Interrupt

logger = logging.getLogger("funcgraph_dist")


class Result(NamedTuple):
    value: Any
    interrupts: tuple[Interrupt, ...] = ()

    def shaped(self, version: str = "v1") -> Any:
        if version == "v2":
            return GraphOutput(self.value, self.interrupts)
        if self.interrupts:
            return {**(self.value or {}), INTERRUPT: list(self.interrupts)}
        return self.value


def interrupts_of(journal: Journal, questions: Collection[Question]) -> tuple[Interrupt, ...]:
    return tuple(
        Interrupt(
            journal.load(each.value, "the question of an interrupt"),
            each.id,
            journal.load(each.schema, "its response_schema"),
        )
        for each in questions
    )


def result_of(journal: Journal, outcome: Outcome) -> Result:
    """What a leg gave its caller, read back from its record."""
    if outcome.error:
        raise journal.load(outcome.error, f"the error of run {journal.run_id}")
    values = stored_all(outcome.values or {}, journal)
    output: Selected = values.get(ONLY_CHANNEL, values or None)
    return Result(unwrap(output), interrupts_of(journal, outcome.questions))


def restore(steps: Supersteps) -> None:
    """Carry on from the run's recorded progress. `steps.current` is the checkpoint that the run started from."""
    journal = steps.author.journal
    (progress,) = journal.get([fields.PROGRESS])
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
    author = steps.author
    try:
        try:
            begin()
            output = steps.run() if run else select(steps.current.values, steps.graph.output_channels)
        finally:
            steps.keep()
        close(author, "done", _outcome(steps, output))
        return Result(unwrap(output))
    except Paused as pause:
        if pause.is_for_sleep:
            close(author, "sleeping", Outcome())
            raise
        questions = pause.questions
    except BaseException as error:
        fail(author, error)
        raise
    try:
        return _pause(steps, questions, answered)
    except BaseException as error:
        fail(author, error)  # If the pause was recorded after all, the fence refuses this.
        raise


def _outcome(steps: Supersteps, output: Selected) -> Outcome:
    if not steps.checkpointed:
        return Outcome()
    values = {ONLY_CHANNEL: output} if isinstance(output, Value) else output or {}
    return Outcome(store_all(values, steps.author.journal))


def _pause(steps: Supersteps, questions: list[Question], answered: Collection[str]) -> Result:
    journal, channels = steps.author.journal, steps.graph.output_channels
    output = None if isinstance(channels, str) else select(steps.current.values, channels)
    refusal = next((each.refusal for each in questions if each.refusal and each.id in answered), b"")
    asked = [[Value.stored(journal, each.value), each.id, Value.stored(journal, each.schema)] for each in questions]
    shown = select(steps.current.values, steps.graph.stream_channels)
    steps.emit("interrupt", [asked, shown if isinstance(shown, dict) else None])
    outcome = _outcome(steps, output)._replace(questions=questions, error=refusal)
    close(steps.author, "paused", outcome)
    return result_of(journal, outcome)


def fail(author: Author, error: BaseException) -> None:
    """Record that the leg failed, without waiting for its open calls."""
    if not isinstance(error, Exception):
        return abandon(author, error)
    journal = author.journal
    outcome = Outcome(error=journal.stow(codec.dumps_error(error)))
    if isinstance(error, ReplayError) and (questions := _take_back_answers(journal)):
        asking = pack(outcome._replace(questions=questions))
        journal.ask(
            commands.close_run(status="paused", outcome=asking, wait_for_open_calls=False, questions=_ids(questions))
        )
    else:
        journal.ask(fail_leg(outcome.error))


def _take_back_answers(journal: Journal) -> list[Question]:
    """A `ReplayError` leaves the thread as it was: asking whatever nobody has acted on an answer to."""
    journal.flush()
    asked = Outcome.unpack(journal.get([fields.OUTCOME])[0]).questions
    used = journal.get([fields.answer_used(each.id) for each in asked])
    questions = [each for each, is_used in zip(asked, used, strict=True) if not is_used]
    for each in questions:
        journal.delete(fields.answer(each.id))
    return questions


def abandon(author: Author, cause: BaseException) -> None:
    """The caller has gone: Ctrl-C, a cancelled `ainvoke`, a closed stream. Free the thread, which stays resumable."""
    error = RunCancelledError(f"The run was stopped by {type(cause).__name__}. Invoke with None to carry on.")
    author.stop(error, withdraw=True)
    journal = author.journal
    closed = journal.partition.ask_later(fail_leg(codec.dumps_error(error)).under(journal.fence))
    # The wait is brief, since Redis may be away and the garbage collector may have called this.
    async_bridge.wait(closed, 1)


def _ids(questions: Collection[Question]) -> list[str]:
    return [each.id for each in questions]


def close(author: Author, status: Ending, outcome: Outcome) -> None:
    """Record how the leg ended. Redis refuses while calls are still open, so this waits for them."""
    journal = author.journal
    command = commands.close_run(
        status=status,
        outcome=pack(outcome),
        wait_for_open_calls=True,
        questions=_ids(outcome.questions),
        sleeps=author.sleeps,
    )
    for tries in itertools.count():
        with journal.partition.news.expect(journal.run_id) as news:
            reply = journal.ask(command)
            if reply == "closed":
                return
            if reply != "open":
                raise author.error or stop_error(reply, journal.run_id)
            if tries == 10:
                logger.warning("Run %s is waiting for calls that nobody awaits any more.", journal.run_id)
            with author.slot_given_up():
                async_bridge.wait(news, 1)
