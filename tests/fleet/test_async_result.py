"""`future.async_result` is Celery's own view of a call."""

import celery.exceptions
import pytest
from celery.result import AsyncResult

from funcgraph_dist import RedisSaver, entrypoint
from tests.flows.basic import Declined, decline, echo, held


def test_it_follows_the_call(mode, log):
    @entrypoint()
    def flow(_):
        result = held(log, (1, 2)).async_result
        assert isinstance(result, AsyncResult)
        log.wait_for("held")
        assert result.state == "STARTED"
        with pytest.raises(celery.exceptions.TimeoutError):
            result.get(timeout=0.01)
        log.add("go")
        return result.get(), result.state

    assert flow.invoke(0) == ((1, 2), "SUCCESS")


def test_a_failure_is_raised_with_its_class_and_traceback(distributed):
    result = entrypoint()(lambda _: decline(402).async_result).invoke(0)
    with pytest.raises(Declined, match="402"):
        result.get()
    assert result.state == "FAILURE"
    assert "in decline" in result.traceback


READER = """
    import sys
    from workers import app

    large, running = map(app.AsyncResult, sys.argv[1:])
    print(len(large.get()), large.state, running.state)
    print(running.get(), running.state)
"""


def test_any_process_that_has_the_id_can_wait_for_it(distributed, log, spawn, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        futures = echo("x" * 100_000), held(log, {1})
        log.wait_for("held")
        reader = spawn(READER, *(future.async_result.id for future in futures))
        reader.wait_until(reader.stdout, "it had read the first")
        log.add("go")
        return reader.result()

    assert flow.invoke(0, thread) == "100000 SUCCESS STARTED\n{1} SUCCESS\n"
