"""Our tasks and entrypoints in the nodes and tools of LangGraph's graphs."""

import asyncio
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph import func as lg_func
from langgraph import types as lg
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore

from funcgraph_dist import RedisStore, ReplayError, SerializationError, entrypoint, interrupt
from funcgraph_dist.langgraph import RedisCheckpointSaver
from tests.harness import PATIENCE, new_thread, unique, wait_for
from tests.langgraph import flows
from tests.langgraph.flows import Context, State, chain


def asked(result):
    return {each.value: each.id for each in result["__interrupt__"]}


def journal_keys(worker, thread):
    return worker.server.client.keys(f"*graph.*{thread['configurable']['thread_id']}*")


def test_a_task_in_a_node_runs_on_a_worker(way, worker):
    def node(state):
        return {"out": (yield flows.pid())}

    assert way.invoke(chain(way.node(node)), {"given": 0})["out"] == worker.pid


def test_it_works_embedded_and_on_the_thread_of_a_running_loop(embedded, thread):
    graph = chain(lambda state: {"out": flows.ask("ok?").result()}, checkpointer=InMemorySaver())

    async def notebook_cell():
        graph.invoke({"given": 0}, thread)
        return graph.invoke(lg.Command(resume="yes"), thread)

    assert asyncio.run(notebook_cell())["out"] == ["yes"]


def test_a_fan_out_has_every_call_in_flight(way, thread):
    def node(state):
        out = []
        for future in [flows.meet(state["given"], 200) for _ in range(200)]:
            out.append((yield future))
        return {"out": out}

    graph = chain(way.node(node), checkpointer=InMemorySaver())
    assert sorted(way.invoke(graph, {"given": unique()}, thread)["out"]) == list(range(200))


def test_a_node_ends_only_after_the_calls_that_it_left(way, log):
    def first(state):
        flows.noted(log, "left")
        return {}
        yield

    assert way.invoke(chain(way.node(first), lambda state: {"out": log.lines()}), {"given": 0})["out"] == ["left"]


@pytest.mark.parametrize(
    "node",
    [
        flows.identity,
        lambda state: {"out": [flows.identity(0)]},
        lambda state: lg.Command(update={"out": flows.identity(0)}),
    ],
    ids=["bare", "in an update", "in a Command"],
)
def test_a_future_is_not_taken_for_an_update(way, node):
    with pytest.raises(TypeError, match="returned a future of 'identity'"):
        way.invoke(chain(node), {"given": 0})


def test_a_node_that_returned_a_future_runs_again_once_it_is_mended(worker, log, thread):
    saver = InMemorySaver()
    with pytest.raises(TypeError, match="returned a future"):
        chain(lambda state: {"out": flows.noted(log, "once")}, checkpointer=saver).invoke({"given": 0}, thread)
    mended = chain(lambda state: {"out": flows.noted(log, "once").result()}, checkpointer=saver)
    assert mended.invoke(None, thread)["out"] == "once"


def test_a_future_is_not_shown_to_a_model_as_the_result_of_a_tool(way):
    @tool
    def look_up(word: str):
        """Look a word up."""
        return flows.identity(word)

    with pytest.raises(TypeError, match="a tool in it, returned a future of 'identity'"):
        way.invoke(create_agent(flows.ToolUser(), [look_up]), {"messages": ["a"]})


def test_parallel_tools_of_both_kinds_share_a_node(worker, thread):
    @tool
    def blocking(word: str) -> str:
        """Ask."""
        return flows.ask(word).result()[0]

    @tool
    async def awaiting(word: str) -> str:
        """Ask."""
        return (await flows.ask(word))[0]

    calls = [{"name": name, "args": {"word": name}, "id": name} for name in ("blocking", "awaiting")]
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([blocking, awaiting])).add_edge(START, "tools")
    graph = builder.compile(checkpointer=InMemorySaver())
    ids = asked(asyncio.run(graph.ainvoke({"messages": [AIMessage("", tool_calls=calls)]}, thread)))
    done = asyncio.run(graph.ainvoke(lg.Command(resume={id: word.upper() for word, id in ids.items()}), thread))
    assert [each.content for each in done["messages"][1:]] == ["BLOCKING", "AWAITING"]


