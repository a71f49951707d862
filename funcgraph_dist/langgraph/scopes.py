"""A node of LangGraph's as a caller of tasks. It gets a scope like a body's, so replay works as it does there."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import RESUME
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.runtime import get_runtime
from langgraph.types import Command, Interrupt

from funcgraph_dist import cpython
from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.function import Function
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.calls.surroundings import Surroundings
from funcgraph_dist.futures.future import SyncAsyncFuture
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.langgraph import journals, private, refusals
from funcgraph_dist.langgraph.relay import Relay
from funcgraph_dist.runs import ending
from funcgraph_dist.runs.answers import is_question_id, match_answers
from funcgraph_dist.runs.config import merge
from funcgraph_dist.runs.opening import Leg, Plan
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import Outcome, Question, pending_questions, scope_of
from funcgraph_dist.storage.key_spaces import SHARED
from funcgraph_dist.storage.redis.commands import Ending
from funcgraph_dist.types import CONF, Config


class NodePaused(Paused, GraphInterrupt):
    """A pause in a form that LangGraph knows. Its interrupts keep the ids of our questions."""

    def __init__(self, journal: Journal, questions: Sequence[Question]) -> None:
        self.questions = list(questions)
        self.args = (tuple(_interrupt(each) for each in ending.interrupts_of(journal, questions)),)


def _interrupt(ours: Any) -> Any:
    theirs: Any = Interrupt(ours.value, ours.id)
    if hasattr(theirs, "response_schema"):  # LangGraph has this from 1.3 on.
        theirs.response_schema = ours.response_schema
    return theirs


class NodeScope(Scope):
    """LangGraph calls the node, so this is opened at the node's first use of us, and `end` stands in for `run`."""

    can_unwind = False  # LangGraph could not run the node again after a long sleep.

    def __init__(
        self,
        author: Author,
        id: str,
        surroundings: Surroundings,
        config: RunnableConfig,
        replay: bool,
        *,
        retrying: bool = False,
    ) -> None:
        info = get_runtime().execution_info
        assert info
        super().__init__(author, id, info.task_id, Function(lambda: None), lambda: surroundings)
        self._writes = config["configurable"][private.SEND].__self__
        self._called: set[str] = set()
        self.name, self.replays = config["metadata"]["langgraph_node"], replay
        self.attempt, self.first_time = info.node_attempt, info.node_first_attempt_time
        self.retrying = retrying or info.node_attempt > 1
        # A sync graph may be invoked on the thread of a running loop, as in a notebook.
        self.loop = cpython.running_loop() if isinstance(config["callbacks"], AsyncCallbackManager) else None
        self.error = author.error
        author.scopes.add(self)
        past, length = self.journal.scope(id) if replay else ([], 0)
        self.open_ledger(past, length)

    def adapt_pause(self, pause: Paused) -> Paused:
        return NodePaused(self.journal, pause.questions)

    def call(self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._called.add(task.function.name)
        return super().call(task, args, kwargs)

    def end(self, raised: BaseException | None, returned: Any) -> None:
        """Wait for the calls that the node left running. Raises if it must not end as it did."""
        # An interrupt or a Command of LangGraph's own is no failure, and the node's calls go on.
        bubbling = isinstance(raised, GraphBubbleUp) and not isinstance(raised, Paused)
        try:
            refusals.check(returned)
            if name := self._future_in(returned):
                raise TypeError(
                    f"The node '{self.name}', or a tool in it, returned a future of '{name}'. Return its `.result()`, "
                    "or await it. To make a task a node or a tool, write a function that calls it."
                )
            try:
                self._conclude(None, None if bubbling else raised)
            except Paused as pause:
                if not isinstance(raised, GraphInterrupt) or not bubbling:
                    return self._pause(pause.questions, raised)
            self._record("paused" if bubbling and isinstance(raised, GraphInterrupt) else "done", [])
        except BaseException as error:
            if not isinstance(error, NodePaused):
                self._fail(error)
            if error is not raised:
                self._take_back_update()
                raise
        finally:
            self.close()

    def _take_back_update(self) -> None:
        """LangGraph has taken what the node returned by now, and would show it, or resume as if the node were done."""
        answers = [each for each in self._writes if each[0] == RESUME]
        self._writes.clear()
        self._writes.extend(answers)

    def _future_in(self, value: Any, depth: int = 6) -> str | None:
        """LangGraph would drop a future or keep it as state, and a model would get its repr as a tool's result."""
        if isinstance(value, SyncAsyncFuture):
            return value.call.name
        if isinstance(value, ToolMessage):
            text = str(value.content)
            if name := next((each for each in self._called if f"<SyncAsyncFuture of {each!r}" in text), None):
                return name
            value = [value.artifact]
        elif isinstance(value, Command):
            value = [value.update]
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        return next(filter(None, (self._future_in(each, depth - 1) for each in items)), None) if depth else None

    def _pause(self, questions: list[Question], raised: BaseException | None) -> None:
        pause = NodePaused(self.journal, questions)
        self._record("paused", questions)
        if not isinstance(raised, NodePaused):  # The node never waited for the call, or swallowed its pause.
            raise pause
        raised.args = pause.args  # It had only the questions of the first call that the node waited for.

    def _record(self, status: Ending, questions: list[Question]) -> None:
        raise NotImplementedError

    def _fail(self, error: BaseException) -> None:
        self.give_up_queued()


def _shared(config: RunnableConfig) -> Config:
    """The part of a node's config that its calls get."""
    shared = merge({key: value for key, value in config.items() if key not in ("callbacks", "run_id")})
    return shared | {part: private.unplaced(shared[part]) for part in (CONF, "metadata")}


class InnerNodeScope(NodeScope):
    """A node of a graph that a task or a body invoked. It is part of that function's run."""

    def __init__(self, config: RunnableConfig) -> None:
        self._graph = graph = config["configurable"][private.INNER]
        caller, id = graph.caller, scope_of(f"{graph.name}/{config['configurable'][private.TASK_ID]}")
        runtime, outer, shared = get_runtime(), caller.surroundings, _shared(config)
        replay = graph.resuming or bool(runtime.execution_info and runtime.execution_info.node_attempt > 1)
        if replay:
            caller.journal.flush()  # It reads what its earlier attempt wrote.
        shared[CONF].pop("thread_id", None)  # The graph was given one even if the run has none.
        # As under a nested entrypoint, calls get this graph's surroundings, and not the outer one's policies.
        surroundings = dataclasses.replace(
            outer,
            id=id,
            config=merge(outer.config, shared),
            context=runtime.context,
            store=outer.store if runtime.store is None else runtime.store,
            retry_policy=(),
            cache_policy=None,
            published=False,
            sealed=b"",
            digests=None,
        )
        super().__init__(caller.author, id, surroundings, config, replay, retrying=caller.retrying)

    def _record(self, status: Ending, questions: list[Question]) -> None:
        self._graph.questions.update((each.id, each) for each in questions)


class _NodeLeg(Leg):
    relay: Relay


class RootNodeScope(NodeScope):
    """Any other node. It coordinates a run of its own, of which each execution of the node is a leg."""

    def __init__(self, config: RunnableConfig) -> None:
        conf, runtime, name = config["configurable"], get_runtime(), config["metadata"]["langgraph_node"]
        ttl = conf.get(
            "journal_ttl", journals.IN_MEMORY_TTL if type(conf.get(private.CHECKPOINTER)) is InMemorySaver else None
        )
        thread = (
            journals.thread(conf["thread_id"], conf[private.TASK_ID], ttl) if conf.get(private.CHECKPOINTER) else None
        )
        run = thread.latest_run() if thread else None
        plan = Plan()
        if run:
            pending = pending_questions(run)
            plan = Plan(run["id"], answers=_answers(conf, name, pending))
            plan.unanswered = [id for id in pending if id not in plan.answers]
        self._answered = plan.answers
        self._writer: Callable[[Any], None] = runtime.stream_writer
        leg = _NodeLeg(thread, plan)
        self._relay = leg.relay = relay = Relay(leg, config, self._writer)
        try:
            surroundings = Surroundings(
                id=scope_of("node"),
                author="",
                ns=(),
                node=name,
                step=config["metadata"]["langgraph_step"],
                checkpoint_id=runtime.execution_info.checkpoint_id if runtime.execution_info else "",
                checkpointed=thread is not None,
                cache_space=SHARED,
                config=_shared(config),
                context=runtime.context,
                previous=None,
                store=runtime.store,
                log=relay.log,
                tokens=relay.wants_tokens,
                retry_policy=(),
                cache_policy=None,
            )
            leg.open(flow=f"langgraph:{name}", is_async=False, logs_events=False, relays_chunks=True)
            super().__init__(leg, surroundings.id, surroundings, config, run is not None)
        except BaseException:
            relay.close()
            leg.close()
            raise

    def write(self, chunk: Any, mode: str = "custom") -> None:
        self._writer(chunk)

    def _record(self, status: Ending, questions: list[Question]) -> None:
        ending.close(self.author, status, Outcome(questions=questions))
        for each in questions:
            # The question stays asked, and whoever answered gets the error.
            if each.refusal and each.id in self._answered:
                raise self.journal.load(each.refusal, "the error of an answer")

    def _fail(self, error: BaseException) -> None:
        super()._fail(error)
        ending.fail(self.author, error)

    def close(self) -> None:
        super().close()
        self._relay.close()
        self.author.close()


def _answers(conf: dict[str, Any], node: str, pending: list[str]) -> dict[str, bytes]:
    """What this invocation of the graph brings for the questions that the node paused on.

    LangGraph's `interrupt()` matches answers by position, which would change as calls finish and stop asking.
    """
    given = conf.get(private.ANSWER)
    if given is None or not pending:
        return {}
    answers = match_answers(given, pending, f"The node '{node}'")
    # An id that is unknown here may be that of another node's question, but any other key is a mistake.
    if mistakes := [key for key in answers.unknown if not is_question_id(key)]:
        raise ValueError(
            f"The answers for the node '{node}' are given by id, but {mistakes[0]!r} is not one. "
            "Pass Command(resume={interrupt.id: answer, ...})."
        )
    # Taking an answer without an id from LangGraph keeps it from answering a later interrupt as well.
    if not answers.has_ids and conf[private.SCRATCHPAD].get_null_resume(True) is None:
        return {}
    return answers.encoded()
