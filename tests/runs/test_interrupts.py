"""Pausing for answers: in bodies and in tasks, one question or many."""

import asyncio
import contextlib

import pydantic
import pytest

from funcgraph_dist import Command, EmptyInputError, InMemorySaver, RedisCache, RedisSaver, entrypoint, interrupt
from tests.flows.replay import aask, aheld, ask, cached_top, echo, stamp
from tests.harness import run_python


def asked(result):
    return {each.value: each.id for each in result["__interrupt__"]}


def deep_flow():
    @entrypoint(checkpointer=RedisSaver(), cache=RedisCache())
    def deep(log):
        return cached_top(log).result()

    return deep


def answer_deep_flow(thread):
    return list(deep_flow().stream(Command(resume="yes"), thread))[-1]


@pytest.mark.slow
def test_question_in_a_retried_task_under_a_cached_parent_is_answered_by_another_process(distributed, log, thread):
    assert list(asked(deep_flow().invoke(log, thread))) == ["deep?"]
    assert run_python(answer_deep_flow, thread) == {"deep": ["side#1", ["pay#1", "yes"]]}
    ran = log.lines()
    assert deep_flow().invoke(log, thread) == ["side#1", ["pay#1", "yes"]]
    assert log.lines() == ran


@pytest.mark.parametrize("asker", [ask, aask])
def test_questions_are_answered_by_id_in_any_order_and_unanswered_tasks_rest(asker, mode, log, thread):
    @entrypoint(checkpointer=InMemorySaver())
    async def flow(log):
        return await asyncio.gather(*(asker(log, name) for name in "abc"))

    ids = asked(flow.invoke(log, thread))
    assert asked(flow.invoke(Command(resume={ids["c"]: 3}), thread)) == {"a": ids["a"], "b": ids["b"]}
    assert [log.count(f"ask {name}") for name in "abc"] == [1, 1, 2]
    assert flow.invoke(Command(resume={ids["b"]: None, ids["a"]: 1}), thread) == [1, None, 3]


