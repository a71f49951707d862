"""Messages get fresh ids on every execution. Replay forgives those, and no others."""

import asyncio
import uuid

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph import types as lg
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import add_messages

from funcgraph_dist import Command, RedisSaver, ReplayError, entrypoint, interrupt
from tests.harness import run_python
from tests.langgraph import flows

pytestmark = pytest.mark.usefixtures("worker")
YES = Command(resume="yes")
durable = entrypoint(checkpointer=RedisSaver())


@pytest.mark.parametrize(
    "use",
    [lambda messages: flows.identity(messages).result(), entrypoint()(lambda messages: messages).invoke, interrupt],
    ids=["call", "nested", "question"],
)
def test_messages_get_their_recorded_ids_back(use, thread):
    seen = []

    @durable
    def flow(_):
        messages = add_messages([HumanMessage("one")], [("ai", "two"), {"role": "user", "content": "three"}])
        try:
            use(messages)
        finally:
            seen.append([message.id for message in messages])
        interrupt("again?")

    flow.invoke(0, thread)
    flow.invoke(YES, thread)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("calls_before", [(0, 1), (1, 0), (1, 2)])
def test_a_call_with_a_new_message_may_move(calls_before, thread):
    legs, ids = iter(calls_before), []

    @durable
    def flow(_):
        for _ in range(next(legs)):
            flows.pid().result()
        ids.append(flows.identity(add_messages([], HumanMessage("one"))).result()[0].id)
        interrupt("go?")

    flow.invoke(0, thread)
    flow.invoke(YES, thread)
    assert ids[0] == ids[1]


def test_in_a_node_before_its_first_call(way, thread):
    def node(state):
        messages = add_messages([HumanMessage("one")], "two")
        echoed = yield flows.identity(messages)
        yield flows.ask("go?")
        return {"out": len(add_messages(messages, echoed))}

    graph = flows.chain(way.node(node), checkpointer=InMemorySaver())
    way.invoke(graph, {"given": 0}, thread)
    assert way.invoke(graph, lg.Command(resume="yes"), thread)["out"] == 2


def test_an_id_that_was_copied_early_still_names_its_message(thread):
    @durable
    def flow(_):
        messages = add_messages([], ["one", "two"])
        first = messages[0].id
        flows.identity(messages).result()
        interrupt("go?")
        return [message.content for message in add_messages(messages, RemoveMessage(first))]

    flow.invoke(0, thread)
    assert flow.invoke(YES, thread) == ["two"]


@pytest.mark.parametrize(
    "argument",
    [
        lambda messages, leg: add_messages([], AIMessage("own id", id=str(uuid.uuid4()))),
        lambda messages, leg: [add_messages([], "new"), str(uuid.uuid4())],
        lambda messages, leg: f"about {add_messages([], 'new')[0].id}",
        lambda messages, leg: messages[leg].id,
    ],
    ids=["an id of the program's", "beside a message", "in text", "another message's"],
)
def test_other_ids_are_refused(argument, thread):
    legs = [1, 0]

    @durable
    def flow(_):
        messages = add_messages([], ["one", "two"])
        flows.identity(messages).result()
        flows.identity(argument(messages, legs.pop())).result()
        interrupt("go?")

    flow.invoke(0, thread)
    with pytest.raises(ReplayError):
        flow.invoke(YES, thread)


def test_many_branches_each_get_their_own_id(thread):
    seen = []

    async def branch():
        messages = add_messages([], "same")
        return messages == await flows.identity(messages) and messages[0].id

    @durable
    async def flow(count):
        seen.append(await asyncio.gather(*(branch() for _ in range(count))))
        interrupt("go?")

    flow.invoke(300, thread)
    flow.invoke(YES, thread)
    assert seen[0] == seen[1]
    assert len(set(seen[1])) == 300


IMPORTS = ["from langgraph.graph import add_messages", "from funcgraph_dist import *"]
PROGRAM = """
@entrypoint(checkpointer=InMemorySaver())
def flow(text):
    return interrupt(add_messages([], text))

config = {"configurable": {"thread_id": "1"}}
flow.invoke("hello", config)
print(flow.invoke(Command(resume="yes"), config))
"""


@pytest.mark.parametrize("imports", [IMPORTS, IMPORTS[::-1]], ids=["LangGraph first", "LangGraph last"])
def test_whichever_is_imported_first(imports):
    assert run_python("\n".join([*imports, PROGRAM])).strip() == "yes"
