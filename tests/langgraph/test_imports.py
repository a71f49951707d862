"""Half-changed imports, the order of imports, and programs that have only one of the libraries or neither."""

import pytest
from langchain_core.messages import ToolMessageChunk
from langgraph import func as lg_func
from langgraph import types as lg
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph.store.memory import InMemoryStore

import funcgraph_dist as ours
from funcgraph_dist import codec
from funcgraph_dist.langgraph import RedisCheckpointSaver
from tests.harness import run_python
from tests.langgraph import flows
from tests.langgraph.flows import State, chain


def same(state):
    return state


MIXED = {
    "their RetryPolicy": lambda: ours.task(same, retry_policy=lg.RetryPolicy()),
    "their RetryPolicy in a list": lambda: ours.entrypoint(retry_policy=[lg.RetryPolicy()])(same),
    "their CachePolicy": lambda: ours.task(same, cache_policy=lg.CachePolicy()),
    "their TimeoutPolicy": lambda: ours.task(same, timeout=lg.TimeoutPolicy(run_timeout=1)),
    "their saver": lambda: ours.entrypoint(checkpointer=InMemorySaver())(same),
    "their store": lambda: ours.entrypoint(store=InMemoryStore())(same),
    "their cache": lambda: ours.entrypoint(cache=InMemoryCache())(same),
    "their Command": lambda: ours.entrypoint()(same).invoke(lg.Command(resume=1)),
    "their Command, nested": lambda: ours.entrypoint()(
        lambda _: ours.entrypoint()(same).invoke(lg.Command(resume=1))
    ).invoke(0),
    "our Command for routing": lambda: ours.Command(goto="next"),
    "our Command from a node": lambda: chain(lambda _: ours.Command(resume=1)).invoke({"given": 0}),
    "our Command from a node with calls": lambda: chain(lambda _: ours.Command(resume=ours.sleep(0).result())).invoke(
        {"given": 0}
    ),
    "our final": lambda: lg_func.entrypoint()(lambda _: ours.entrypoint.final(value=1, save=2)).invoke(0),
    "their final": lambda: ours.entrypoint()(lambda _: lg_func.entrypoint.final(value=1, save=2)).invoke(0),
    "our RetryPolicy": lambda: chain(same, retry_policy=ours.RetryPolicy()),
    "our CachePolicy": lambda: chain(same, cache_policy=ours.CachePolicy()),
    "our TimeoutPolicy": lambda: chain(same, timeout=ours.TimeoutPolicy(run_timeout=1)),
    "our policy as a default": lambda: StateGraph(State).set_node_defaults(retry_policy=[ours.RetryPolicy()]),
    "our saver": lambda: chain(same, checkpointer=ours.InMemorySaver()),
    "our cache": lambda: StateGraph(State).compile(cache=ours.InMemoryCache()),
    "our saver in their entrypoint": lambda: lg_func.entrypoint(checkpointer=ours.RedisSaver()),
    "our policy in their task": lambda: lg_func.task(retry_policy=ours.RetryPolicy())(same),
}


@pytest.mark.parametrize("case", MIXED)
def test_a_mix_fails_at_once_naming_the_import(worker, case):
    with pytest.raises(TypeError, match=r"(?i)change the import"):
        MIXED[case]()


def test_the_checkpointer_for_graphs_is_refused_by_an_entrypoint():
    with pytest.raises(TypeError, match="RedisSaver"):
        ours.entrypoint(checkpointer=RedisCheckpointSaver())(same)


@pytest.mark.parametrize("name", ["interrupt", "get_stream_writer", "get_store", "get_config"])
def test_their_functions_in_our_task_name_the_import(worker, name):
    with pytest.raises(RuntimeError, match="Change the import"):
        chain(lambda state: flows.use_langgraphs(name).result()).invoke({"given": 0})


def test_their_interrupt_in_our_entrypoint_names_the_import_even_in_a_graph(worker, thread):
    flow = ours.entrypoint()(lambda state: lg.interrupt("?"))
    for invoked in (flow, chain(flow, checkpointer=InMemorySaver())):
        with pytest.raises(RuntimeError, match="Change the import"):
            invoked.invoke({"given": 0}, thread)


def test_our_command_and_functions_work_in_their_graph(worker, thread):
    def node(state):
        ours.get_stream_writer()(ours.get_runtime().context)
        return {"out": [lg.interrupt("theirs"), ours.interrupt("ours")]}

    graph = chain(node, checkpointer=InMemorySaver())
    assert list(graph.stream({"given": 0}, thread, context="here", stream_mode="custom")) == ["here"]
    graph.invoke(ours.Command(resume=1), thread)
    assert graph.invoke(ours.Command(resume=2), thread)["out"] == [1, 2]


def test_the_libraries_are_loaded_only_by_the_program_even_from_inside_a_task(embedded):
    output = run_python(
        """
        import sys
        from funcgraph_dist import Command, InMemorySaver, entrypoint, task

        def loaded():
            return sorted({"langchain_core", "langgraph", "funcgraph_dist.langgraph"} & sys.modules.keys())

        @task(local=True)
        def chat():
            print(loaded())
            from langchain_core.language_models import FakeListChatModel
            FakeListChatModel(responses=["hi"]).invoke("")
            print(loaded())
            from langgraph.func import entrypoint
            from langgraph.types import interrupt
            return entrypoint()(lambda question: interrupt(question)).invoke("ok?")

        flow = entrypoint(InMemorySaver())(lambda _: chat().result())
        thread = {"configurable": {"thread_id": "1"}}
        print([chunk.content for chunk, _ in flow.stream(0, thread, stream_mode="messages")])
        print([each.value for each in flow.get_state(thread).interrupts])
        """
    )
    assert output.splitlines() == ["[]", "['funcgraph_dist.langgraph', 'langchain_core']", "['h', 'i']", "['ok?']"]


def test_a_graph_may_be_built_before_we_are_imported(embedded):
    output = run_python(
        """
        from langgraph.graph import START, StateGraph

        graph = StateGraph(dict).add_node("n", lambda state: {"out": double(2).result()}).add_edge(START, "n").compile()
        from funcgraph_dist import task

        double = task(lambda n: 2 * n, local=True)
        print(graph.invoke({}))
        """
    )
    assert output == "{'out': 4}\n"


@pytest.mark.parametrize("line", ["import langchain_core.messages", "from langchain_core.messages import AIMessage"])
def test_a_process_that_has_imported_langchain_can_read_any_message(line):
    snippet = f"""
        import sys
        from funcgraph_dist import codec
        {line}
        print(type(codec.loads(bytes.fromhex(sys.argv[1]))).__name__)
        """
    assert run_python(snippet, codec.dumps(ToolMessageChunk("", tool_call_id="c")).hex()) == "ToolMessageChunk\n"
