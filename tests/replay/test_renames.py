"""A rename never repeats finished work. Each run begins in another process, which alone declares the old names."""

import pytest

from funcgraph_dist import Command, RedisSaver, ReplayError, RetryPolicy, entrypoint, interrupt, task
from tests.flows.replay import stamp
from tests.harness import new_thread, run_python, wait_for

YES = Command(resume="yes")


def declare(name, how, aliases=()):
    """A flow that refunds through a local task or a nested entrypoint of this name."""

    def refund(given):
        log, ending = given
        receipt = stamp(log, "refund").result()
        if ending == "fails" and log.add("try") == 1:
            raise KeyError
        return interrupt("sure?") and receipt if ending == "asks" else receipt

    refund.__name__ = refund.__qualname__ = name

    @entrypoint(checkpointer=RedisSaver(), retry_policy=RetryPolicy(initial_interval=0, retry_on=OSError))
    def flow(given):
        if given[0].add("leg") == 2:
            raise OSError  # being retried is no excuse
        if how == "task":
            receipt = task(local=True, aliases=aliases)(refund)(given).result()
        elif how == "nested":
            receipt = entrypoint(aliases=aliases)(refund).invoke(given)
        else:
            receipt = list(entrypoint(aliases=aliases)(refund).stream(given, stream_mode="values"))[-1]
        return receipt if given[1] != "returns" else interrupt("go?") and receipt

    return flow


def begin(name, how, log, ending, thread):
    try:
        declare(name, how).invoke([log, ending], thread)
    except KeyError:
        assert ending == "fails"


def choosing(thread, choice):
    return {"configurable": {**thread["configurable"], "on_replay_mismatch": choice}}


@pytest.mark.parametrize(
    ("how", "ending"),
    [("task", "returns"), ("task", "asks"), ("task", "fails"), ("nested", "returns"), ("streamed", "asks")],
)
@pytest.mark.slow
def test_rename_is_refused_until_an_alias_carries_the_old_name_on(how, ending, distributed, log, thread):
    old, new, resume = f"old_{how}_{ending}", f"new_{how}_{ending}", None if ending == "fails" else YES
    run_python(begin, old, how, log, ending, thread)
    for config in (thread, choosing(thread, "reuse")):
        with pytest.raises(ReplayError, match=rf'{new}.*aliases=\["{__name__}.{old}"\]'):
            declare(new, how).invoke(resume, config)
    assert declare(new, how, [f"{__name__}.{old}"]).invoke(resume, thread) == "refund#1"


@pytest.mark.slow
def test_rerun_goes_on(distributed, log, thread):
    run_python(begin, "dropped", "task", log, "returns", thread)
    assert declare("added", "task").invoke(YES, choosing(thread, "rerun")) == "refund#2"


@pytest.mark.slow
def test_task_that_is_still_declared_is_not_taken_for_a_renamed_one(distributed, log, thread):
    begin("first", "task", log, "returns", thread)
    assert declare("second", "task").invoke(YES, thread) == "refund#2"


def test_alias_may_not_be_a_declared_name():
    def one(): ...
    def two(): ...
    def three(): ...

    first, second = (f"{__name__}.{each.__qualname__}" for each in (one, two))
    task(one, aliases=[second])
    for function, aliases in [(two, []), (three, [first]), (three, [second])]:
        with pytest.raises(ValueError, match="alias of"):
            task(function, aliases=aliases)
    with pytest.raises(TypeError, match="list of whole names"):
        task(three, aliases="module.old")


PROGRAM = """
from funcgraph_dist import RedisSaver, entrypoint, task

@task(queue="later", aliases={task_aliases})
def {task}(value):
    return value

@entrypoint(checkpointer=RedisSaver(), aliases={flow_aliases})
def {flow}(value):
    return {task}(value).result()
"""


def test_jobs_queued_under_old_names_find_a_worker(fleet, tmp_path):
    module, thread = tmp_path / "shop.py", new_thread()
    env = {"PYTHONPATH": f"{tmp_path}:.", "PYTHONDONTWRITEBYTECODE": "1"}
    module.write_text(PROGRAM.format(task="pay", flow="order", task_aliases=[], flow_aliases=[]))
    worker = fleet.start_worker(include=["shop"], env=env)
    run_python(f"import shop; shop.order.start(7, {thread})", env=env)
    wait_for(lambda: fleet.redis.client.keys("*:lane:*later*"))
    worker.close()
    module.write_text(PROGRAM.format(task="charge", flow="buy", task_aliases=["shop.pay"], flow_aliases=["shop.order"]))
    fleet.start_worker("-Q", "celery,later", include=["shop"], env=env)
    assert run_python(f"import shop; print(shop.buy.attach({thread}).result(30))", env=env).strip() == "7"
