"""Entrypoints invoked from bodies and from tasks."""

import pytest

from funcgraph_dist import Command, InMemoryStore, RedisSaver, entrypoint, interrupt
from tests.flows import nested
from tests.flows.basic import Declined, decline, echo, logged
from tests.forms import both_forms
from tests.harness import new_thread

SAVER = RedisSaver()


def in_task(task):
    return lambda value: task(value).result()


@both_forms
@pytest.mark.parametrize(
    "review",
    [nested.review.invoke, in_task(nested.review_in_task), in_task(nested.areview_in_task)],
    ids=["body", "task", "async task"],
)
def test_a_nested_entrypoint_pauses_and_resumes_with_its_caller(mode, via, log, thread, review):
    flow = via(entrypoint(checkpointer=SAVER)(lambda log: review(log)))
    assert flow.invoke(log, thread)["__interrupt__"][0].value == "publish?"
    assert flow.invoke(Command(resume="yes"), thread) == "yes"
    assert log.lines() == ["drafted"]


@pytest.mark.parametrize("remember", [nested.remember.invoke, in_task(nested.remember_in_task)], ids=["body", "task"])
def test_it_inherits_the_store_and_the_context(distributed, remember):
    store = InMemoryStore()
    entrypoint(store=store)(lambda key: remember(key)).invoke("a", context="ann")
    assert store.get(("seen",), "a").value == {"by": "ann"}


def test_its_own_store_and_context_come_first(distributed):
    outer, own = InMemoryStore(), InMemoryStore()
    inner = entrypoint(store=own)(lambda _, store, runtime: (store, runtime.context))
    assert entrypoint(store=outer)(lambda _: inner.invoke(0, context="own")).invoke(0, context="outer") == (own, "own")


@pytest.mark.parametrize("total", [nested.total.invoke, in_task(nested.total_in_task)], ids=["body", "task"])
def test_only_checkpointer_true_keeps_previous(distributed, thread, total):
    forgetful = entrypoint()(lambda number, previous: previous)
    flow = entrypoint(checkpointer=SAVER)(lambda number: (total(number), total(number), forgetful.invoke(number)))
    assert [flow.invoke(number, thread) for number in (1, 10)] == [(1, 2, None), (12, 22, None)]
    assert flow.invoke(1, new_thread()) == (1, 2, None)
    with pytest.raises(RuntimeError, match="can only be nested"):
        nested.total.invoke(1, thread)


def test_checkpointer_false_opts_out(distributed, thread):
    inner = entrypoint(checkpointer=False)(lambda _: nested.ask("?").result())
    with pytest.raises(RuntimeError, match="no checkpointer"):
        entrypoint(checkpointer=SAVER)(lambda _: inner.invoke(0)).invoke(0, thread)


def test_a_finished_one_does_not_run_again_on_resume(distributed, log, thread):
    inner = entrypoint()(lambda word: log.add(word))
    flow = entrypoint(checkpointer=SAVER)(lambda _: (inner.batch(["a", "b", "c"]), nested.ask("?").result()))
    flow.invoke(0, thread)
    assert flow.invoke(Command(resume=0), thread) == ([1, 1, 1], 0)


def test_with_a_checkpointer_and_a_thread_of_its_own_it_is_a_separate_run(distributed, thread):
    inner, its_thread = entrypoint(checkpointer=SAVER)(lambda number, previous: number + (previous or 0)), new_thread()
    flow = entrypoint(checkpointer=SAVER)(lambda _, config: (inner.invoke(1, its_thread), inner.invoke(1, config)))
    assert [flow.invoke(0, thread) for _ in range(2)] == [(1, 1), (2, 1)]
    assert inner.get_state(its_thread).values == 2


def test_its_failure_can_be_caught_and_it_cannot_be_resumed_alone(distributed):
    inner = entrypoint()(lambda code: decline(code).result())

    @entrypoint()
    def flow(code):
        with pytest.raises(Declined):
            inner.invoke(code)
        with pytest.raises(RuntimeError, match="Resume the outer"):
            inner.invoke(Command(resume=1))
        return echo("went on").result()

    assert flow.invoke(402) == "went on"


@entrypoint()
def inner(number):
    return echo(number).result() + 1


@both_forms
def test_its_chunks_are_shown_only_with_subgraphs(distributed, via):
    @entrypoint()
    def outer(number):
        return inner.invoke(number)

    assert list(via(outer).stream(1)) == [{"outer": 2}]
    chunks = [([part.partition(":")[0] for part in ns], data) for ns, data in via(outer).stream(1, subgraphs=True)]
    assert chunks == [(["outer"], {"echo": 1}), (["outer"], {"inner": 2}), ([], {"outer": 2})]


@both_forms
@pytest.mark.parametrize("pause_at", [{"echo": 1}, {"inner": 2}, None], ids=["first", "last", "after"])
def test_a_caller_that_streams_it_gets_the_same_chunks_on_replay(distributed, via, log, thread, pause_at):
    @entrypoint(checkpointer=SAVER)
    def outer(number):
        logged(log, "sibling")
        chunks = []
        for chunk in inner.stream(number):
            chunks.append(interrupt(chunk) if chunk == pause_at else chunk)
        return chunks, interrupt("?")

    output = via(outer).invoke(1, thread)
    while isinstance(output, dict):
        if pause_at is None:  # as after an hour's pause
            assert distributed.redis.client.delete(f"{{{distributed.namespace}}}:events:{outer.attach(thread).id}")
        output = via(outer).invoke(Command(resume=output["__interrupt__"][0].value), thread)
    assert output == ([{"echo": 1}, {"inner": 2}], "?")


def test_a_streamed_one_that_pauses_goes_on_after_the_chunks_it_gave(distributed, log, thread):
    @entrypoint(checkpointer=SAVER)
    async def outer(log):
        return [chunk async for chunk in nested.review.astream(log)]

    outer.invoke(log, thread)
    assert outer.invoke(Command(resume="yes"), thread) == [{"logged": "drafted"}, {"ask": "yes"}, {"review": "yes"}]
