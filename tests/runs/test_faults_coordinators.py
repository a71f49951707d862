"""Coordinators that die, freeze or fork."""

import multiprocessing
import os
import time

import pytest

from funcgraph_dist import InMemorySaver, ThreadBusyError, entrypoint
from tests.flows import faults
from tests.flows.faults import in_turn, later
from tests.harness import PATIENCE, new_thread, run_python, wait_for


def coordinate(steps, config):
    try:
        return in_turn.invoke(steps, config)
    except ThreadBusyError as error:
        return str(error)


def resume_when_free(config):
    """Returns when the thread was last found busy."""
    refused = 0
    while True:
        began = time.monotonic()
        try:
            in_turn.invoke(None, config)
            return refused
        except ThreadBusyError:
            refused = began
            time.sleep(0.02)


def test_a_killed_or_frozen_coordinator_is_replaced_and_nothing_repeats(fleet, spawn, log):
    configs = {name: new_thread() for name in ("killed", "frozen", "left alone")}
    steps = {name: [(log, f"{name} 1"), (log, f"{name} 2", "go"), (log, f"{name} 3", "end")] for name in configs}
    killed, frozen, left_alone = (spawn(coordinate, steps[name], configs[name]) for name in configs)
    faults.start_worker(fleet)
    for name in configs:
        log.wait_for(f"{name} 2")
        with pytest.raises(ThreadBusyError):
            in_turn.invoke(None, configs[name])
    left_alone.freeze()
    frozen.freeze()
    killed.kill()
    stopped = time.monotonic()
    log.add("go")
    heirs = {name: later(resume_when_free, configs[name]) for name in ("killed", "frozen")}
    for name in heirs:
        log.wait_for(f"{name} 3")

    frozen.thaw()  # the outcome of its second step is in its inbox, so it goes on to make the third call
    assert "Another process took over" in frozen.result()
    log.add("end")
    for heir in heirs.values():
        assert heir.result(PATIENCE) - stopped < 1.5 * fleet.lease_seconds

    wait_for(lambda: faults.keys(fleet, "index:abandoned:*"), what="the third run to be abandoned")
    left_alone.thaw()  # nobody took its run, so it carries on
    left_alone.result()
    for name, config in configs.items():
        assert in_turn.get_state(config).values == [f"{name} {n}" for n in (1, 2, 3)]
        assert [log.count(f"{name} {n}") for n in (1, 2, 3)] == [1, 1, 1]


@entrypoint(checkpointer=InMemorySaver())
def add_up(numbers):
    return sum(future.result() for future in [faults.echo(n) for n in numbers])


def add_in_child(n):
    return add_up.invoke([n] * 20, new_thread())


def fork_children():
    def in_children():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            return pool.map(add_in_child, range(4))

    @entrypoint()
    def fork_in_a_run(_):
        return faults.echo("before").result(), in_children(), faults.echo("after").result()

    first = add_in_child(1)
    if (pid := os.fork()) == 0:
        raise SystemExit(add_in_child(2))  # runs the exit handlers that it inherited
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return first, exit_code, in_children(), fork_in_a_run.invoke(0), add_in_child(3)


def test_forked_children_and_their_parent_each_work_on_their_own(mode):
    sums = [0, 20, 40, 60]
    assert run_python(fork_children) == (20, 40, sums, ("before", sums, "after"), 60)
