"""Replay's decisions, from lists of records and with no Redis."""

from types import SimpleNamespace

import pytest

from funcgraph_dist import ReplayError, codec
from funcgraph_dist.replay.branch import Branch
from funcgraph_dist.replay.history import History
from funcgraph_dist.replay.matcher import Matcher
from funcgraph_dist.replay.message_ids import MessageIds
from funcgraph_dist.replay.missed_waits import MissedWait, MissedWaits
from funcgraph_dist.storage.journal.records import Record, Spec, pack


def spec_of(argument, task="m.f", **where):
    data = codec.dumps(argument)
    return Spec("call", task, digest=data, args=[data], **where)


def record(name, argument, *, status="done", outcome=b"", **where):
    return Record(name, spec_of(argument, **where), {"status": status, "order": 1}, outcome)


def note_of(history):
    return Record("note", Spec.unpack(pack(history.take_note())), {}, b"")


class Replayed:
    def __init__(self, *past, choice=None, is_retry=False, is_async=False, aliases=None, missing=()):
        self.history, self.ids, self.main = History(past), MessageIds(), Branch()
        self.matcher = Matcher(
            past,
            self.history,
            caller="flow",
            is_async=is_async,
            is_retry=is_retry,
            names=SimpleNamespace(
                current_name=lambda name: (aliases or {}).get(name, name), is_missing=missing.__contains__
            ),
            load=lambda payload: payload,
            on_mismatch=lambda: choice,
            message_ids=lambda: self.ids,
            answer_to=lambda name: None,
            has_made_calls=lambda name: False,
        )

    def call(self, argument, branch=None, *, in_order=True):
        """The name of the record that the call is matched with."""
        branch = branch or self.main
        spec = spec_of(argument, branch=branch.number, position=branch.position)
        found = self.matcher.match(
            spec, spec.args, branch, has_new_answer=False, others_are_behind=False, starts_in_order=lambda: in_order
        )
        if branch.number < 0:
            self.matcher.number(branch)
        branch.position += 1
        return found and found.name


def test_repeated_calls_take_their_records_in_order_and_then_are_new():
    flow = Replayed(record("a", 1), record("b", 1, position=1))
    assert [flow.call(1), flow.call(1)] == ["a", "b"]
    assert flow.matcher.replaying
    assert flow.call(1) is None
    assert not flow.matcher.replaying


def test_branches_find_their_own_records_in_any_order():
    flow = Replayed(
        *(record("a", "left"), record("b", "right", branch=1)),
        *(record("c", "same", position=1), record("d", "same", branch=1, position=1)),
    )
    left, right = Branch(), Branch()
    assert [flow.call("right", right), flow.call("same", right)] == ["b", "d"]
    assert [flow.call("left", left), flow.call("same", left)] == ["a", "c"]


def test_changed_arguments_are_refused_and_shown():
    with pytest.raises(ReplayError, match=r"'flow' now calls f\(2\) where it called f\(1\)"):
        Replayed(record("a", 1)).call(2)


@pytest.mark.parametrize(
    ("options", "expected"), [({"choice": "reuse"}, "a"), ({"choice": "rerun"}, None), ({"is_retry": True}, None)]
)
def test_a_choice_settles_a_mismatch_for_later_replays_too(options, expected):
    flow = Replayed(record("a", 1), **options)
    assert flow.call(2) == expected
    assert Replayed(record("a", 1), note_of(flow.history)).call(2) == expected


def test_a_call_that_failed_for_good_may_be_changed():
    assert Replayed(record("a", 1, status="failed")).call(2) is None


def test_a_renamed_task_needs_an_alias():
    old = record("a", 1, task="m.old")
    assert Replayed(old, aliases={"m.old": "m.f"}).call(1) == "a"
    with pytest.raises(ReplayError, match="no longer declared"):
        Replayed(old, missing=["m.old"]).call(1)


