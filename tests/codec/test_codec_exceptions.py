"""Exceptions keep their class, attributes, chain and traceback, and encoding one never hides the failure."""

import errno
import json
import sys
import threading
import traceback
import types

import pytest

from funcgraph_dist.codec import (
    dumps,
    dumps_error,
    loads,
    plain,
    remote_traceback,
)
from funcgraph_dist.errors import RemoteError
from tests import samples
from tests.samples import DeclinedError, Frozen, ResponseError, constructed, failures, nested, raised, throw


@pytest.mark.parametrize("error", failures(), ids=lambda error: type(error).__name__)
def test_an_exception_keeps_its_class_and_message_over_two_hops(error):
    data = dumps_error(error)
    constructed.clear()
    copy = loads(dumps_error(loads(data)))
    assert (type(copy), str(copy), repr(copy.args)) == (type(error), str(error), repr(error.args))
    for name in ("errno", "filename", "filename2", "start", "object", "lineno", "code", "value", "detail", "kind"):
        assert getattr(copy, name, None) == getattr(error, name, None)
    assert repr(copy.__cause__) == repr(error.__cause__)
    assert not constructed
    assert dumps(loads(dumps(error))) == dumps(error)
    assert json.loads(json.dumps(plain(data)))["message"] == str(error)


def test_the_remote_traceback_is_printed_once():
    def origin():
        error = OSError(errno.EIO, "boom")
        error.add_note("a note")
        raise error

    error = raised(origin)
    assert remote_traceback(error) is None
    for _ in range(3):
        error = raised(lambda error=error: throw(loads(dumps_error(error))))
    printed = "".join(traceback.format_exception(error))
    assert (printed.count("in origin"), printed.count("in throw"), error.__notes__[0]) == (1, 3, "a note")
    assert remote_traceback(error).endswith("OSError: [Errno 5] boom")


def test_chains_may_be_long_shared_and_cyclic():
    first = error = ValueError(0)
    for n in range(2000):
        outer = ValueError(n)
        outer.__cause__ = outer.__context__ = outer.inner = error
        error = outer
    first.__context__ = error
    last = copy = loads(dumps_error(error))
    for _ in range(2000):
        assert last.__cause__ is last.__context__ is last.inner
        last = last.__cause__
    assert last.__context__ is copy


def test_an_attribute_that_cannot_be_encoded_becomes_its_repr():
    lock = threading.Lock()
    error = DeclinedError(1, detail=lock)
    error.huge = nested(90, lambda v: [v, v])
    copy = loads(dumps_error(error))
    assert (type(copy), copy.code, copy.detail, copy.huge) == (
        DeclinedError,
        1,
        repr(lock),
        "<list too large to encode>",
    )


def test_a_message_made_from_a_lost_attribute_is_kept():
    copy = loads(dumps_error(loads(dumps_error(ResponseError(types.SimpleNamespace(status=503))))))
    assert isinstance(copy, ResponseError)
    assert str(copy) == "status 503"


def test_an_attribute_that_cannot_be_decoded_becomes_its_repr(monkeypatch):
    data = dumps_error(DeclinedError(1, detail=Frozen(2)))
    monkeypatch.delattr(samples, "Frozen")
    assert loads(data).detail == "Frozen(value=2)"


def test_a_hostile_exception_is_still_encoded():
    class HostileError(Exception):
        def __getattribute__(self, name):
            raise RuntimeError(name)

        def __str__(self):
            raise RuntimeError

    assert "unprintable" in plain(dumps_error(HostileError()))["message"]


def test_an_unloaded_exception_passes_through_as_remote_error(monkeypatch):
    data = dumps_error(raised(lambda: throw(DeclinedError(402, detail=Frozen(1)), KeyError("card"))))
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, samples.__name__)
        remote = loads(data)
        data = dumps_error(remote)
    assert type(remote) is RemoteError
    assert (remote.type_name, remote.message) == ("tests.samples.DeclinedError", "declined with 402")
    assert "in throw" in remote_traceback(remote)
    copy = loads(data)
    assert (type(copy), copy.detail, copy.__cause__.args) == (DeclinedError, Frozen(1), ("card",))
