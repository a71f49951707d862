"""Passing the chunks that a node's calls write on to the graph's stream.

Redis sends them through this process's inbox, as it does outcomes. So a call's chunks are in the stream before its
future completes, and a resumed node hears none of them twice.
"""

import contextvars
from collections.abc import Callable
from typing import Any

from langchain_core.callbacks import CallbackManager, CallbackManagerForLLMRun
from langchain_core.messages import BaseMessage, BaseMessageChunk, message_chunk_to_message
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult
from langchain_core.runnables import RunnableConfig

from funcgraph_dist.calls.author import Author
from funcgraph_dist.calls.log import Log
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.errors import FuncgraphError
from funcgraph_dist.runs.streams import Chunks
from funcgraph_dist.storage.journal.events import Event
from funcgraph_dist.storage.redis.messages import ChunkRelayed


class Relay:
    def __init__(self, author: Author, config: RunnableConfig, writer: Callable[[Any], None]) -> None:
        self.log = Log(stash=True)
        self._author = author
        self._writer = writer
        self._metadata = config["metadata"]
        self._chunks = Chunks(author.journal, {"custom", "messages"}, subgraphs=True, stash=self.log.stash)
        self._context = contextvars.copy_context()  # LangGraph's writer reads the node's config from this.
        # Only the handlers that feed streams: any other is the user's code, which must stay off the listener's thread.
        handlers = getattr(config.get("callbacks"), "handlers", ())
        self._handlers = [handler for handler in handlers if hasattr(handler, "tap_output_iter")]
        self._parent_run_id = getattr(config.get("callbacks"), "parent_run_id", None)
        self._replies: dict[Any, tuple[CallbackManagerForLLMRun, list[Any]]] = {}
        self._local: set[str] = set()  # The graph hears the models of the bodies with these task ids directly.
        self._relays = author.router.relays
        self._relays[author.journal.run_id] = self.take

    @property
    def wants_tokens(self) -> bool:
        return bool(self._handlers)

    def has_other_reader(self, body: Scope) -> bool:
        """A body in the node's process has the graph's own handlers. It logs tokens only for a stream of itself."""
        if body.surroundings.log is self.log:
            return False
        self._local.add(body.task_id)
        return True

    def close(self) -> None:
        if self._relays.get(self._author.journal.run_id) == self.take:
            del self._relays[self._author.journal.run_id]

    def take(self, relayed: ChunkRelayed) -> None:
        try:
            for chunk in self._chunks.of([Event(0, relayed.mode, "0", 0, relayed.payload)]):
                self._context.run(self._writer if relayed.mode == "custom" else self._token, chunk.data)
        except FuncgraphError as unreadable:
            self._author.stop(unreadable)

    def _token(self, pair: tuple[BaseMessage, dict[str, Any]]) -> None:
        """Act out the worker's reply as a chat model's run in this node, which is what LangGraph's streams watch."""
        message, metadata = pair
        if metadata["task_id"] in self._local:
            return
        key = metadata["task_id"], metadata["attempt"], message.id
        if key not in self._replies:
            manager = CallbackManager(
                self._handlers,
                parent_run_id=self._parent_run_id,
                tags=metadata["tags"],
                metadata={**metadata, **self._metadata},
            )
            self._replies[key] = manager.on_chat_model_start({}, [[]], name=metadata["task"])[0], []
        run, parts = self._replies[key]
        if isinstance(message, BaseMessageChunk):
            run.on_llm_new_token(message.text, chunk=ChatGenerationChunk(message=message))
            parts.append(message)
            if getattr(message, "chunk_position", None) != "last":
                return
            message = message_chunk_to_message(parts[0] + parts[1:])
        del self._replies[key]
        run.on_llm_end(LLMResult(generations=[[ChatGeneration(message=message)]]))