def test_questions_surface_together_and_take_answers_by_id(way, log, thread):
    def node(state):
        futures = [flows.ask("a", "a again"), flows.noted(log, "once"), flows.ask("b")]
        return {"out": [(yield futures[0]), (yield futures[1]), (yield futures[2])]}

    graph = chain(way.node(node), checkpointer=InMemorySaver())
    first = asked(way.invoke(graph, {"given": 0}, thread))
    assert first.keys() == {"a", "b"}
    assert {each.id for each in graph.get_state(thread).interrupts} == set(first.values())
    second = asked(way.invoke(graph, lg.Command(resume={first["a"]: 1}), thread))
    assert second.keys() == {"a again", "b"}
    assert second["b"] == first["b"]
    with pytest.raises(RuntimeError, match="interrupt"):
        way.invoke(graph, lg.Command(resume="which?"), thread)
    done = way.invoke(graph, lg.Command(resume={second["a again"]: 2, second["b"]: 3}), thread)
    assert done["out"] == [[1, 2], "once", [3]]
    assert log.lines() == ["once"]


def test_a_mistyped_id_among_answers_is_refused(way, thread):
    def node(state):
        return {"out": (yield flows.ask("a"))}

    graph = chain(way.node(node), checkpointer=InMemorySaver())
    ids = asked(way.invoke(graph, {"given": 0}, thread))
    with pytest.raises(ValueError, match="'typo' is not one"):
        way.invoke(graph, lg.Command(resume={ids["a"]: 1, "typo": 2}), thread)
    assert way.invoke(graph, lg.Command(resume={ids["a"]: 1}), thread)["out"] == [1]


def test_our_questions_and_langgraphs_never_take_each_others_answers(way, thread):
    def node(state):
        first = lg.interrupt("theirs")
        second = yield flows.ask("a task's")
        return {"out": [first, *second, interrupt("ours"), lg.interrupt("theirs again")]}

    graph = chain(way.node(node), checkpointer=InMemorySaver())
    result = way.invoke(graph, {"given": 0}, thread)
    while "__interrupt__" in result:
        (question,) = asked(result)
        result = way.invoke(graph, lg.Command(resume=f"to {question}"), thread)
    assert result["out"] == ["to theirs", "to a task's", "to ours", "to theirs again"]


def test_an_answer_is_not_used_again_by_a_later_invocation(worker, thread):
    graph = chain(lambda state: {"out": flows.ask("pay 1?", "pay 1000?").result()}, checkpointer=InMemorySaver())
    graph.invoke({"given": 0}, thread)
    graph.invoke(lg.Command(resume="yes"), thread)
    assert asked(graph.invoke(None, thread)).keys() == {"pay 1000?"}


def test_an_answer_that_fails_its_schema_can_be_given_again(worker, thread):
    graph = chain(lambda state: {"out": flows.ask_number().result()}, checkpointer=InMemorySaver())
    graph.invoke({"given": 0}, thread)
    with pytest.raises(ValueError, match="valid integer"):
        graph.invoke(lg.Command(resume="many"), thread)
    assert graph.invoke(lg.Command(resume="3"), thread)["out"] == 3


def test_a_question_that_the_node_never_waited_for_still_pauses_it(way, thread):
    def node(state):
        flows.ask("ok?")
        return {"out": "returned"}
        yield

    graph = chain(way.node(node), checkpointer=InMemorySaver())
    paused = way.invoke(graph, {"given": 0}, thread)
    assert asked(paused).keys() == {"ok?"}
    assert "out" not in paused
    assert graph.get_state(thread).next == ("n0",)
    assert way.invoke(graph, lg.Command(resume="yes"), thread) == {"given": 0, "out": "returned"}


def test_a_retried_node_repeats_only_the_call_that_failed(way, log, thread):
    def node(state):
        return {"out": [(yield flows.noted(log, "once")), (yield flows.fail_once(log))]}

    policy = lg.RetryPolicy(initial_interval=0, jitter=False)
    graph = chain(way.node(node), checkpointer=InMemorySaver(), retry_policy=policy)
    assert way.invoke(graph, {"given": 0}, thread)["out"] == ["once", "mended"]
    assert log.lines() == ["once", "try", "try"]


