"""Entrypoints invoked from bodies and from tasks."""

import asyncio
import threading

import pytest

from funcgraph_dist import Command, InMemoryStore, RedisSaver, entrypoint, interrupt, task
from tests.flows import nested
from tests.flows.basic import Declined, decline, echo, logged
from tests.flows.replay import AT_ONCE, ask, flaky, held, stamp
from tests.forms import both_forms
from tests.harness import PATIENCE, new_thread, wait_for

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


def test_chunks_written_before_a_pause_are_given_once(distributed, log, thread):
    @entrypoint()
    def writes(log, writer):
        writer("a")
        writer(nested.speak(log, ["a", "a"]).result())
        writer(nested.speak_and_ask().result())

    flow = entrypoint(checkpointer=SAVER)(lambda log: list(writes.stream(log, stream_mode="custom")))
    flow.invoke(log, thread)
    assert flow.invoke(Command(resume="a"), thread) == ["a", "a1", "a1", "spoken", "a", "a"]


@pytest.mark.parametrize("retry_policy", [AT_ONCE, None], ids=["retried", "resumed"])
def test_chunks_of_a_task_that_failed_give_way_to_those_of_its_next_try(distributed, log, thread, retry_policy):
    @entrypoint()
    def writes(log, writer):
        writer("begin")
        nested.speak(log, ["a"]).result()
        nested.speak(log, ["b", "c"], failures=1).result()

    @entrypoint(checkpointer=SAVER, retry_policy=retry_policy)
    def flow(log):
        return [stamp(log, chunk).result() for chunk in writes.stream(log, stream_mode="custom")], interrupt("?")

    if not retry_policy:
        with pytest.raises(ValueError):
            flow.invoke(log, thread)
    flow.invoke(log if retry_policy else None, thread)
    assert flow.invoke(Command(resume=0), thread) == (["begin#1", "a1#1", "b2#1", "c2#1"], 0)


@pytest.mark.parametrize("retry_policy", [AT_ONCE, None], ids=["retried", "resumed"])
@pytest.mark.parametrize("pause_at", [None, "begin3", "a1", "middle3"])
def test_a_failed_bodys_own_chunks_give_way_too_and_keep_their_places(distributed, log, thread, retry_policy, pause_at):
    @entrypoint()
    def writes(log, writer):
        tries = min(3, log.add("try"))
        writer(f"begin{tries}")
        nested.speak(log, ["a"]).result()
        writer(f"middle{tries}")
        nested.speak(log, ["b"]).result()
        if tries < 3:
            writer("giving up")
            nested.speak(log, ["c"]).result()
            raise ValueError
        nested.speak(log, ["c"]).result()

    @entrypoint(checkpointer=SAVER, retry_policy=retry_policy)
    def flow(log):
        chunks = [
            interrupt(each) if each == pause_at and log.count("try") > 2 else each
            for each in writes.stream(log, stream_mode="custom")
        ]
        return chunks, interrupt("?")

    for input in () if retry_policy else (log, None):
        with pytest.raises(ValueError):
            flow.invoke(input, thread)
    output = flow.invoke(log if retry_policy else None, thread)
    while isinstance(output, dict):
        output = flow.invoke(Command(resume=output["__interrupt__"][0].value), thread)
    assert output == (["begin3", "a1", "middle3", "b1", "c1"], "?")


def test_chunks_of_a_failure_that_was_caught_are_given_again(distributed, log, thread):
    writes = entrypoint()(lambda log: nested.speak(log, ["a"], failures=1).result())

    @entrypoint(checkpointer=SAVER)
    def flow(log):
        chunks = []
        with pytest.raises(ValueError):
            chunks.extend(writes.stream(log, stream_mode="custom"))
        return chunks, interrupt("?")

    flow.invoke(log, thread)
    assert flow.invoke(Command(resume=0), thread) == (["a1"], 0)


async def gathered(flow, inputs):
    return await asyncio.gather(*map(flow.ainvoke, inputs))


