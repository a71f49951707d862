"""The scheduler's cost stays flat and its steps stay short. These count Redis's commands, which no load changes."""

from dataclasses import replace

import pytest

from benchmarks import call_cost, long_steps
from benchmarks.simulation import KEPT, PLAIN, Process, Run, Simulation, cost_of
from funcgraph_dist.storage.redis import commands, outbox
from funcgraph_dist.storage.redis.lanes import LaneLimit
from tests.harness import RedisServer

LONGEST_STEP = 3000  # Redis runs this many commands from Lua in about 10 ms.


@pytest.fixture(scope="module")
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def simulation(server):
    with Simulation(server) as simulation:
        yield simulation


def commands_per_call(server, scene, *size):
    with Simulation(server) as simulation:
        call = scene(simulation, *size)
        call()
        return call_cost.cost_per_call(server, call, 40).commands


def test_a_plain_call_takes_few_commands(server):
    assert commands_per_call(server, call_cost.plain) < 35


@pytest.mark.parametrize(
    "scene",
    [
        call_cost.many_queues,
        call_cost.idle_workers,
        call_cost.stopping_workers,
        call_cost.waiting_runs,
        call_cost.beside_keys,
    ],
)
def test_a_call_costs_no_more_for_what_is_beside_it(server, scene):
    assert commands_per_call(server, scene, 100) < 1.1 * commands_per_call(server, call_cost.plain)


@pytest.mark.parametrize("keys", [1, 300])
def test_a_call_that_waits_for_its_key_costs_under_two_plain_ones(server, keys):
    assert commands_per_call(server, call_cost.through_keys, keys) < 2 * commands_per_call(server, call_cost.plain)


def one_limit_for_many_queues(simulation, count):
    queues = [f"queue{n}" for n in range(count)]
    worker, run = simulation.worker(queues), Run(Process(simulation))
    for queue in queues:
        run.fan_out(10, replace(call_cost.one_at_a_time("limit:shared"), queue=queue), KEPT)

    def call():
        simulation.run_until(lambda: worker.kept)
        worker.finish(worker.kept.pop())

    return call


def test_a_limit_costs_no_more_for_blocking_many_groups(server):
    few, many = (commands_per_call(server, one_limit_for_many_queues, count) for count in (10, 100))
    assert many < 1.1 * few


def test_a_limit_reaches_a_call_behind_many_that_have_no_worker(simulation):
    worker, run = simulation.worker(), Run(Process(simulation))
    lane = call_cost.one_at_a_time("limit:shared")
    queues = [f"queue{n}" for n in range(30)]
    other = simulation.worker(queues)
    run.fan_out(1, lane, KEPT)
    for queue in queues:
        run.fan_out(1, replace(lane, queue=queue))
    run.fan_out(1, lane)
    other.die()
    simulation.run_until(lambda: worker.kept)
    worker.finish(*worker.kept)
    simulation.run_until(lambda: run.coordinator.outcomes == 2)


def test_tenants_take_turns_at_a_limit_however_many_runs_they_have(simulation):
    worker, coordinator = simulation.worker(), Process(simulation)
    lane = replace(PLAIN, limits=(LaneLimit("limit:shared", concurrency=1),))
    for _ in range(10):
        Run(coordinator, tenant="large").fan_out(5, lane, KEPT)
    small = Run(coordinator)
    small.fan_out(5, lane, KEPT)
    served = []
    for _ in range(12):
        simulation.run_until(lambda: worker.kept)
        served.append(worker.kept[0].fence.startswith(small.id))
        worker.finish(worker.kept.pop())
    assert sum(served) == 5


@pytest.mark.parametrize(
    ("scene", "size"),
    [
        (long_steps.identical_calls, 4000),
        (long_steps.death_with_runs, 10),
        (long_steps.death_with_local_calls, 4000),
        (long_steps.death_of_worker, 2000),
    ],
)
def test_work_that_falls_due_at_once_is_done_in_short_steps(simulation, scene, size):
    work = scene(simulation, size)
    simulation.steps = []
    work()
    assert max(step.commands for step in simulation.steps) < LONGEST_STEP