def test_twins_are_refused_only_if_they_race_and_their_outcomes_differ():
    first = record("a", 1, outcome=b"x")
    same, other = record("b", 1, branch=1, outcome=b"x"), record("b", 1, branch=1, outcome=b"y")
    assert Replayed(first, same).call(1, in_order=False) == "a"
    assert Replayed(first, other).call(1, in_order=True) == "a"
    with pytest.raises(ReplayError, match="no repeatable order"):
        Replayed(first, other).call(1, in_order=False)


@pytest.mark.parametrize("can_take_back", [True, False])
def test_a_borrowed_record_goes_back_to_its_owner(can_take_back):
    past = record("a", "left"), record("b", "right", branch=1), record("c", "work", branch=1, position=1)
    flow, left, right = Replayed(*past, is_async=True), Branch(), Branch()
    assert [flow.call("left", left), flow.call("work", left), flow.call("right", right)] == ["a", "c", "b"]
    if can_take_back:
        flow.matcher.lent["c"] = lambda: True
        assert flow.call("work", right) == "c"
    else:
        with pytest.raises(ReplayError, match="one was given the other's outcome"):
            flow.call("work", right)


def test_only_a_made_up_id_of_a_message_is_forgiven():
    old, new = (f"{digit * 8}-0000-0000-0000-000000000000" for digit in "12")
    with pytest.raises(ReplayError):
        Replayed(record("a", old)).call(new)
    flow, message = Replayed(record("a", old)), SimpleNamespace(id=new)
    flow.ids.add(message)
    assert flow.call(new) == "a"
    assert message.id == old


def test_a_failure_is_kept_until_it_brings_the_caller_down():
    failed, error, history = record("a", 1, status="failed"), ValueError(), History([])
    history.add_step("before")
    history.add_failure(error, order=1)
    history.add_step("after")
    kept = note_of(history)
    assert history.take_note() is None
    assert not History([kept]).gets_another_chance(failed)

    wrapper = RuntimeError()
    wrapper.__cause__ = error
    assert history.came_from_calls(error)
    assert not history.came_from_calls(wrapper)
    history.rewind(wrapper)
    later = History([kept, note_of(history)])
    assert later.gets_another_chance(failed)
    assert later.stale == {"after"}


def test_a_timeout_that_brings_the_caller_down_is_not_repeated():
    history, waits = History([]), [MissedWait(number, number, 0, {"0": 1}) for number in range(3)]
    history.add_missed_waits(waits)
    missed = note_of(history)
    assert History([missed]).missed_waits == waits
    history.add_timeouts(error := TimeoutError(), 1)
    history.rewind(error)
    assert History([missed, note_of(history)]).missed_waits == waits[:1]


def test_later_outcomes_wait_until_the_same_branch_has_missed_as_often():
    first = MissedWaits([])
    first.record(branch=0, after=3)
    first.record(branch=0, after=3)
    again = MissedWaits(first.take_new())
    assert again.allow(3)
    assert not again.repeat(branch=1)
    assert again.repeat(branch=0)
    assert not again.allow(4)
    assert again.repeat(branch=0)
    assert again.allow(4)


def test_a_missed_wait_holds_outcomes_back_only_for_a_while():
    clock = SimpleNamespace(now=100)
    waits = MissedWaits([MissedWait(0, 0, 0, {"0": 1}, elapsed=5)], lambda: clock.now)
    assert waits.seconds_to_hold() == 6
    clock.now += 6
    assert waits.seconds_to_hold() == 0
    waits.skip()
    assert waits.allow(1)


def test_a_miss_during_a_pause_counts_only_if_its_branch_goes_on():
    waits = MissedWaits([])
    waits.doubt(branch=0, after=1)
    waits.doubt(branch=1, after=1)
    assert waits.branch_goes_on(1, None) == 0
    assert [each.misses for each in waits.take_new()] == [{"1": 1}]
