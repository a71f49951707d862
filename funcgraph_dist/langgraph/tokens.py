"""Streams the tokens of any chat model that a task or a body calls. Loaded before LangChain's first callback."""

import contextlib
from typing import Any, TypeVar, cast
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.tracers.context import register_configure_hook

from funcgraph_dist import codec
from funcgraph_dist.attempts.job import Job
from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.calls.scope import Scope
from funcgraph_dist.errors import SerializationError
from funcgraph_dist.types import CONF

T = TypeVar("T")


class _Tokens(BaseCallbackHandler):
    """One for each function, so that a reply which never ends is forgotten with it."""

    run_inline = True
    ignore_chain = True

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._replies: dict[UUID, dict[str, Any]] = {}  # This holds the metadata of each reply that is under way.
        self._streamed: set[UUID] = set()

    def on_chat_model_start(
        self,
        *_: Any,
        run_id: UUID,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        **__: Any,
    ) -> None:
        scope = self._scope
        # A nested entrypoint inherits its caller's handler too.
        if CURRENT.get() is not scope or "nostream" in (tags or ()):
            return
        described = {
            "langgraph_node": scope.name,
            "task": scope.name,
            "task_id": scope.task_id,
            # A job's count also rises when its worker dies, which is no failure of the task's.
            "attempt": job.attempt if scope.is_task and isinstance(job := scope.author, Job) else scope.attempt,
            "tags": [tag for tag in tags or () if not tag.startswith("seq:step:")],
        }
        for key, value in (metadata or {}).items():
            with contextlib.suppress(SerializationError):
                codec.dumps(value)
                described[key] = value
        self._replies[run_id] = described

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_: Any) -> None:
        if run_id in self._replies and isinstance(chunk, ChatGeneration):
            self._streamed.add(run_id)
            self._scope.write((chunk.message, self._replies[run_id]), "messages")

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        whole = response.generations[0][:1] if response.generations and run_id not in self._streamed else ()
        for generation in whole:  # These come from a cache, or from a model that cannot stream.
            self.on_llm_new_token("", chunk=generation, run_id=run_id)
        self.on_llm_error(run_id=run_id)

    def on_llm_error(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._replies.pop(run_id, None)
        self._streamed.discard(run_id)

    # `model.invoke()` streams only if some handler has these two methods.

    def tap_output_iter(self, run_id: UUID, output: T) -> T:
        return output

    tap_output_aiter = tap_output_iter


class _Lookup:
    """Stands in for the ContextVar that LangChain reads a handler from.

    A real one would have to be set as each task starts, and so would miss a task that imports LangChain as it runs.
    """

    def get(self) -> _Tokens | None:
        scope = CURRENT.get()
        if scope is None:
            return None
        surroundings = scope.surroundings
        if not surroundings.log or not surroundings.config[CONF].get("stream_tokens", surroundings.tokens):
            return None
        if (relay := getattr(scope.author, "relay", None)) and not relay.has_other_reader(scope):
            return None
        return cast(_Tokens, vars(scope).get("tokens") or vars(scope).setdefault("tokens", _Tokens(scope)))


register_configure_hook(cast(Any, _Lookup()), inheritable=True)
