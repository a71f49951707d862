"""What one call in sequence costs Redis beside whatever else it holds, as a ratio to the plain case.

Each scene sets up a simulation, and returns a function that makes one call and waits for it.
"""

import itertools
import statistics
from dataclasses import replace

from benchmarks.rig import Figure
from benchmarks.simulation import KEPT, PLAIN, Cost, Process, Run, Simulation, cost_of
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.lanes import LaneLimit
from tests.harness import RedisServer


def plain(simulation):
    simulation.worker()
    return Run(Process(simulation)).call_and_wait


def many_queues(simulation, count):
    queues = [f"queue{n}" for n in range(count)]
    simulation.worker(queues)
    run, lanes = Run(Process(simulation)), itertools.cycle([replace(PLAIN, queue=queue) for queue in queues])
    return lambda: run.call_and_wait(next(lanes))


def idle_workers(simulation, count):
    for _ in range(count):
        simulation.worker()
    return Run(Process(simulation)).call_and_wait


def stopping_workers(simulation, count):
    """They take only children, and so have more free slots than the one that does the work."""
    for _ in range(count):
        simulation.worker(slots=64).send(commands.set_refusals(refusals=commands.Refusals(least_depth=2)))
    return plain(simulation)


def one_at_a_time(name):
    return replace(PLAIN, limits=(LaneLimit(name, concurrency=1),))


def waiting_runs(simulation, count):
    """Each has `max_concurrency=1`, one call that is running and two that wait."""
    worker, coordinator = simulation.worker(slots=count + 32), Process(simulation)
    for _ in range(count):
        run = Run(coordinator)
        run.fan_out(3, one_at_a_time(f"run:{run.id}"), KEPT)
    simulation.run_until(lambda: len(worker.kept) == count, coordinator)
    return Run(coordinator).call_and_wait


def fill_keys(simulation, count):
    """Each key has one call that is running and two that wait. Returns their worker and their run."""
    worker, run = simulation.worker(slots=count + 32), Run(Process(simulation))
    lanes = [one_at_a_time(f"limit:tenant\t{n}") for n in range(count)]
    run.coordinator.send(*(run.call(lane, KEPT) for lane in lanes * 3))
    simulation.run_until(lambda: len(worker.kept) == count, worker)
    return worker, run


def beside_keys(simulation, count):
    _, run = fill_keys(simulation, count)
    return Run(run.coordinator).call_and_wait


def through_keys(simulation, count):
    """The call is one of a key's own: it joins the backlog as another ends and lets the next start."""
    worker, run = fill_keys(simulation, count)

    def call():
        job, seen = worker.kept.pop(0), run.coordinator.outcomes
        run.fan_out(1, job.lane, KEPT)
        worker.finish(job)
        simulation.run_until(lambda: run.coordinator.outcomes > seen and len(worker.kept) == count)

    return call


def cost_per_call(server, call, calls):
    return cost_of(server, lambda: [call() for _ in range(calls)], calls)


def take_turns(server, *sides, rounds=9, calls=200):
    """The median cost of each side. They alternate, so that a machine which drifts slows them alike."""
    costs = [[cost_per_call(server, side, calls) for side in sides] for _ in range(rounds)]
    return [Cost(*map(statistics.median, zip(*side, strict=True))) for side in zip(*costs, strict=True)]


SCENES = [
    ("its worker serves 50 queues", many_queues, 50),
    ("its worker serves 200 queues", many_queues, 200),
    ("beside 3,000 waiting runs that have `max_concurrency`", waiting_runs, 3000),
    ("beside 1,000 idle workers", idle_workers, 1000),
    ("beside 250 workers that are shutting down", stopping_workers, 250),
    ("beside 10,000 keys of one limit, each with a backlog", beside_keys, 10_000),
    ("through the backlog of a limit's only key", through_keys, 1),
    ("through the backlog of one of 10,000 keys", through_keys, 10_000),
]


def call_cost():
    with RedisServer() as server, Simulation(server) as simulation:
        (cost,) = take_turns(server, plain(simulation))
    yield Figure("a plain call in sequence: Redis CPU", cost.cpu * 1e6, "µs")
    yield Figure("a plain call in sequence: Redis commands", cost.commands, "commands")
    for measure, scene, size in SCENES:
        with RedisServer() as server, Simulation(server) as bare, Simulation(server) as crowded:
            base, cost = take_turns(server, plain(bare), scene(crowded, size))
        yield Figure(f"a call, {measure}: Redis CPU", cost.cpu / base.cpu, "times the plain call's")
        yield Figure(f"a call, {measure}: Redis commands", cost.commands / base.commands, "times the plain call's")
