"""Celery's ways of sending a job by its name start a run."""

import sys

import pytest
from celery import chord, group
from celery.exceptions import NotRegistered

from funcgraph_dist import Command, RunCancelledError, StorageError
from tests.fleet.test_celery import celery
from tests.flows import sent
from tests.flows.basic import Declined
from tests.harness import PATIENCE, Process, new_thread, unique, wait_for
from workers import app

ACT, COUNT = "tests.flows.sent.act", "tests.flows.sent.count"


def thread_of(result):
    return {"configurable": {"thread_id": result.id}}


def test_the_run_gives_its_outcome_through_the_async_result(distributed):
    result = app.send_task(ACT, ["hi"], {"context": {"user": 1}})
    assert result.get(PATIENCE) == ("hi", {"user": 1})
    assert (result.state, result.name, bool(result.date_done)) == ("SUCCESS", ACT, True)
    assert sent.act.attach(thread_of(result)).result() == ("hi", {"user": 1})
    result.forget()
    assert result.state == "PENDING"

    failed = app.send_task(ACT, ["fail"], countdown=0.01)
    with pytest.raises(Declined):
        failed.get(PATIENCE)
    assert "in decline" in failed.traceback
    assert group(app.signature(COUNT, [0]) for _ in range(2)).delay().get(PATIENCE) == [1, 1]


def test_an_id_starts_one_run_on_the_thread_that_config_names(distributed):
    config, first = {"config": new_thread()}, unique()
    assert app.send_task(COUNT, [0], config, task_id=first).get(PATIENCE) == 1
    app.AsyncResult(first).forget()  # This is as if its worker had died just after it started the run.
    assert app.send_task(COUNT, [0], config, task_id=first).get(PATIENCE) == 1
    assert app.send_task(COUNT, [0], config).get(PATIENCE) == 2


def test_a_paused_run_can_be_answered_or_revoked(distributed):
    answered, revoked = (app.send_task(ACT, ["ask"]) for _ in range(2))
    wait_for(lambda: answered.state == revoked.state == "PAUSED")
    sent.act.start(Command(resume="yes"), thread_of(answered))
    assert answered.get(PATIENCE) == "yes"
    assert celery("control", "revoke", revoked.id)[0] == 0
    with pytest.raises(RunCancelledError):
        revoked.get(PATIENCE)
    assert revoked.state == "REVOKED"


def test_what_cannot_start_a_run_fails_with_advice(distributed):
    for advice, result in {
        "Call it from an @entrypoint": app.send_task("tests.flows.basic.echo", [1]),
        "one argument": app.send_task(COUNT),
        "no keywords but": app.send_task(COUNT, [0], {"other": 1}),
        "sent.unsaved": app.send_task("tests.flows.sent.unsaved", [0]),
        "with a chain": (app.signature(COUNT, [0]) | app.signature(COUNT)).delay(),
        "with link": app.send_task(COUNT, [0], link=app.signature(COUNT)),
        "with link_error": app.send_task(COUNT, [0], link_error=app.signature("celery.accumulate")),
        "with a chord": chord([app.signature(COUNT, [0])] * 2, app.signature("celery.accumulate")).delay().parent[0],
    }.items():
        with pytest.raises((TypeError, NotRegistered), match=advice):
            result.get(PATIENCE)


def test_embedded_mode_refuses_a_message(embedded):
    with pytest.raises(StorageError, match="embedded mode"):
        app.send_task(COUNT, [0])


@pytest.mark.slow
def test_celery_call_and_beat(distributed, thread):
    code, output = celery("call", COUNT, "--args", "[0]")
    assert (code, app.AsyncResult(output.split()[-1]).get(PATIENCE)) == (0, 1)

    entry = {"task": COUNT, "schedule": 0.2, "args": [0], "kwargs": {"config": thread}}
    with Process() as beat:
        (beat.folder / "timed.py").write_text(
            f"from workers import app\napp.conf.beat_schedule = {{'it': {entry}}}\n"
            "from celery.signals import beat_init\nbeat_init.connect(lambda **_: print('beat began'), weak=False)"
        )
        beat.launch([sys.executable, "-m", "celery", "-A", "timed", "beat"])
        beat.wait_until(lambda: (sent.count.get_state(thread).values or 0) >= 2, "two runs had ended")
        assert "beat began" in beat.output()
