"""Threads: `previous`, checkpoints, forks, deletion and expiry."""

from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from funcgraph_dist import (
    Command,
    InMemorySaver,
    RedisSaver,
    ReplayError,
    RunCancelledError,
    ThreadBusyError,
    entrypoint,
    interrupt,
)
from tests.flows.basic import Declined, decline, echo, held, logged
from tests.forms import both_forms
from tests.harness import new_thread, unique, wait_for

SAVER = RedisSaver()


def add(number, previous):
    amount = interrupt("how much?") if number == "ask" else number
    return entrypoint.final(value=f"was {previous}", save=(previous or 0) + echo(amount).result())


total = entrypoint(checkpointer=SAVER)(add)


def on(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def id_of(thread):
    return thread["configurable"]["thread_id"]


@both_forms
def test_a_thread_keeps_what_was_saved(mode, via, thread):
    empty = via(total).get_state(thread)
    assert (empty.values, empty.next, list(via(total).get_state_history(thread))) == ({}, (), [])
    assert [via(total).invoke(number, thread) for number in (1, 2, 3)] == ["was None", "was 1", "was 3"]
    assert via(total).get_state(thread)[:2] == ("was 3", ())
    assert via(total).invoke(None, thread) == "was 3"
    assert total.invoke(1, new_thread()) == "was None"


def test_state_shows_a_question_until_it_is_answered(distributed, thread):
    asked = tuple(total.invoke("ask", thread)["__interrupt__"])
    state = total.get_state(thread)
    assert (state.next, state.interrupts, state.tasks[0].interrupts) == (("add",), asked, asked)
    total.invoke(Command(resume=2), thread)
    assert total.get_state(thread).interrupts == ()


def test_a_failed_run_shows_its_error_and_leaves_previous_alone(distributed, thread):
    flow = entrypoint(checkpointer=SAVER)(lambda code, previous: decline(code).result() if code else [previous])
    flow.invoke(0, thread)
    with pytest.raises(Declined):
        flow.invoke(402, thread)
    assert flow.get_state(thread).tasks[0].error.code == 402
    assert flow.invoke(0, thread) == [[None]]


@both_forms
def test_history_is_linked_and_can_be_narrowed(distributed, via, thread):
    for number in (1, 2):
        total.invoke(number, thread | {"metadata": {"turn": number}})

    def steps(**options):
        return [each.metadata["step"] for each in via(total).get_state_history(thread, **options)]

    history = list(total.get_state_history(thread))
    assert [each.parent_config for each in history] == [each.config for each in history[1:]] + [None]
    assert (steps(), steps(limit=1), steps(limit=0)) == ([2, 1, 0, -1], [2], [])
    assert steps(before=history[1].config) == steps(filter={"turn": 1}) == [0, -1]
    assert steps(filter={"source": "input"}, limit=1) == [1]
    assert via(total).get_state(history[2].config) == history[2]
    with pytest.raises(ValueError, match="limit"):
        steps(limit=-1)


def test_history_is_read_past_its_first_page(distributed, thread):
    flow = entrypoint(checkpointer=SAVER)(lambda number: number)
    for number in range(55):
        flow.invoke(number, thread)
    assert [each.values for each in flow.get_state_history(thread, filter={"source": "loop"})] == [*range(54, -1, -1)]


@both_forms
def test_an_update_acts_as_a_return_and_replaces_a_paused_run(distributed, via, thread):
    total.invoke("ask", thread)
    written = via(total).update_state(thread, entrypoint.final(value="set", save=10))
    state = total.get_state(thread)
    assert (state.values, state.next, state.config, state.metadata["source"]) == ("set", (), written, "update")
    with pytest.raises(ValueError, match="not waiting for an answer"):
        total.invoke(Command(resume=1), thread)
    assert total.invoke(1, thread) == "was 10"


@both_forms
def test_an_old_checkpoint_can_be_forked_or_run_again(distributed, via, log, thread):
    flow = entrypoint(checkpointer=SAVER)(lambda word, previous: (previous or "") + logged(log, word).result())
    assert [flow.invoke(word, thread) for word in "ab"] == ["a", "ab"]
    after_b, before_b, after_a, _ = (each.config for each in flow.get_state_history(thread))
    assert via(flow).invoke("c", after_a) == "ac"
    assert via(flow).invoke(None, before_b) == "ab"
    assert via(flow).invoke(None, after_a) == "a"
    assert log.lines() == list("abcb")
    assert flow.get_state(after_b).values == "ab"


@pytest.mark.parametrize("checkpoint_id", ["latest", "00000000-0000-0000-0000-000000000000", str(uuid4())], ids="abc")
def test_an_unknown_checkpoint_is_refused(distributed, thread, checkpoint_id):
    total.invoke(1, thread)
    config = {"configurable": {"thread_id": id_of(thread), "checkpoint_id": checkpoint_id}}
    for use in (lambda: total.invoke(5, config), lambda: list(total.get_state_history(config))):
        with pytest.raises(ValueError, match="get_state_history"):
            use()
    assert total.invoke(0, thread) == "was 1"


@pytest.mark.parametrize(("durability", "checkpoints"), [("sync", 2), ("async", 2), ("exit", 1)])
def test_no_durability_lets_a_finished_call_run_again(distributed, log, thread, durability, checkpoints):
    @entrypoint(checkpointer=SAVER)
    def flow(fails):
        logged(log, "paid").result()
        if fails and log.add("body") == 1:
            raise Declined(1)

    with pytest.raises(Declined):
        flow.invoke(True, thread, durability=durability)
    flow.invoke(None, thread, durability=durability)
    assert log.count("paid") == 1
    flow.invoke(False, other := new_thread(), durability=durability)
    assert len(list(flow.get_state_history(other))) == checkpoints


def test_a_running_thread_refuses_others_and_deleting_it_cancels_the_run(distributed, log, thread):
    flow = entrypoint(checkpointer=SAVER)(lambda _: held(log, 0).result())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(flow.invoke, 0, thread)
        log.wait_for("held")
        for write in (lambda: flow.invoke(1, thread), lambda: flow.update_state(thread, 1)):
            with pytest.raises(ThreadBusyError, match=id_of(thread)):
                write()
        SAVER.delete_thread(id_of(thread))
        assert isinstance(running.exception(), RunCancelledError)
    log.add("go")
    log.wait_for("released")
    assert list(flow.get_state_history(thread)) == []


@both_forms
def test_a_thread_id_may_be_any_text_and_never_touches_a_neighbour(mode, via):
    stem = unique()
    ids = [stem + rest for rest in ("", "*", ":1", "%3A1", "{a}", "\n", " ", "\0", "é", "\ud800", "x" * 4000)]
    for number, thread_id in enumerate(ids):
        total.update_state(on(thread_id), number)
    via(SAVER).delete_thread(ids[1])
    states = [total.get_state(on(thread_id)) for thread_id in ids]
    assert [each.values for each in states] == [0, {}, *range(2, len(ids))]
    assert [id_of(each.config) for each in states] == ids


@pytest.mark.parametrize("thread_id", ["a:{b}*\n", "\ud800"], ids=["signs", "surrogate"])
def test_such_an_id_passes_through_tasks_and_streams(distributed, thread_id):
    thread = on(unique() + thread_id)
    *_, last = total.stream(1, thread | {"metadata": {"note": thread_id}}, stream_mode="checkpoints")
    assert (id_of(last["config"]), last["metadata"]["note"]) == (id_of(thread), thread_id)


def test_a_number_or_a_uuid_names_the_same_thread_as_its_text(distributed):
    for thread_id in (uuid4(), uuid4().int):
        total.invoke(1, on(thread_id))
        assert total.invoke(1, on(str(thread_id))) == "was 1"


@pytest.mark.parametrize("config", [None, on(""), on("x" * 5000), on(["a"])], ids=["none", "empty", "long", "list"])
def test_a_checkpointer_needs_a_thread_id(config):
    with pytest.raises(ValueError, match="needs a thread_id"):
        total.invoke(1, config)


def test_each_in_memory_saver_has_threads_of_its_own(mode, thread):
    one, other = (entrypoint(checkpointer=InMemorySaver())(add) for _ in range(2))
    assert [flow.invoke(1, thread) for flow in (one, other, total, one)] == [*["was None"] * 3, "was 1"]


def test_a_ttl_removes_an_ended_thread_and_spares_a_paused_one(distributed):
    flow, paused, ended = entrypoint(checkpointer=RedisSaver(ttl=0.1))(add), new_thread(), new_thread()
    flow.invoke("ask", paused)
    flow.invoke(1, ended)
    wait_for(lambda: flow.get_state(ended).created_at is None)
    assert flow.invoke(Command(resume=1), paused) == "was None"


def test_a_run_without_a_checkpointer_leaves_only_keys_that_expire(distributed):
    run_id = entrypoint()(lambda text, runtime: echo(text).result() and runtime.execution_info.run_id).invoke(
        "x" * 9999
    )
    client = distributed.redis.client
    lives = [client.ttl(key) for key in client.scan_iter(f"*{run_id}*", 1000)]
    assert lives
    assert all(0 < seconds <= 3600 for seconds in lives)


def test_a_renamed_entrypoint_resumes_only_when_told_that_it_is_the_same(distributed, log, thread):
    def before(word):
        return logged(log, word).result(), interrupt("?")

    def after(word):
        return before(word)

    entrypoint(checkpointer=SAVER)(before).invoke("once", thread)
    renamed = entrypoint(checkpointer=SAVER)(after)
    with pytest.raises(ReplayError, match=r"run by 'before'.*resumed by 'after'"):
        renamed.invoke(Command(resume=7), thread)
    assert renamed.invoke(Command(resume=7), thread | {"on_replay_mismatch": "reuse"}) == ("once", 7)
    assert log.lines() == ["once"]


def test_a_fork_that_pauses_is_answered_with_the_config_that_made_it(distributed, thread):
    total.invoke("ask", thread)
    asking = total.get_state(thread).config
    total.invoke("ask", thread)
    with pytest.raises(ValueError, match="leave checkpoint_id out"):  # it was meant for the run that has been replaced
        total.invoke(Command(resume=1), asking)
    assert total.invoke(None, asking)["__interrupt__"][0].value == "how much?"
    assert total.invoke(Command(resume=5), asking) == "was None"
    assert total.invoke(0, thread) == "was 5"
