"""`with_options` changes a call, and not which task it is."""

import asyncio

import pytest

from funcgraph_dist import (
    CachePolicy,
    Command,
    InMemoryCache,
    InMemorySaver,
    Limit,
    NodeTimeoutError,
    RetryPolicy,
    entrypoint,
    interrupt,
    task,
)
from tests.flows.tenants import doze, fail, note

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, max_attempts=5)


@pytest.mark.parametrize(
    ("options", "tries"),
    [
        ({}, 2),
        ({"priority": 3}, 2),
        ({"retry_policy": AT_ONCE}, 5),
        ({"retry_policy": None}, 1),
        ({"retry_policy": AT_ONCE._replace(retry_on=KeyError)}, 1),
        ({"retry_policy": AT_ONCE._replace(retry_on=lambda error: error.args[0] < 4)}, 4),
    ],
)
def test_a_call_has_its_own_retry_policy(mode, log, options, tries):
    with pytest.raises(ConnectionError):
        entrypoint()(lambda _: fail.with_options(**options)(log).result()).invoke(0)
    assert log.count("tried") == tries
    assert fail.retry_policy[0].max_attempts == 2


@pytest.mark.parametrize("longer", [30, None])
def test_a_resume_can_give_a_call_more_time(mode, thread, longer):
    options = {"timeout": 0.01}

    @entrypoint(checkpointer=InMemorySaver())
    async def flow(_):
        return await doze.with_options(**options).with_options(priority=1)(0.2)

    with pytest.raises(NodeTimeoutError) as raised:
        asyncio.run(flow.ainvoke(0, thread))
    assert raised.value.run_timeout == 0.01
    options["timeout"] = longer
    assert asyncio.run(flow.ainvoke(None, thread)) == "woke"


def test_options_are_no_part_of_a_calls_record_or_cache_entry(mode, log, thread):
    options = {}

    @entrypoint(checkpointer=InMemorySaver(), cache=InMemoryCache(), cache_policy=CachePolicy())
    def flow(_):
        first = note.with_options(**options)(log, "once").result()
        interrupt("Go on?")
        return first, note.with_options(priority=-1)(log, "once").result()

    flow.invoke(0, thread)
    options.update(priority=9, limit=Limit("other", concurrency=1), queue="nobody", retry_policy=AT_ONCE)
    assert flow.invoke(Command(resume=True), thread) == ("once", "once")
    assert log.lines() == ["once"]


def test_a_call_goes_to_its_own_queue(fleet, log):
    fleet.start_worker("-Q", "elsewhere", include=["tests.flows.tenants"])
    assert entrypoint()(lambda _: note.with_options(queue="elsewhere")(log, "ran").result()).invoke(0) == "ran"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"name": "x"}, TypeError, "cannot change 'name'. It takes queue, priority"),
        ({"priority": 101}, ValueError, "priority must be between"),
        ({"queue": "a,b"}, ValueError, "No worker could serve"),
        ({"timeout": 1}, ValueError, "cannot have a timeout"),
        ({"limit": 3}, TypeError, "limit cannot be a int"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        note.with_options(**options)


def test_a_local_task_cannot_be_given_a_queue():
    with pytest.raises(ValueError, match="local=True and a queue"):
        task(local=True)(print).with_options(queue="gpu")
