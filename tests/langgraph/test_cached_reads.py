"""What LangChain and LangGraph pass on is no read, and what a tool or a node then reads is."""

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import FakeListChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.graph import START, StateGraph

from funcgraph_dist import CachePolicy, InMemoryCache, entrypoint, task

pytestmark = pytest.mark.usefixtures("embedded")


@tool
def from_config(config: RunnableConfig) -> str:
    """Name the user."""
    return config["configurable"]["user"]


@tool
def from_context(runtime: ToolRuntime) -> str:
    """Name the user."""
    return runtime.context["user"]


@tool
def from_nothing() -> str:
    """Name nobody."""
    return "nobody"


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def agent_with(some_tool):
    replies = [AIMessage("", tool_calls=[{"name": some_tool.name, "args": {}, "id": "1"}]), AIMessage("done")]
    agent = create_agent(Model(messages=iter(replies)), [some_tool])
    return agent.invoke({"messages": ["who?"]})["messages"][2].content


def graph_with(node):
    return StateGraph(dict).add_node("only", node).add_edge(START, "only").compile().invoke({})["user"]


def for_two_users(use):
    ran = []

    @task(cache_policy=CachePolicy())
    def cached(config):
        ran.append(1)
        return use(config)

    flow = entrypoint(cache=InMemoryCache())(lambda _: cached().result())
    results = [flow.invoke(0, {"configurable": {"user": user}}, context={"user": user}) for user in ("ann", "bob")]
    return results, len(ran)


@pytest.mark.parametrize(
    "use",
    [
        lambda config: from_config.invoke({}, config),
        lambda config: from_config.with_config(tags=["bound"]).invoke({}, config),
        lambda config: RunnableLambda(lambda _: from_config.invoke({})).invoke(0, config),
        lambda config: agent_with(from_config),
        lambda config: agent_with(from_context),
        lambda config: graph_with(lambda state, runtime: runtime.context),
        lambda config: graph_with(lambda state, config: {"user": config["configurable"]["user"]}),
    ],
)
def test_a_read_beneath_the_libraries_counts(use):
    assert for_two_users(use) == (["ann", "bob"], 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda config: FakeListChatModel(responses=["nobody"]).bind(stop=[]).invoke("who?", config).content,
        lambda config: from_nothing.invoke({}, config),
        lambda config: agent_with(from_nothing),
    ],
)
def test_the_libraries_own_reads_do_not(use):
    assert for_two_users(use) == (["nobody", "nobody"], 1)
