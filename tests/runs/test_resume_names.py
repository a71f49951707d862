"""A resume that lacks the context or the config entries of its run is refused by name."""

from dataclasses import dataclass, field

import pydantic
import pytest

from funcgraph_dist import Command, RedisSaver, entrypoint, get_config, interrupt
from tests.flows.cli import reports_what_it_has as flow
from tests.forms import both_forms
from tests.harness import new_thread

YES = Command(resume=True)


def plus(thread, **entries):
    return {"configurable": {"thread_id": thread["configurable"]["thread_id"], **entries}}


@both_forms
@pytest.mark.parametrize("method", ["invoke", "stream", "start"])
def test_what_is_lacking_is_named_and_nothing_changes(mode, via, thread, method):
    flow.invoke(0, plus(thread, region="eu", unset=None, stream_tokens=True), context={"env": "staging", "user": "a"})
    before = flow.get_state(thread)
    for config, context, named in [
        (thread, None, "context, context.env, context.user, configurable.region,"),
        (plus(thread, region="eu"), {"user": "a"}, "context.env,"),
        (plus(thread, region=None), {"env": "staging", "user": "a"}, "configurable.region,"),
    ]:
        for input in (YES, None):
            with pytest.raises(ValueError, match=f"was given {named} which this resume lacks"):
                list(getattr(via(flow), method)(input, config, context=context))
    assert (flow.get_state(thread), flow.attach(thread).status) == (before, "paused")
    result = flow.start(YES, plus(thread, region="us"), context={"env": "staging", "user": "b"}).result(30)
    assert (result["context"], result["own"]) == ({"env": "staging", "user": "b"}, {"region": "us"})


@pytest.mark.parametrize("without", [True, ["context", "configurable.region"], ["context", "region"]])
@pytest.mark.parametrize("method", ["invoke", "start"])
def test_going_on_without_is_explicit_and_tasks_do_not_see_the_waiver(distributed, thread, without, method):
    flow.start(0, plus(thread, region="eu"), context={"env": "staging"}).result(30)
    with pytest.raises(ValueError, match=r"given configurable\.region,"):
        flow.invoke(YES, plus(thread, resume_without=["context"]))
    with pytest.raises(ValueError, match="list of names"):
        flow.invoke(YES, plus(thread, resume_without="context"))
    getattr(flow, method)(YES, plus(thread, resume_without=without))
    result = flow.attach(thread).result(30)
    assert (result["context"], result["own"]) == (None, {})


def test_no_value_stays_in_redis(fleet, thread):
    asks = entrypoint(checkpointer=RedisSaver())(lambda _: interrupt("?"))
    asks.invoke(0, plus(thread, region="hush-1"), context={"key": "hush-2"})
    client = fleet.redis.client
    hashes = repr([client.hgetall(key) for key in client.scan_iter(_type="hash")])
    assert "context.key" in hashes
    assert "hush" not in hashes


@dataclass
class Plain:
    user: str
    env: str = "production"
    retries: int = 3
    notes: list = field(default_factory=list)


class Model(pydantic.BaseModel):
    user: str
    env: str = "production"
    retries: int = 3
    notes: list = pydantic.Field(default_factory=list)


@pytest.mark.parametrize("schema", [Plain, Model])
@pytest.mark.parametrize("as_object", [True, False])
def test_a_field_may_not_fall_back_to_its_default(embedded, thread, schema, as_object):
    @entrypoint(checkpointer=RedisSaver(), context_schema=schema)
    def deploy(_, runtime):
        interrupt("?")
        return runtime.context.env

    first = {"user": "a", "env": "staging", "retries": 3}
    deploy.invoke(0, thread, context=schema(**first) if as_object else first)
    for partial in ({"user": "a"}, schema(user="a")):
        with pytest.raises(ValueError, match=r"given context\.env,"):
            deploy.invoke(YES, thread, context=partial)
    assert deploy.invoke(YES, thread, context={"user": "a", "env": "staging"}) == "staging"


def test_a_fork_needs_what_its_checkpoints_run_had_and_new_input_needs_nothing(embedded, thread):
    flow.invoke(0, thread, context={"env": "staging"})
    old = flow.get_state(thread).config
    flow.invoke(1, thread)
    assert flow.invoke(YES, thread)["context"] is None
    with pytest.raises(ValueError, match=r"context\.env"):
        flow.invoke(None, old)
    assert "__interrupt__" in flow.invoke(None, old, context={"env": "staging"})


@pytest.mark.parametrize("method", ["invoke", "start"])
def test_settings_are_kept_unless_the_resume_has_its_own(distributed, method):
    settings = {"max_concurrency": 2, "recursion_limit": 7, "tags": ["a"], "metadata": {"team": "x"}}
    own = {"max_concurrency": 5, "tags": ["b"], "metadata": {"team": "y"}}
    for given in ({}, own):
        flow.invoke(0, (thread := new_thread()) | settings)
        flow.invoke(None, thread)
        getattr(flow, method)(YES, thread | given)
        assert flow.attach(thread).result(30)["settings"] == settings | given


def test_a_resume_after_a_failure_is_checked_too(embedded, thread):
    fails = entrypoint(checkpointer=RedisSaver())(lambda _: 1 / get_config()["configurable"].get("n", 1))
    with pytest.raises(ZeroDivisionError):
        fails.invoke(0, plus(thread, n=0))
    with pytest.raises(ValueError, match=r"configurable\.n"):
        fails.invoke(None, thread)
    assert fails.invoke(None, plus(thread, n=2)) == 0.5