def test_a_new_turn_a_later_step_and_a_fork_each_call_afresh(worker, log, thread):
    def node(state):
        return {"out": flows.noted(log, "same").result()}

    graph = chain(node, node, checkpointer=InMemorySaver())
    graph.invoke({"given": 0}, thread)
    graph.invoke({"given": 0}, thread)
    assert log.count("same") == 4
    graph.invoke(None, next(each for each in graph.get_state_history(thread) if each.next == ("n1",)).config)
    assert log.count("same") == 5


def test_a_cache_policy_holds_across_threads(worker, log):
    graph = chain(lambda state: {"out": flows.cached(log).result()})
    assert [graph.invoke({"given": n})["out"] for n in range(2)] == [1, 1]


def test_changed_arguments_stop_the_resume_and_lose_nothing(worker, log, thread):
    customers = ["ann", "bob", "ann"]

    def node(state):
        return {"out": [flows.noted(log, customers.pop(0)).result(), *flows.ask("ok?").result()]}

    graph = chain(node, checkpointer=InMemorySaver())
    graph.invoke({"given": 0}, thread)
    with pytest.raises(ReplayError, match=r"bob.*ann"):
        graph.invoke(lg.Command(resume="early"), thread)
    assert graph.invoke(lg.Command(resume="yes"), thread)["out"] == ["ann", "yes"]
    assert log.lines() == ["ann"]


def test_a_made_up_id_is_refused(worker, log, thread):
    def node(state):
        flows.noted(log, str(uuid.uuid4())).result()
        return {"out": flows.ask("ok?").result()}

    graph = chain(node, checkpointer=InMemorySaver())
    graph.invoke({"given": ""}, thread)
    with pytest.raises(ReplayError):
        graph.invoke(lg.Command(resume="yes"), thread)


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "still alive"])
def test_another_process_takes_over_a_running_node(worker, spawn, log, thread, killed):
    process = spawn(flows.run_held_graph, log, thread, {"given": 0})
    process.wait_until(lambda: log.count("running") and log.count("waiting"), "the second call was running")
    if killed:
        process.kill()
    with ThreadPoolExecutor(1) as pool:
        resumed = pool.submit(flows.run_held_graph, log, thread, None)
        log.wait_for("waiting", 2)
        log.add("go")
        assert resumed.result() == ["finished", "running"]
    assert (log.count("finished"), log.count("running")) == (1, 1)
    if not killed:
        assert process.wait() == 1
        assert "ThreadBusyError" in process.output()


