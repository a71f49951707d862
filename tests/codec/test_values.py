"""Values on their way through workers, checkpoints and replay. The format has its own tests in test_codec.py."""

import os
import threading
import traceback
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import date, datetime, timedelta
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy
import pytest
from pydantic import BaseModel

from funcgraph_dist import Command, RedisSaver, SerializationError, entrypoint, interrupt
from tests.flows.basic import Declined, decline, echo, extend, unencodable
from tests.flows.injection import Account

SAVER = RedisSaver()
STANDARD = [
    *(None, True, 2**200, -0.0, 1j, b"\xff", "\ud800", (1, [2]), {1}, frozenset({(1,)}), {(1, 2): "a", None: 1}),
    *(OrderedDict(b=1, a=2), deque([1], 3), Counter("aab"), defaultdict(list, a=[1]), Decimal("1.10"), UUID(int=1)),
    *(datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")), date.min, timedelta(-1), Path("a/b")),
    *(HTTPStatus.OK, Account("ann", client=("x" * 10_000,))),
]


class Invoice(BaseModel):
    lines: tuple[Decimal, ...]


@entrypoint(checkpointer=SAVER)
def round_trip(value, previous, writer):
    result = echo(value).result()
    writer(result)
    return [previous, value, result, interrupt(value)]


def check_every_way(value, thread):
    """Shows that the value is the same as input, result, chunk, question, answer, `previous` and state."""
    round_trip.update_state(thread, value)
    (_, live), (_, paused) = round_trip.stream(value, thread, stream_mode=["custom", "values"])
    replayed = round_trip.invoke(Command(resume=value), thread)
    copies = [live, paused["__interrupt__"][0].value, *replayed, *round_trip.get_state(thread).values]
    assert list(map(repr, copies)) == [repr(value)] * 10


def test_standard_values_keep_their_types_live_and_on_replay(mode, thread):
    check_every_way(STANDARD, thread)


def test_so_do_models_and_arrays(embedded, thread):
    check_every_way([Invoice(lines=(Decimal(1),)), numpy.arange(6, dtype="int8").reshape(2, 3)], thread)


def test_a_class_that_the_worker_has_not_loaded_is_named(distributed):
    with pytest.raises(SerializationError, match=r"argument of 'echo'.*Invoice"):
        entrypoint()(lambda _: echo(Invoice(lines=())).result()).invoke(0)


def test_arguments_are_copied_at_the_call(mode):
    @entrypoint()
    def flow(items):
        future = extend(items)
        items.append("body")
        return future.result(), items

    assert flow.invoke([]) == (["worker"], ["body"])


def test_an_exception_is_the_same_live_and_on_replay(distributed, thread):
    seen = []

    @entrypoint(checkpointer=SAVER)
    def flow(code):
        seen.append(decline(code).exception())
        interrupt("?")

    flow.invoke(402, thread)
    flow.invoke(Command(resume=1), thread)
    assert [(type(each), each.code, repr(each.__cause__)) for each in seen] == [(Declined, 402, "KeyError('card')")] * 2
    assert all("in decline" in "".join(traceback.format_exception(each)) for each in seen)


def cycle():
    items = []
    items.append(items)
    return items


def deep():
    items = []
    for _ in range(5000):
        items = [items]
    return items


@pytest.mark.parametrize(
    ("make", "says"),
    [(threading.Lock, "lock"), (cycle, "cycle|itself"), (deep, "200"), (lambda: [bytes(2**20)] * 129, "128 MB")],
    ids=["type", "cycle", "depth", "size"],
)
def test_a_bad_argument_fails_at_the_call_and_the_run_goes_on(distributed, make, says):
    @entrypoint()
    def flow(_):
        with pytest.raises(SerializationError, match=f"argument of 'echo'.*({says})"):
            echo(make())
        return echo("on").result()

    assert flow.invoke(0) == "on"


def test_a_future_in_place_of_its_result_is_told_what_it_lacks(distributed):
    with pytest.raises(SerializationError, match=r"argument of 'echo'.*take its \.result"):
        entrypoint()(lambda _: echo(echo(1)).result()).invoke(0)


def test_a_bad_result_names_its_task_and_type(mode):
    with pytest.raises(SerializationError, match=r"result of 'unencodable'.*generator"):
        entrypoint()(lambda _: unencodable().result()).invoke(0)


def test_bad_input_a_bad_answer_and_a_bad_output_lose_nothing(distributed, thread):
    flow = entrypoint(checkpointer=SAVER)(lambda _, previous: [previous, interrupt("?") or threading.Lock()])
    flow.update_state(thread, "kept")
    flow.invoke(0, thread)
    for input, says in [(threading.Lock(), "the input"), (Command(resume=threading.Lock()), "the answer")]:
        with pytest.raises(SerializationError, match=says):
            flow.invoke(input, thread)
    with pytest.raises(SerializationError, match="the result"):
        flow.invoke(Command(resume=0), thread)
    flow.invoke(0, thread)
    assert flow.invoke(Command(resume=1), thread) == ["kept", 1]


def test_without_a_checkpointer_input_and_output_may_be_any_object(distributed):
    lock = threading.Lock()
    flow = entrypoint()(lambda value: echo(1).result() and value)
    assert flow.invoke(lock) is lock
    assert list(flow.stream(lock, stream_mode="values")) == [lock]


def test_a_large_value_is_stored_once(distributed, thread):
    large, client = os.urandom(50 * 10**6), distributed.redis.client
    flow = entrypoint(checkpointer=SAVER)(lambda value: echo(value).result())

    def sizes():
        return Counter({key: client.memory_usage(key, samples=0) or 0 for key in client.scan_iter(count=1000)})

    before = sizes()
    assert list(flow.stream(large, thread, stream_mode="values")) == [large]
    stored = (sizes() - before).total()
    SAVER.delete_thread(thread["configurable"]["thread_id"])
    assert len(large) < stored < 2 * len(large)