def test_refused_answers_change_nothing(distributed, log, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(log):
        return [future.result() for future in [ask(log, name) for name in "abc"]]

    with pytest.raises(EmptyInputError, match="never run"):
        flow.invoke(Command(resume="yes"), thread)
    ids = asked(flow.invoke(log, thread))
    flow.invoke(Command(resume={ids["a"]: 1}), thread)
    before = flow.get_state(thread), log.lines()
    for resume, error in [({"f" * 32: 0, ids["b"]: 0}, ValueError), ({ids["a"]: 0}, ValueError), (0, RuntimeError)]:
        with pytest.raises(error):
            flow.invoke(Command(resume=resume), thread)
    assert (flow.get_state(thread), log.lines()) == before
    assert flow.invoke(Command(resume={ids["b"]: 2, ids["c"]: 3}), thread) == [1, 2, 3]
    with pytest.raises(ValueError, match="not waiting"):
        flow.invoke(Command(resume="again"), thread)


def test_same_question_in_two_branches_gets_each_its_own_answers(distributed, thread):
    async def collect():
        items = []
        while (item := interrupt("more?")) != "no":
            items.append(item)
        return items

    @entrypoint(checkpointer=RedisSaver())
    async def flow(_):
        return await asyncio.gather(collect(), collect())

    first, second = flow.invoke(0, thread)["__interrupt__"]
    again = flow.invoke(Command(resume={first.id: "a", second.id: "b"}), thread)["__interrupt__"]
    assert flow.invoke(Command(resume={each.id: "no" for each in again}), thread) == [["a"], ["b"]]


class Verdict(pydantic.BaseModel):
    score: int


def test_response_schema_refuses_an_answer_and_asks_again(distributed, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        return interrupt("score?", response_schema=Verdict)

    (question,) = flow.invoke(0, thread)["__interrupt__"]
    assert question.response_schema == Verdict.model_json_schema()
    with pytest.raises(pydantic.ValidationError):
        flow.invoke(Command(resume={"score": "high"}), thread)
    assert flow.get_state(thread).interrupts == (question,)
    assert flow.invoke(Command(resume={"score": "7"}), thread) == Verdict(score=7)


def test_pause_is_no_failure_to_fall_back_from(distributed, log, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(log):
        with contextlib.suppress(Exception):
            if not ask(log, "go?").exception():
                return "approved"
        return stamp(log, "fallback").result()

    assert list(asked(flow.invoke(log, thread))) == ["go?"]
    assert flow.invoke(Command(resume="yes"), thread) == "approved"
    assert log.count("fallback") == 0


def test_call_in_a_finally_block_waits_for_the_resume(distributed, log, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(log):
        try:
            return interrupt("go?")
        finally:
            stamp(log, "unlock").result()

    flow.invoke(log, thread)
    assert log.lines() == []
    assert flow.invoke(Command(resume="yes"), thread) == "yes"
    assert log.lines() == ["unlock"]


def test_pause_in_a_task_group_neither_cancels_its_calls_nor_cleans_up(distributed, log, thread):
    async def worker():
        try:
            return await aheld(log, "work")
        finally:
            log.add("free work")
            await stamp(log, "unlock")

    async def asker():
        return await ask(log, "go?")

    @entrypoint(checkpointer=RedisSaver())
    async def flow(_):
        async with asyncio.TaskGroup() as group:
            branches = [group.create_task(worker()), group.create_task(asker())]
        return [branch.result() for branch in branches]

    flow.invoke(0, thread)
    assert (log.count("cancelled work"), log.count("unlock")) == (0, 0)
    assert flow.invoke(Command(resume="yes"), thread) == ["work#1", "yes"]
    assert log.count("unlock") == 1


def test_question_of_a_call_that_nobody_awaited_still_pauses(distributed, log, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(log):
        ask(log, "go?").add_done_callback(lambda future: log.add(future.result()))
        return echo("end").result()

    assert list(asked(flow.invoke(log, thread))) == ["go?"]
    assert flow.invoke(Command(resume="yes"), thread) == "end"
    assert log.count("yes") == 1


def test_new_input_drops_the_old_questions(distributed, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        return interrupt("go?")

    old, new = (asked(flow.invoke(0, thread))["go?"] for _ in range(2))
    with pytest.raises(ValueError, match=old):
        flow.invoke(Command(resume={old: "stale"}), thread)
    assert flow.invoke(Command(resume={new: "fresh"}), thread) == "fresh"


async def asks_itself(log):
    return interrupt("go?")


async def asks_a_task(log):
    return await ask(log, "go?")


async def asks_in_a_group(log):
    async with asyncio.TaskGroup() as group:
        group.create_task(asks_a_task(log))


async def asks_in_a_stream(log):
    return [chunk async for chunk in entrypoint()(asks_a_task).astream(log)]


async def asks_in_a_batch(log):
    async def item(asks):
        return await asks_itself(log) if asks else await asyncio.sleep(0.03)

    return await entrypoint()(item).abatch([True, False])


async def asks_and_tidies_up(log):
    try:
        return await ask(log, "go?")
    finally:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("asker", [asks_in_a_stream, asks_in_a_batch, asks_and_tidies_up])
def test_pause_that_is_slow_to_reach_its_task_group_cancels_no_call(asker, distributed, log, thread):
    async def worker():
        try:
            return await aheld(log, "work")
        finally:
            asyncio.get_running_loop().call_later(0.05, log.add, "free work")  # a cancel would get there first

    @entrypoint(checkpointer=RedisSaver())
    async def flow(log):
        async with asyncio.TaskGroup() as group:
            working = group.create_task(worker())
            await asyncio.to_thread(log.wait_for, "work")
            group.create_task(asker(log))
        return working.result()

    flow.invoke(log, thread)
    assert log.count("cancelled work") == 0
    assert flow.invoke(Command(resume="yes"), thread) == "work#1"


@pytest.mark.parametrize(
    "asker",
    [
        asks_in_a_group,
        asks_in_a_stream,
        asks_in_a_batch,
        lambda log: ask(log, "go?"),
        asks_itself,
        asks_a_task,
        lambda log: asyncio.wait_for(ask(log, "go?"), 30),
        lambda log: asyncio.wait_for(asks_a_task(log), 30),
        lambda log: asyncio.gather(asyncio.shield(asks_a_task(log))),
        lambda log: entrypoint()(asks_itself).ainvoke(log),
    ],
    ids=[
        "group",
        "stream",
        "batch",
        "task",
        "coroutine",
        "task in a coroutine",
        "wait_for",
        "wait_for of a coroutine",
        "gather of a shield",
        "entrypoint",
    ],
)
def test_pause_that_gather_returns_as_a_value_is_not_acted_on(asker, distributed, log, thread):
    async def sibling():
        await echo(0)
        await stamp(log, "sibling")

    @entrypoint(checkpointer=RedisSaver())
    async def flow(log):
        results = await asyncio.gather(asker(log), sibling(), return_exceptions=True)
        if not any(isinstance(each, Exception) for each in results):
            return await stamp(log, "publish")

    assert list(asked(flow.invoke(log, thread))) == ["go?"]
    assert (log.count("sibling"), log.count("publish")) == (1, 0)
    assert flow.invoke(Command(resume="yes"), thread) == "publish#1"
