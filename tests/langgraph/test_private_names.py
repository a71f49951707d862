"""What the bridge assumes of LangGraph and LangChain beyond their public names. A failure here names what moved."""

from contextvars import ContextVar

import pytest
from langchain_core.callbacks import BaseCallbackHandler, CallbackManager
from langchain_core.tracers import context
from langgraph import func as lg_func
from langgraph import types as lg
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config, get_stream_writer
from langgraph.errors import GraphInterrupt
from langgraph.graph import add_messages
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import Runtime, get_runtime

from funcgraph_dist.langgraph import private
from tests.langgraph.flows import Echo, chain


def test_a_node_finds_its_saver_its_id_and_a_bare_answer(thread):
    def node(state):
        conf = get_config()["configurable"]
        assert conf[private.CHECKPOINTER] is saver
        assert conf[private.TASK_ID] == get_runtime().execution_info.task_id
        taken = [conf[private.SCRATCHPAD].get_null_resume(True) for _ in range(2)]
        return {"out": taken} if taken[0] else lg.interrupt("?")

    graph = chain(node, checkpointer=(saver := InMemorySaver()))
    graph.invoke({"given": 0}, thread)
    assert graph.invoke(lg.Command(resume="yes"), thread)["out"] == ["yes", None]


def test_a_node_finds_its_writes():
    def node(state):
        send = get_config()["configurable"][private.SEND]
        send([("given", "taken back")])
        send.__self__.clear()
        return {"out": 1}

    assert chain(node).invoke({"given": 0}) == {"given": 0, "out": 1}


def test_a_graph_settles_its_saver_and_durability_in_one_place(thread):
    graph = chain(lambda state: {"out": get_config()["configurable"].get(private.DURABILITY)})
    graph.checkpointer = saver = InMemorySaver()
    assert [graph.invoke({"given": 0}, thread, durability=each)["out"] for each in (None, "exit")] == [None, "exit"]
    options = dict.fromkeys(["output_keys", "interrupt_before", "interrupt_after", "durability"])
    settled = graph._defaults({**thread, "recursion_limit": 1}, stream_mode="values", print_mode=(), **options)
    assert settled[-4:] == (saver, None, None, "async")


def test_a_config_can_make_a_graph_a_subgraph():
    def node(state):
        get_stream_writer()(get_runtime().context)
        return {"out": lg.interrupt("?")}

    graph, chunks = chain(node), []
    conf = {
        "thread_id": "1",
        private.TASK_ID: "caller",
        private.CHECKPOINTER: InMemorySaver(),
        private.STREAM: StreamProtocol(print, set()),
        private.RUNTIME: Runtime(context="context", stream_writer=chunks.append),
    }
    with pytest.raises(GraphInterrupt) as raised:
        graph.invoke({"given": "first"}, {"configurable": conf})
    conf |= {private.RESUMING: True, private.RESUME_MAP: {raised.value.args[0][0].id: "yes"}}
    assert graph.invoke({"given": "ignored"}, {"configurable": conf}) == {"given": "first", "out": "yes"}
    assert chunks == ["context", "context"]


def test_what_an_inline_handler_sets_as_a_node_starts_is_in_the_nodes_context(way):
    place = ContextVar("place")

    class Handler(BaseCallbackHandler):
        run_inline = True

        def on_chain_start(self, *_, metadata, **__):
            place.set(metadata.get("langgraph_checkpoint_ns"))

    graph = chain(lambda state: {"out": place.get()})
    assert way.invoke(graph, {"given": 0}, {"callbacks": [Handler()]})["out"].startswith("n0:")


def test_two_methods_make_a_model_stream():
    tokens = []

    class Handler(BaseCallbackHandler):
        tap_output_iter = tap_output_aiter = print

        def on_llm_new_token(self, token, **_):
            tokens.append(token)

    Echo().invoke("one two", {"callbacks": [Handler()]})
    assert tokens[:2] == ["one", "two"]


def test_a_configure_hook_needs_only_get(monkeypatch):
    handler = BaseCallbackHandler()
    monkeypatch.setattr(context, "_configure_hooks", [])
    context.register_configure_hook(type("Lookup", (), {"get": lambda self: handler})(), inheritable=True)
    assert CallbackManager.configure().handlers == [handler]


def test_add_messages_closes_over_the_function_that_merges():
    cell = add_messages.__closure__[add_messages.__code__.co_freevars.index("func")]
    assert cell.cell_contents.__wrapped__([], "one")[0].id


def test_the_class_of_their_tasks():
    assert type(lg_func.task(print)).__name__ == "_TaskFunction"
