"""The agent: summarize documents side by side, ask for approval, publish. All of it runs on workers."""

import functools
import json
import os
import threading
from typing import Any

from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel, FakeListChatModel

from funcgraph_dist import RedisSaver, RetryPolicy, entrypoint, get_stream_writer, interrupt, task

_loading = threading.Lock()  # so that a worker's first calls share one copy of a local model


@functools.cache
def load_model() -> BaseChatModel:
    name = os.environ.get("AGENT_MODEL")
    if not name:
        raise LookupError("No model is chosen. Set AGENT_MODEL on the workers to 'provider:model', or to 'fake'.")
    if name == "fake":
        return FakeListChatModel(responses=["A fake model read this."], sleep=0.02)
    options: dict[str, Any] = json.loads(os.environ.get("AGENT_MODEL_OPTIONS", "{}"))
    model: BaseChatModel = init_chat_model(name, **options)
    return model


@task(retry_policy=RetryPolicy(max_attempts=3))
def summarize(document: str, text: str) -> str:
    # Every attempt says this first, which tells clients to drop the text of the attempt before it.
    get_stream_writer()({"document": document})
    with _loading:
        model = load_model()
    reply = model.invoke(f"Summarize this in one sentence.\n\n{text}", {"metadata": {"document": document}})
    return str(reply.text)


@entrypoint(checkpointer=RedisSaver())
def review(documents: dict[str, str]) -> dict[str, Any]:
    futures = {document: summarize(document, text) for document, text in documents.items()}
    summaries = {document: future.result() for document, future in futures.items()}
    approved = interrupt({"summaries": summaries})
    return {"published": summaries if approved else {}}
