"""Loaded by the worker of test_agent_service.py: the example's fake model, but one that a document can steer."""

from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

from examples.agent_service import agent
from tests.harness import Log


class Steered(FakeListChatModel):
    """A document is a log's path and some words, which come back as tokens. Three of them are orders."""

    def _stream(self, messages, *_, **__):
        path, *words = messages[-1].text.splitlines()[-1].split("|")
        log = Log(path)
        attempt = log.add(words[0])
        for word in words:
            if word == "WAIT":
                log.wait_for("go")
            elif word == "BREAK":
                raise ValueError("the key is hunter2")
            elif word == "STUMBLE":
                if attempt == 1:
                    raise ConnectionError
            else:
                yield ChatGenerationChunk(message=AIMessageChunk(word))


agent.load_model = lambda: Steered(responses=[])
