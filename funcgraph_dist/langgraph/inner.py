"""A compiled graph that a task or a body invokes. It runs as a subgraph would, with its checkpoints in our journal."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import INTERRUPT, RESUME
from langgraph.errors import GraphInterrupt
from langgraph.pregel import Pregel
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.types import Command

from funcgraph_dist import codec
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.langgraph import private
from funcgraph_dist.langgraph.saver import RedisCheckpointSaver
from funcgraph_dist.storage.blobs.payloads import encode
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.journal.journal import Journal
from funcgraph_dist.storage.journal.records import Question, question_id
from funcgraph_dist.types import CONF, CONFIG_KEY_CALL

_PAGE = 100


class _JournalSaver(InMemorySaver):
    """Journals each write as "<name>:graph:<n>". So the fence guards them, and they go when the thread does."""

    def __init__(self, journal: Journal, name: str) -> None:
        super().__init__(serde=RedisCheckpointSaver().serde)
        self.askers: dict[str, tuple[str, str]] = {}  # This maps an interrupt's id to its namespace and its task's id.
        self.answered: dict[str, int] = {}  # This counts the answers that each task has taken.
        self._journal = journal
        self._prefix = f"{name}:graph:"
        self._numbers = itertools.count()
        self._lock = threading.Lock()  # A gap in the numbers would hide every later write.

    def restore(self) -> int:
        count = 0
        while count % _PAGE == 0:
            page = self._journal.get([f"{self._prefix}{n}" for n in range(count, count + _PAGE)])
            for payload in filter(None, page):
                self._apply(*self._journal.load(payload, "a checkpoint of a graph"))
                count += 1
            if page[0] is None:
                break
        self._numbers = itertools.count(count)
        return count

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, versions: ChannelVersions
    ) -> RunnableConfig:
        changed = {name: value for name, value in checkpoint["channel_values"].items() if name in versions}
        saved: RunnableConfig = self._save("put", config, {**checkpoint, "channel_values": changed}, metadata, versions)
        return saved

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._save("put_writes", config, list(writes), task_id, task_path)

    def _save(self, method: str, config: RunnableConfig, *args: Any) -> Any:
        place = {key: config["configurable"].get(key) for key in ("thread_id", "checkpoint_ns", "checkpoint_id")}
        data = encode([method, place, *args], "the state of a graph")
        with self._lock:
            self._journal.put(f"{self._prefix}{next(self._numbers)}", self._journal.stow(data))
            return self._apply(method, place, *args)

    def _apply(self, method: str, place: dict[str, Any], *args: Any) -> Any:
        if method == "put":
            return super().put({"configurable": place}, *args)
        writes, asker = args[0], (place["checkpoint_ns"], args[1])
        for channel, value in writes:
            if channel == RESUME and isinstance(value, list):
                self.answered[asker[1]] = len(value)
            elif channel == INTERRUPT:
                for each in value:  # A subgraph's parents save its interrupts too, under shorter namespaces.
                    self.askers[each.id] = max(asker, self.askers.get(each.id, asker))
        return super().put_writes({"configurable": place}, *args)


class InnerGraph:
    def __init__(self, graph: Pregel[Any], input: Any, config: RunnableConfig, caller: Scope) -> None:
        if isinstance(input, Command) and input.resume is not None:
            raise RuntimeError(
                f"The graph '{graph.name}' runs inside '{caller.name}', so it is resumed with its caller. "
                "Resume the outer run, or give the graph a checkpointer and a thread_id of its own."
            )
        self.caller = caller
        self.questions: dict[str, Question] = {}  # Calls of its nodes have asked these.
        self._graph_name = graph.name
        self._journal = journal = caller.journal
        checkpointed = caller.surroundings.checkpointed
        try:
            data = encode(input, f"the input of '{graph.name}'")
        except SerializationError:
            if checkpointed:
                raise
            data = codec.dumps(None)
        # LangGraph gives messages random ids in place. A replay would skip that, and then not match what followed.
        self.input = codec.loads(data) if checkpointed else input
        self.name, _, record = caller.ledger.enter("nested", f"langgraph:{graph.name}", data)
        self._saver = saver = _JournalSaver(journal, self.name)
        self.resuming = record is not None
        restored = self.resuming and saver.restore() > 0
        asked = {id: self._question_id(id) for id in saver.askers}
        answers = zip(asked, journal.get([fields.answer(id) for id in asked.values()]), strict=True)
        resume = {id: journal.load(answer, "the answer to an interrupt") for id, answer in answers if answer}
        self._given = {id: asked[id] for id in resume}
        store = caller.surroundings.store if graph.store is None else graph.store
        store = store if isinstance(store, BaseStore) else None  # LangGraph would trip over a stand-in for a store.
        self.config: RunnableConfig = {
            **config,
            "configurable": {
                **private.unplaced({**caller.surroundings.config[CONF], **_own_entries(graph, config)}),
                "thread_id": caller.surroundings.thread_id or journal.run_id,
                "checkpoint_ns": "",
                private.INNER: self,
                private.TASK_ID: caller.task_id,
                private.CHECKPOINTER: saver if checkpointed else None,
                private.RESUMING: restored,
                private.RESUME_MAP: resume,
                private.SCRATCHPAD: None,
                private.STREAM: StreamProtocol(lambda chunk: None, set()),
                private.RUNTIME: Runtime(context=caller.surroundings.context, store=store, stream_writer=caller.write),
            },
        }

    def _question_id(self, interrupt_id: str) -> str:
        """It changes once the node has taken the answer, in the same write, so no answer is given twice."""
        _, task_id = self._saver.askers.get(interrupt_id, ("", ""))
        return question_id(self._journal.run_id, f"{self.name}:{interrupt_id}:{self._saver.answered.get(task_id, 0)}")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turns the graph's interrupts into a pause of its caller."""
        try:
            yield
        except GraphInterrupt as interrupted:
            if not self._saver.askers or not interrupted.args[0]:
                raise RuntimeError(
                    f"The graph '{self._graph_name}' paused inside '{self.caller.name}', where it cannot be resumed. "
                    "That needs a checkpointer on the outer run, and interrupt() in place of interrupt_before or "
                    "interrupt_after."
                ) from None
            pause = Paused(self.questions.get(each.id) or self._question(each) for each in interrupted.args[0])
            self.caller.ledger.pause(pause)
            self.caller.ledger.hand_pause()
            raise pause from None
        except ValueError:  # An answer that failed its response_schema would fail every resume, so ask again.
            for interrupt_id, id in self._given.items():
                if self._question_id(interrupt_id) == id:
                    self._journal.delete(fields.answer(id))
            raise
        finally:
            for interrupt_id, id in self._given.items():
                if self._question_id(interrupt_id) != id:
                    self._journal.put(fields.answer_used(id), 1)

    def _question(self, interrupt: Any) -> Question:
        value = self._journal.stow(encode(interrupt.value, f"a question of '{self._graph_name}'"))
        schema = self._journal.cipher.seal(codec.dumps(getattr(interrupt, "response_schema", None)))
        return Question(self._question_id(interrupt.id), value, schema)


def _own_entries(graph: Pregel[Any], config: RunnableConfig) -> dict[str, Any]:
    return {**(graph.config or {}).get("configurable", {}), **config.get("configurable", {})}


def is_inner(graph: Pregel[Any], config: RunnableConfig, caller: Scope) -> bool:
    """With its own checkpointer and a thread_id, a graph runs as anywhere, unless that is the caller's whole config."""
    own = _own_entries(graph, config)
    thread_id = own.get("thread_id")
    if graph.checkpointer is True:  # LangGraph refuses this, as there is no parent graph to remember it between turns.
        return False
    handed_on = (
        CONFIG_KEY_CALL in own and caller.surroundings.checkpointed and str(thread_id) == caller.surroundings.thread_id
    )
    return not graph.checkpointer or thread_id is None or handed_on
