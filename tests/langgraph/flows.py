"""The tasks and graphs of these tests."""

import asyncio
import os
from dataclasses import dataclass
from typing import Any, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langgraph import config as lg_config
from langgraph import types as lg
from langgraph.graph import START, StateGraph
from langgraph.runtime import get_runtime as lg_runtime

from funcgraph_dist import CachePolicy, RetryPolicy, get_config, get_runtime, get_store, interrupt, task
from funcgraph_dist.langgraph import RedisCheckpointSaver
from tests.harness import Log

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


class State(TypedDict, total=False):
    given: Any
    out: Any


@dataclass
class Context:
    user: str


def chain(*nodes, checkpointer=None, store=None, **options):
    """A graph of nodes n0, n1, ... in a row."""
    builder, before = StateGraph(State), START
    for index, node in enumerate(nodes):
        builder.add_node(f"n{index}", node, **options).add_edge(before, f"n{index}")
        before = f"n{index}"
    return builder.compile(checkpointer=checkpointer, store=store)


class Echo(BaseChatModel):
    """Says its prompt back a word at a time. With a gate, it waits after the first word for that log to say "go"."""

    gate: str = ""

    @property
    def _llm_type(self):
        return "echo"

    def _generate(self, messages, stop=None, run_manager=None, **_):
        return ChatResult(generations=[ChatGeneration(message=AIMessage(messages[-1].content))])

    def _stream(self, messages, stop=None, run_manager=None, **_):
        for word in messages[-1].content.split():
            yield ChatGenerationChunk(message=AIMessageChunk(word))
            if self.gate:
                Log(self.gate).wait_for("go")


class ToolUser(BaseChatModel):
    """Calls the tool `look_up` for each word of the prompt, then joins the results."""

    @property
    def _llm_type(self):
        return "tool user"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        results = sorted(each.content for each in messages if isinstance(each, ToolMessage))
        calls = [{"name": "look_up", "args": {"word": word}, "id": word} for word in messages[0].content.split()]
        reply = AIMessage(" ".join(results)) if results else AIMessage("", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


@task
def pid():
    return os.getpid()


@task
def noted(log, value):
    log.add(value)
    return value


@task(cache_policy=CachePolicy())
def cached(log):
    return log.add("cached")


@task
def identity(value):
    return value


@task
def held(log, value):
    log.add(value)
    log.wait_for("go")
    return value


_arrived = {}


@task
async def meet(name, count):
    """Returns only once that many calls are running."""
    return await asyncio.wait_for(_arrived.setdefault(name, asyncio.Barrier(count)).wait(), 30)


@task
def fail_once(log):
    if log.add("try") == 1:
        raise ConnectionError("not yet")
    return "mended"


@task
def ask(*questions):
    return [interrupt(question) for question in questions]


@task
def ask_number():
    return interrupt("how many?", response_schema=int)


@task
def report(log, writer):
    writer("started")
    log.wait_for("go")
    writer("ending")


@task
def surroundings():
    return get_runtime().context, get_config()["configurable"]["tenant"], get_config()["configurable"]["thread_id"]


@task
def remember(value):
    get_store().put(("notes",), "latest", {"value": value})


@task
def say(text, gate="", config_of_model=None):
    return Echo(gate=gate).invoke(text, config_of_model)


@task
async def say_async(text, gate=""):
    return await Echo(gate=gate).ainvoke(text)


@task
def say_whole(text):
    return Echo(disable_streaming=True).invoke(text).text


@task(retry_policy=AT_ONCE)
def say_twice(log):
    number = log.add("try")
    reply = Echo().invoke(f"try{number}")
    if number == 1:
        raise ConnectionError("cut off")
    return reply


@task
def use_langgraphs(name):
    return lg.interrupt("?") if name == "interrupt" else getattr(lg_config, name)()


def run_held_graph(log, thread, input):
    def node(state):
        finished, running = noted(log, "finished").result(), held(log, "running")
        log.add("waiting")
        return {"out": [finished, running.result()]}

    return chain(node, checkpointer=RedisCheckpointSaver()).invoke(input, thread)["out"]


# Graphs inside tasks


def _draft(state):
    state["given"].add("draft")
    lg_config.get_stream_writer()(("drafting", lg_runtime().context))
    return {"out": [noted(state["given"], "paid").result(), Echo().invoke("draft").text]}


def _review(state):
    return {"out": [*state["out"], lg.interrupt("ok?"), lg.interrupt("ok?")]}


def _sign(state):
    return {"out": [*state["out"], noted(state["given"], "paid").result(), *ask("name?").result()]}


review = chain(_draft, chain(_review), _sign)


@task
def run_review(log):
    return review.invoke({"given": log})["out"]


@task
async def run_review_async(log):
    return (await review.ainvoke({"given": log}))["out"]


@task(retry_policy=AT_ONCE)
def run_flaky_graph(log):
    def second(state):
        answer = lg.interrupt("first?")
        if log.add("second") == 1:
            raise ConnectionError("not yet")
        return {"out": [answer, lg.interrupt("second?")]}

    return chain(lambda state: {"out": log.add("first")}, second).invoke({"given": 0})["out"]


@task
def run_agent(log, prompt):
    @tool
    def look_up(word: str) -> str:
        """Look a word up."""
        log.add(word)
        return lg.interrupt(word) if word.endswith("?") else word.upper()

    return create_agent(ToolUser(), [look_up]).invoke({"messages": [prompt]})["messages"][-1]


@task
def run_fatal_graph(log):
    def second(state):
        Echo().invoke("said")
        if log.add("second") == 1:
            log.wait_for("never")
        return {"out": "survived"}

    return chain(lambda state: {"out": log.add("first")}, second).invoke({"given": 0})["out"]
