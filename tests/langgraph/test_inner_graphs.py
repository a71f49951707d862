"""LangGraph's compiled graphs inside our tasks and bodies."""

import pytest
from langgraph import types as lg
from langgraph.checkpoint.memory import InMemorySaver

from funcgraph_dist import Command, RedisSaver, RedisStore, entrypoint
from tests.harness import new_thread, wait_for
from tests.langgraph import flows
from tests.langgraph.flows import Context, chain


def calling(task, **options):
    return entrypoint(**options)(lambda args: task(*args).result())


def answer_all(flow, result, thread, command=Command):
    questions = []
    while isinstance(result, dict) and "__interrupt__" in result:
        (question,) = result["__interrupt__"]
        questions.append(question.value)
        result = flow.invoke(command(resume=len(questions)), thread)
    return questions, result


@pytest.mark.parametrize("task", [flows.run_review, flows.run_review_async], ids=["sync", "async"])
def test_an_interrupt_pauses_the_whole_run_and_no_finished_node_repeats(worker, task, log, thread):
    flow = calling(task, checkpointer=RedisSaver())
    questions, result = answer_all(flow, flow.invoke([log], thread), thread)
    assert questions == ["ok?", "ok?", "name?"]
    assert result == ["paid", "draft", 1, 2, "paid", 3]
    assert log.lines() == ["draft", "paid", "paid"]


def test_a_graph_in_a_task_in_a_graph(worker, log, thread):
    graph = chain(lambda state: {"out": flows.run_review(log).result()}, checkpointer=InMemorySaver())
    questions, result = answer_all(graph, graph.invoke({"given": 0}, thread), thread, lg.Command)
    assert (questions, result["out"]) == (["ok?", "ok?", "name?"], ["paid", "draft", 1, 2, "paid", 3])
    assert log.lines() == ["draft", "paid", "paid"]


def test_a_graph_in_a_body_that_hands_on_its_config(worker, log, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(log, config):
        return flows.review.invoke({"given": log}, config)["out"]

    assert answer_all(flow, flow.invoke(log, thread), thread)[1] == ["paid", "draft", 1, 2, "paid", 3]
    assert log.lines() == ["draft", "paid", "paid"]


def test_a_retry_carries_on_and_gives_no_answer_twice(worker, log, thread):
    flow = calling(flows.run_flaky_graph, checkpointer=RedisSaver())
    assert answer_all(flow, flow.invoke([log], thread), thread) == (["first?", "second?"], [1, 2])
    assert log.count("first") == 1


def test_an_agent_asks_from_parallel_tools(worker, log, thread):
    flow = calling(flows.run_agent, checkpointer=RedisSaver())
    ids = {each.value: each.id for each in flow.invoke([log, "a b? c?"], thread)["__interrupt__"]}
    (left,) = flow.invoke(Command(resume={ids["b?"]: "B"}), thread)["__interrupt__"]
    assert left.id == ids["c?"]
    assert flow.invoke(Command(resume="C"), thread).content == "A B C"
    assert log.count("a") == 1


def test_its_chunks_and_tokens_come_out_and_the_context_goes_in(worker, log, thread):
    flow = calling(flows.run_review, checkpointer=RedisSaver())
    custom, *tokens = flow.stream([log], thread, context=Context("ann"), stream_mode=["custom", "messages"])
    assert custom == ("custom", ("drafting", Context("ann")))
    assert [chunk.content for _, (chunk, _) in tokens] == ["draft", ""]
    assert {(metadata["task"], metadata["langgraph_node"]) for _, (_, metadata) in tokens} == {("run_review", "n0")}


def test_its_checkpoints_go_with_our_thread(worker, log, thread):
    client, flow = worker.server.client, calling(flows.run_review, checkpointer=RedisSaver())
    before = set(client.keys())
    flow.invoke([log], thread)
    (journal,) = set(client.keys("*:journal:*")) - before
    assert [field for field in client.hkeys(journal) if b":graph:" in field]
    flow.checkpointer.delete_thread(thread["configurable"]["thread_id"])
    wait_for(lambda: not set(client.keys("*:journal:*") + client.keys("*:blobs:*")) - before)


def test_without_a_checkpointer_an_interrupt_says_so(worker, log):
    with pytest.raises(RuntimeError, match="needs a checkpointer"):
        calling(flows.run_review).invoke([log])


def test_a_graph_with_a_thread_of_its_own_is_left_alone(worker, thread):
    graph, own = chain(lambda state: {"out": flows.ask("ok?").result()}, checkpointer=InMemorySaver()), new_thread()

    @entrypoint(checkpointer=RedisSaver())
    def flow(answer):
        assert "__interrupt__" in graph.invoke({"given": 0}, own)
        return graph.invoke(lg.Command(resume=answer), own)["out"]

    assert flow.invoke("yes", thread) == ["yes"]


def test_a_graph_with_its_own_saver_remembers_under_the_callers_thread_id(worker, thread):
    graph = chain(lambda state: {"out": state.get("out", 0) + 1}, checkpointer=InMemorySaver())
    flow = entrypoint(RedisSaver())(lambda _: graph.invoke({"given": 0}, thread)["out"])
    assert [flow.invoke(0, thread) for _ in range(2)] == [1, 2]


def test_a_graph_with_its_own_saver_is_part_of_the_run_if_it_is_handed_the_config(worker, thread):
    graph = chain(lambda state: {"out": lg.interrupt("ok?")}, checkpointer=InMemorySaver())
    flow = entrypoint(RedisSaver())(lambda _, config: graph.invoke({"given": 0}, config)["out"])
    assert answer_all(flow, flow.invoke(0, thread), thread) == (["ok?"], 1)


def test_its_stream_gives_updates_by_default_as_it_does_elsewhere(worker):
    graph = chain(lambda state: {"out": 1})
    assert entrypoint()(lambda _: list(graph.stream({"given": 0}))).invoke(0) == [{"n0": {"out": 1}}]


def test_it_may_have_a_subgraph_that_keeps_no_checkpoints(worker, thread):
    graph = chain(chain(lambda state: {"out": 1}, checkpointer=False))
    assert entrypoint(RedisSaver())(lambda _: graph.invoke({"given": 0})["out"]).invoke(0, thread) == 1


def test_it_inherits_the_config_and_the_store(worker):
    def node(state, config, runtime):
        return {"out": [config["configurable"]["tenant"], runtime.store]}

    store = RedisStore()
    flow = entrypoint(store=store)(lambda _: chain(node).invoke({"given": 0})["out"])
    assert flow.invoke(0, new_thread(tenant="acme")) == ["acme", store]


def test_its_own_context_config_and_store_reach_the_tasks_that_it_calls(worker):
    def node(state):
        flows.remember("inner").result()
        return {"out": flows.surroundings().result()}

    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        graph, config = chain(node, store=RedisStore()), {"configurable": {"tenant": "inner"}}
        return graph.invoke({"given": 0}, config, context=Context("inner"))["out"]

    thread = new_thread(tenant="outer")
    out = flow.invoke(0, thread, context=Context("outer"))
    assert out == (Context("inner"), "inner", thread["configurable"]["thread_id"])
    assert RedisStore().get(("notes",), "latest").value == {"value": "inner"}
