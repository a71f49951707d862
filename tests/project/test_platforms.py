"""Processes that are out of the ordinary: without fork, patched by gevent, interrupted, or embedded for long."""

import pytest
import redis

from funcgraph_dist import entrypoint, settings
from funcgraph_dist.storage.redis import connect
from tests.harness import run_python, wait_for

FLOW = """
from funcgraph_dist import entrypoint, task

@task(local=LOCAL)
def double(n):
    return 2 * n

@entrypoint()
def flow(n):
    return double(n).result()
"""


def test_embedded_mode_needs_nothing_that_only_posix_has(embedded):
    without = """
import os, signal
del os.register_at_fork, os.fork, signal.SIGHUP, signal.SIGQUIT
"""
    assert run_python(f"{without}LOCAL = False{FLOW}print(flow.invoke(2))") == "4\n"


@pytest.mark.parametrize("when", ["before", "after"])
def test_gevent_may_patch_before_or_after_the_import(fleet, when):
    pytest.importorskip("gevent")
    patch = "\nimport gevent.monkey; gevent.monkey.patch_all()\n"
    program = patch + FLOW if when == "before" else FLOW + patch
    use = "print([each.get() for each in [gevent.spawn(flow.invoke, n) for n in range(3)]])"
    assert run_python(f"LOCAL = True{program}{use}") == "[0, 2, 4]\n"


def interrupt_at_every_step():
    """Raise at the first event that a tracer sees, then at the second, and so on, as Ctrl-C could at any of them."""
    import itertools
    import sys

    from funcgraph_dist.storage import namespace
    from funcgraph_dist.storage.redis import commands

    shared = namespace.current().home

    def interrupt_after(count):
        left = itertools.count(count, -1)

        def trace(frame, event, _):
            if event in ("call", "return") and next(left) == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    for count in itertools.count():
        try:
            sys.settrace(interrupt_after(count))
            shared.ask(commands.cache_drop(key_space="main", entry=b"a"))
            shared.read(("ECHO", "interrupted"))
            sys.settrace(None)
        except KeyboardInterrupt:
            shared.flush()
            assert shared.read(("ECHO", count)) == [b"%d" % count]
        else:
            return count


def test_ctrl_c_at_any_step_of_a_write_or_a_read_leaves_the_link_usable(fleet):
    assert run_python(interrupt_at_every_step) > 40


def test_embedded_mode_frees_runs_that_have_expired(embedded):
    @entrypoint()
    def flow(_):
        return None

    def expiring():
        stored = list(connect._embedded_server().dbs[0]._dict.items())  # any command would free what it looked at
        return [key for key, item in stored if b":journal:" in key and item.expireat]

    flow.invoke(0)
    assert expiring()
    for key in expiring():
        redis.Redis(connection_pool=connect.new_pool(settings.current())).pexpire(key, 50)
    wait_for(lambda: not expiring())
