"""Makes LangChain's messages ordinary values. Loaded with `langchain_core`."""

from langchain_core import messages
from langchain_core.messages.base import TextAccessor

from funcgraph_dist import codec


def load_classes() -> None:
    """LangChain loads each at its first use, so a process that had only sent a HumanMessage could not read the reply.

    Its modules import each other in circles, so the time for this is before the program has entered any of them.
    """
    for name in messages.__all__:
        if name.endswith(("Message", "MessageChunk")):
            getattr(messages, name)


codec.register_type(TextAccessor, str, TextAccessor)  # `message.text` gives one of these.
