"""LangGraph's compiled graphs inside our tasks and bodies."""

import pytest
from langgraph import types as lg
from langgraph.checkpoint.memory import InMemorySaver

from funcgraph_dist import Command, RedisSaver, entrypoint
from tests.bridge import flows
from tests.bridge.flows import Context, chain
from tests.harness import new_thread, wait_for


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
