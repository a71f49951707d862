"""Makes LangChain's messages ordinary values. Loaded with `langchain_core.messages.base`."""

import importlib

from langchain_core.messages.base import TextAccessor

from funcgraph_dist import codec
from funcgraph_dist.codec import names


def _load_classes() -> None:
    """LangChain loads each at its first use, so a process that had only sent a HumanMessage could not read the reply.

    This cannot be done as LangChain is imported: its modules import each other in circles.
    """
    messages = importlib.import_module("langchain_core.messages")
    for name in messages.__all__:
        if name.endswith(("Message", "MessageChunk")):
            getattr(messages, name)


names.loaders.append(_load_classes)
codec.register_type(TextAccessor, str, TextAccessor)  # what `message.text` gives