def test_a_step_copies_a_large_cached_result_for_few_threads(simulation):
    finish = long_steps.join_large_result(simulation, 30, size=2_000_000)
    simulation.steps = []
    finish()
    assert len(simulation.steps) >= 10


def test_only_some_ticks_look_at_the_leases_that_are_late(server, simulation):
    survivor = Process(simulation)
    late = {Process(simulation).id: 0 for _ in range(100)}
    server.client.zadd(simulation.keys("leases"), late)
    assert cost_of(server, lambda: [survivor.send(commands.tick()) for _ in range(50)], 50).commands < 30


def test_lapsed_workers_are_reaped_past_a_page_of_coordinators_in_their_grace(server, simulation):
    survivor, worker = Process(simulation), simulation.worker()
    late = {worker.id: 0}
    for _ in range(500):
        with Simulation(server) as brief:  # This closes its sockets, of which a system may allow few.
            brief.keys = simulation.keys
            late[Process(brief).id] = -1
    server.client.zadd(simulation.keys("leases"), late)
    simulation.run_until(lambda: not server.client.hexists(simulation.keys("processes"), worker.id), survivor)
    assert server.client.hlen(simulation.keys("processes")) == 501


@pytest.mark.parametrize("is_body", [False, True])
def test_a_caller_of_many_sleeps_wakes_for_the_last_that_it_names(simulation, is_body):
    worker, run = simulation.worker(), Run(Process(simulation))
    if is_body:
        run.coordinator.send(commands.hand_over(spec=KEPT, lane=replace(PLAIN, depth=0)).under(run.fence))
    else:
        run.fan_out(1, spec=KEPT)
    simulation.run_until(lambda: worker.kept)
    fence = worker.kept.pop().fence
    sleeps = {f"s.{n}": 3_600_000 for n in range(5000)} | {"s.5000": 0}
    worker.send(
        *(commands.submit_sleep(name=name, spec=b"s", milliseconds=ms).under(fence) for name, ms in sleeps.items())
    )
    simulation.run_until(lambda: worker.outcomes, worker)
    simulation.steps = []
    if is_body:
        ending = commands.close_run(status="sleeping", outcome=b"", wait_for_open_calls=False, sleeps=sleeps)
    else:
        ending = commands.finish_attempt(worker_id=worker.id, verdict="slept", payload=" ".join(sleeps).encode())
    worker.send(ending.under(fence))
    simulation.run_until(lambda: worker.kept, worker)
    assert max(step.commands for step in simulation.steps) < LONGEST_STEP


def test_a_purge_goes_through_many_groups_in_pages(simulation):
    run = Run(Process(simulation))
    lanes = [replace(PLAIN, queue=f"queue{n // 10}", priority=n % 10) for n in range(2000)]
    run.coordinator.send(*map(run.call, lanes))
    counts, page = [], 0
    while page is not None:
        purged = run.coordinator.ask(commands.purge_queue(queue="queue7", page=page))
        counts.append(purged.count)
        page = purged.next_page
    assert sum(counts) == 10
    assert counts.count(0) >= 4


def test_a_graph_thread_of_many_runs_is_deleted_in_steps(server, simulation):
    process, thread = Process(simulation), "saver:thread"
    for_run = {"thread": thread, "ns": "", "record": b"record", "values": {}}
    process.send(*(commands.graph_put(checkpoint_id=str(n), run=str(n), **for_run) for n in range(5000)))
    simulation.steps = []
    while server.client.exists(simulation.keys("graph", thread)):
        process.send(commands.graph_delete(thread=thread))
    assert max(step.commands for step in simulation.steps) < LONGEST_STEP
    assert not server.client.keys(simulation.keys("graph") + "*")


def test_a_batch_has_one_command_that_may_copy_a_large_value():
    batches = []

    class Sender:
        def apply(self, batch, size):
            batches.append([command.name for command in batch])
            return outbox.BatchReply({}, None)

    box = outbox.Outbox(Sender(), period=3600)
    for _ in range(5):
        box.send(commands.cache_get(request=long_steps.CACHED).under("fence"))
    box.send(outbox.LAST)
    box.run()
    assert [batch.count("cache_get") for batch in batches] == [1, 1, 1, 1, 1, 0]