class SlowSaver(InMemorySaver):
    """Stands for a database. It saves the checkpoint before the first node once that has run, or else after a while."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds, self.node_ran, self.saved = seconds, threading.Event(), False

    def put(self, config, checkpoint, metadata, versions):
        if metadata["step"] == 0:
            self.saved = not self.node_ran.wait(self.seconds)
        return super().put(config, checkpoint, metadata, versions)

    async def aput(self, *args):
        return await asyncio.to_thread(self.put, *args)


@pytest.mark.parametrize(("options", "waits"), [({}, True), ({"durability": "async"}, False)])
def test_a_node_waits_for_its_checkpoint_unless_the_program_says_otherwise(way, thread, options, waits):
    saver, unsaved = SlowSaver(0.2 if waits else PATIENCE), chain(lambda state: {"out": 1}, checkpointer=False)
    graph = chain(lambda state: saver.node_ran.set(), unsaved, checkpointer=saver)
    assert way.invoke(graph, {"given": 0}, thread, **options)["out"] == 1
    assert saver.saved == waits


def test_cancelling_the_graph_leaves_it_resumable(worker, log, thread):
    async def node(state):
        return {"out": [await flows.noted(log, "finished"), await flows.held(log, "running")]}

    async def main():
        graph = chain(node, checkpointer=InMemorySaver())
        running = asyncio.create_task(graph.ainvoke({"given": 0}, thread))
        await asyncio.to_thread(log.wait_for, "running")
        running.cancel()
        await asyncio.wait([running])
        log.add("go")
        return await graph.ainvoke(None, thread)

    assert asyncio.run(main())["out"] == ["finished", "running"]
    assert log.count("finished") == 1


def test_custom_chunks_reach_the_graph_as_they_are_written(way, log):
    def node(state):
        return {"out": (yield flows.report(log))}

    chunks = way.stream(
        chain(way.node(node)), {"given": 0}, stream_mode=["custom", "updates"], each=lambda _: log.add("go") and None
    )
    assert chunks == [("custom", "started"), ("custom", "ending"), ("updates", {"n0": {"out": None}})]


def test_context_and_config_reach_the_task(worker):
    graph, thread = chain(lambda state: {"out": flows.surroundings().result()}), new_thread(tenant="acme")
    out = graph.invoke({"given": 0}, thread, context=Context("ann"))["out"]
    assert out == (Context("ann"), "acme", thread["configurable"]["thread_id"])


def test_our_store_reaches_the_task_and_langgraphs_says_why_it_cannot(worker):
    def node(state):
        return {"out": flows.remember(state["given"]).result()}

    chain(node, store=RedisStore()).invoke({"given": 7})
    assert RedisStore().get(("notes",), "latest").value == {"value": 7}
    with pytest.raises(SerializationError, match="RedisStore"):
        chain(node, store=InMemoryStore()).invoke({"given": 7})


def test_the_tools_of_an_agent(way, log, thread):
    def finish(word, answers):
        return f"{word}={answers[0]}"

    @tool("look_up")
    def blocking(word: str, runtime: ToolRuntime) -> str:
        """Look a word up."""
        return finish(flows.noted(log, word).result(), flows.ask(word).result())

    @tool("look_up")
    async def awaiting(word: str, runtime: ToolRuntime) -> str:
        """Look a word up."""
        return finish(await flows.noted(log, word), await flows.ask(word))

    tools = [awaiting if way.is_async else blocking]
    agent = create_agent(flows.ToolUser(), tools, checkpointer=InMemorySaver(), store=RedisStore())
    ids = asked(way.invoke(agent, {"messages": ["a b"]}, thread))
    done = way.invoke(agent, lg.Command(resume={ids["a"]: 1, ids["b"]: 2}), thread)
    assert done["messages"][-1].content == "a=1 b=2"
    assert sorted(log.lines()) == ["a", "b"]


def test_sync_nodes_subgraphs_and_langgraphs_own_tasks(way, log, thread):
    @lg_func.task
    def theirs():
        return flows.noted(log, "in their task").result()

    def inner(state):
        return {"out": [flows.noted(log, "in a subgraph").result(), *flows.ask("ok?").result()]}

    def outer(state):
        return {"out": [theirs().result(), *subgraph.invoke(state)["out"], flows.noted(log, "after").result()]}

    subgraph = chain(inner)
    graph = chain(outer, checkpointer=InMemorySaver())
    way.invoke(graph, {"given": 0}, thread)
    done = way.invoke(graph, lg.Command(resume="yes"), thread)
    assert done["out"] == ["in their task", "in a subgraph", "yes", "after"]
    assert log.lines() == ["in their task", "in a subgraph", "after"]


def test_an_entrypoint_as_a_node(way, log, thread):
    def body(state):
        return {"out": [(yield flows.noted(log, "once")), interrupt("body?"), *(yield flows.ask("task?"))]}

    flow = entrypoint()(way.node(body))
    graph = StateGraph(State).add_node(flow).add_edge(START, flow.name).compile(checkpointer=InMemorySaver())
    assert asked(way.invoke(graph, {"given": 0}, thread)).keys() == {"body?"}
    assert asked(way.invoke(graph, lg.Command(resume=1), thread)).keys() == {"task?"}
    assert way.invoke(graph, lg.Command(resume=2), thread)["out"] == ["once", 1, 2]
    assert log.lines() == ["once"]


def test_journals_go_with_the_thread(worker, thread):
    saver = RedisCheckpointSaver()
    chain(lambda state: {"out": flows.ask("ok?").result()}, checkpointer=saver).invoke({"given": 0}, thread)
    assert journal_keys(worker, thread)
    saver.delete_thread(thread["configurable"]["thread_id"])
    assert not journal_keys(worker, thread)


@pytest.mark.parametrize("call", [flows.pid, lambda: flows.ask("ok?")], ids=["finished", "paused"])
def test_journals_expire_under_any_other_checkpointer(worker, call):
    thread, seen = new_thread(journal_ttl=0.05), []

    def node(state):
        future = call()
        seen.extend(journal_keys(worker, thread))
        return {"out": future.result()}

    chain(node, checkpointer=InMemorySaver()).invoke({"given": 0}, thread)
    assert seen
    wait_for(lambda: not journal_keys(worker, thread))