@pytest.mark.parametrize("way", ["batch", "abatch", "gather"])
def test_one_pause_has_the_questions_of_all_that_run_side_by_side(distributed, log, thread, way):
    first_has_paused = threading.Event()

    @entrypoint()
    def asker(n):
        assert n == 0 or first_has_paused.wait(PATIENCE)
        try:
            return ask(log, n).result()
        finally:
            first_has_paused.set()

    async def body(inputs):
        return await (asker.abatch(inputs) if way == "abatch" else gathered(asker, inputs))

    flow = entrypoint(checkpointer=SAVER)((lambda inputs: asker.batch(inputs)) if way == "batch" else body)
    answers = {each.id: -each.value for each in flow.invoke([0, 1, 2], thread)["__interrupt__"]}
    assert len(answers) == 3
    assert flow.invoke(Command(resume=answers), thread) == [0, -1, -2]


def test_one_that_is_running_when_its_caller_fails_is_stopped(distributed, log):
    threads = []

    @entrypoint()
    def side(fails):
        if fails:
            log.wait_for("slow")
            raise ValueError
        threads.append(threading.current_thread())
        held(log, "slow").result()

    @entrypoint()
    async def flow(inputs):
        await gathered(side, inputs)

    async def main():
        with pytest.raises(ValueError):
            await flow.ainvoke([False, True])
        await asyncio.to_thread(wait_for, lambda: not threads[0].is_alive(), 5)

    try:
        asyncio.run(main())
    finally:
        log.add("free slow")


BLOCKING = {
    "invoke": lambda flow, input: flow.invoke(input),
    "stream": lambda flow, input: list(flow.stream(input)),
    "batch": lambda flow, input: flow.batch([input]),
}


@pytest.mark.parametrize("way", BLOCKING)
def test_an_async_body_may_block_on_it_and_its_caught_failure_stays_one(distributed, log, thread, way):
    shaky = entrypoint()(lambda label: flaky(log, label).result())

    @entrypoint(checkpointer=SAVER)
    async def flow(_):
        with pytest.raises(ValueError):
            BLOCKING[way](shaky, "work")
        return BLOCKING[way](inner, 1), interrupt("?")

    flow.invoke(0, thread)
    expected = {"invoke": 2, "stream": [{"echo": 1}, {"inner": 2}], "batch": [2]}[way]
    assert flow.invoke(Command(resume=0), thread) == (expected, 0)
    assert log.count("work") == 1


@pytest.mark.parametrize("way", BLOCKING)
def test_an_async_task_may_not_block_its_shared_loop_on_it(distributed, way):
    @task(local=True)
    async def blocks():
        return BLOCKING[way](inner, 1)

    with pytest.raises(asyncio.InvalidStateError, match="ainvoke"):
        entrypoint()(lambda _: blocks().result()).invoke(0)


def test_a_task_that_streams_it_loses_no_chunk_when_the_run_fails_meanwhile(distributed, log, thread):
    @entrypoint(checkpointer=SAVER)
    def flow(log):
        chunks = nested.listen(log)
        log.wait_for("streaming")
        if log.add("leg") == 1:
            raise ValueError
        log.add("speak")
        return chunks.result()

    with pytest.raises(ValueError):
        flow.invoke(log, thread)
    assert flow.invoke(None, thread) == ["late"]


def test_streams_in_a_task_group_all_get_to_their_questions(distributed, log, thread):
    first_has_paused = threading.Event()

    @entrypoint()
    async def asker(n):
        assert n == 0 or await asyncio.to_thread(first_has_paused.wait, PATIENCE)
        try:
            return await ask(log, n)
        finally:
            first_has_paused.set()

    async def read(n):
        return [chunk async for chunk in asker.astream(n, stream_mode="values")]

    @entrypoint(checkpointer=SAVER)
    async def flow(inputs):
        async with asyncio.TaskGroup() as group:
            readers = [group.create_task(read(n)) for n in inputs]
        return [each.result() for each in readers]

    answers = {each.id: -each.value for each in flow.invoke([0, 1], thread)["__interrupt__"]}
    assert flow.invoke(Command(resume=answers), thread) == [[0], [-1]]
