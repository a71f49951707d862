"""`future.async_result` is Celery's own view of a call."""

from datetime import UTC, datetime, timedelta

import celery.exceptions
import pytest
from celery.result import AsyncResult, ResultSet

from funcgraph_dist import RedisSaver, RunCancelledError, entrypoint
from tests.flows import sent
from tests.flows.basic import Declined, ask, decline, echo, held, logged
from tests.harness import PATIENCE, Log, new_thread, wait_for
from workers import app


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


def test_its_other_methods_and_result_sets(mode):
    @entrypoint()
    def flow(_):
        good, bad, heard = echo(1).async_result, decline(402).async_result, []
        good.then(heard.append)
        both = ResultSet([good, bad])
        assert both.get(PATIENCE, propagate=False)[0] == 1
        assert (both.ready(), both.failed(), both.successful(), both.completed_count()) == (True, True, False, 1)
        assert (good.ready(), good.failed(), good.traceback, bad.failed(), heard) == (True, False, None, True, [good])
        assert (good.name, good.retries, good.args, good.children) == ("tests.flows.basic.echo", 0, None, None)
        assert abs(datetime.now(UTC) - good.date_done) < timedelta(seconds=PATIENCE)
        good.forget()
        good.revoke()
        assert (good.exists(), good.get(), app.AsyncResult(f"{good.id}9").exists()) == (True, 1, False)
        with pytest.raises(NotImplementedError, match="join"):
            both.join_native()
        with pytest.raises(celery.exceptions.ImproperlyConfigured, match="on_message"):
            echo(2).async_result.get(on_message=print)

    flow.invoke(0)


def test_get_does_not_hang_on_a_question_or_block_the_loop(mode, thread, log):
    advice, value = entrypoint()(lambda _: sent.block_on_child(log).result()).invoke(0)
    assert ("would block the event loop" in advice, value) == (True, 1)

    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        with pytest.raises(RuntimeError, match="has asked a question"):
            ask("Sure?").async_result.get(PATIENCE)

    assert "__interrupt__" in flow.invoke(0, thread)


def test_revoke_stops_the_calls_below_too_and_a_resume_runs_them(mode, log, thread):
    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        call = sent.hold_child(log)
        if not log.count("go"):
            log.wait_for("held")
            child = app.AsyncResult(wait_for(lambda: [line for line in log.lines() if "." in line])[0])
            call.async_result.revoke()
            assert (call.async_result.state, child.state) == ("REVOKED", "REVOKED")
            with pytest.raises(RunCancelledError, match="revoked"):
                call.async_result.get()
        return call.result()

    with pytest.raises(RunCancelledError, match="hold_child' was revoked"):
        flow.invoke(0, thread)
    log.add("go")
    assert flow.invoke(None, thread) == "child"
    assert log.count("held") == 2


@pytest.mark.fleet(lease_seconds=10)
@pytest.mark.parametrize("pool", [(), ("-P", "prefork")], ids=["default", "prefork"])
def test_with_one_slot(fleet, log, tmp_path, pool):
    fleet.start_worker("-c", "1", *pool, include=["tests.harness", "tests.flows.sent"])

    @entrypoint(checkpointer=RedisSaver())
    def flow(_):
        running, queued = held(log, "running"), logged(log, "queued")
        if not log.count("go"):
            log.wait_for("held")
            ResultSet([queued.async_result, running.async_result]).revoke(terminate=True)
            assert isinstance(queued.exception(PATIENCE), RunCancelledError)
        return running.result(), queued.result()

    thread = new_thread()
    with pytest.raises(RunCancelledError, match="revoked"):
        flow.invoke(0, thread)
    if pool:  # The only child is free again, though its task was never released.
        assert entrypoint()(lambda _: echo(1).result(10)).invoke(0) == 1
    log.add("go")
    assert log.count("queued") == 0
    assert flow.invoke(None, thread) == ("running", "queued")

    # Nothing on this worker reads results, so it takes no repr. With one slot, the echo comes after that step.
    reprs = Log(str(tmp_path / "reprs"))
    reprs.add("start")
    entrypoint()(lambda _: sent.show(reprs).result() and echo(1).result()).invoke(0)
    assert reprs.count("repr") == 0
    app.control.enable_events(reply=True, limit=1, timeout=PATIENCE)
    entrypoint()(lambda _: bool(sent.show(reprs).result())).invoke(0)
    reprs.wait_for("repr")

    if pool:  # It starts the run, and leaves the body to a default pool.
        result = app.send_task("tests.flows.sent.count", [0])
        wait_for(lambda: result.state == "STARTED")
        result.forget()  # Otherwise Celery would try to unsubscribe once Redis is gone.
    else:
        assert entrypoint()(lambda _: sent.get_child(3).result(PATIENCE)).invoke(0) == 3
