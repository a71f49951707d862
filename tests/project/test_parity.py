"""One program, given LangGraph's names and then ours, must give the same results."""

import asyncio
import importlib
import re
from types import SimpleNamespace

import pytest
from langchain_core.runnables import RunnableConfig, RunnableLambda

import funcgraph_dist
from tests.harness import ROOT, new_thread

MODULES = (
    "pregel._read pregel._write pregel channels config runtime checkpoint.memory store.memory cache.memory types func"
)


def langgraph():
    modules = [importlib.import_module(f"langgraph.{name}") for name in MODULES.split()]
    return SimpleNamespace(**{name: item for module in modules for name, item in vars(module).items()})


def plain(value):
    """Leaves out the ids, which differ."""
    if type(value).__name__ == "Interrupt":
        return value.value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def summary(state):
    tasks = [(task.name, task.interrupts, task.result) for task in state.tasks]
    return state.values, state.next, state.metadata["source"], state.metadata["step"], tasks


def conversation(api):
    @api.task(name="reply")
    def respond(text, config: RunnableConfig):
        api.get_stream_writer()(config["configurable"]["model"])
        return text.upper()

    @api.entrypoint(checkpointer=api.MemorySaver())
    def chat(text, *, previous=None):
        reply = respond(text).result()
        return api.entrypoint.final(value=api.interrupt(reply), save=[*(previous or []), reply])

    thread = new_thread(model="small")
    yield list(chat.stream("a", thread, stream_mode=["updates", "custom", "values"]))
    yield summary(chat.get_state(thread))
    yield chat.invoke(api.Command(resume="sent"), thread)
    yield chat.invoke("b", thread, version="v2").interrupts
    yield list(chat.stream(api.Command(resume={"ok": 1}), thread, version="v2"))
    chat.update_state(thread, "edited")
    yield [summary(each)[:4] for each in chat.get_state_history(thread)]


def defaults(api):
    @api.entrypoint(checkpointer=api.InMemorySaver())
    def flow(value, *, previous: int = 7, store=None, config: RunnableConfig, runtime):
        return previous, store, runtime.context, runtime.server_info, config["tags"], config["metadata"]["who"]

    yield flow.invoke(0, new_thread() | {"tags": ["a"], "metadata": {"who": "ann"}}, subgraphs=True)
    yield flow.get_context_jsonschema()
    nothing = api.entrypoint()(lambda value: None)
    yield nothing.invoke(0, interrupt_before=None), list(nothing.stream(0, stream_mode=["updates", "values"]))


def runnables(api):
    @api.task
    async def double(number):
        return number * 2

    @api.entrypoint()
    async def flow(number, config: RunnableConfig):
        return await RunnableLambda(str).ainvoke(await double(number), config)

    yield asyncio.run(flow.abatch([1, 2]))
    yield asyncio.run(RunnableLambda(flow.ainvoke).ainvoke(3))


def by_hand(api):
    def node(reads, func, writes):
        writers = [api.ChannelWrite([api.ChannelWriteEntry(writes, skip_none=True)])]
        return api.PregelNode(channels=reads, triggers=[reads], bound=RunnableLambda(func), writers=writers, tags=["t"])

    def graph(show, output):
        return api.Pregel(
            nodes={"grow": node("a", lambda a: a * 2 if a < 4 else None, "a"), "show": node("a", show, "b")},
            channels={"a": api.LastValue(int), "b": api.EphemeralValue(str)},
            input_channels=["a"],
            output_channels=output,
        )

    async def show_later(a):
        return str(a)

    for output in (["a", "b"], "b"):
        yield graph(str, output).invoke({"a": 1})
        yield list(graph(str, output).stream({"a": 1}))
    yield sorted(map(repr, graph(str, "b").stream({"a": 1}, stream_mode="updates")))
    yield asyncio.run(graph(show_later, "b").ainvoke({"a": 1}))


@pytest.mark.parametrize("program", [conversation, defaults, runnables, by_hand])
def test_a_program_gives_the_same_results(embedded, program):
    assert plain(list(program(funcgraph_dist))) == plain(list(program(langgraph())))


def test_the_reference_names_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text("utf-8").replace("`list_runs`†", "list_runs alist_runs")
    assert set(funcgraph_dist.__all__) - set(re.findall(r"\w+", text)) == set()
