"""What 10 and 1,000 simulated workers cost Redis, idle and at work. They keep the default lease, as real ones do."""

import itertools
import time

from benchmarks.rig import Figure
from benchmarks.simulation import Process, Run, Simulation, cost_of
from funcgraph_dist.storage.redis import commands
from tests.harness import RedisServer

COORDINATORS = 100
SECONDS = 4


def heartbeats(workers):
    """Each step is one worker's second: its tick, its count of jobs, and every other time its keeper's renewal."""
    for second in itertools.count():
        for number, worker in enumerate(workers):
            worker.send(commands.tick(), commands.count_jobs())
            if (second + number) % 2:
                worker.send_as_keeper(commands.keep_alive(is_stuck=False, unbegun=()))
            yield


def calls(runs):
    for run in itertools.cycle(runs):
        run.fan_out(1)
        yield


def keep_pace(simulation, rates):
    """Take `SECONDS` worth of steps from each iterator, evenly. A slow machine takes longer, but drops none."""
    schedule = [(n / rate, steps) for steps, rate in rates.items() for n in range(rate * SECONDS)]
    began = time.monotonic()
    for due, steps in sorted(schedule, key=lambda entry: entry[0]):
        while simulation.deliver(max(0, began + due - time.monotonic())):
            pass
        next(steps)


def measure_fleet(size):
    with RedisServer() as server, Simulation(server, lease_seconds=10, listen_seconds=1) as simulation:
        beats = heartbeats([simulation.worker() for _ in range(size)])
        idle = cost_of(server, lambda: keep_pace(simulation, {beats: size}), SECONDS)
        yield Figure(f"{size:,} idle workers: Redis CPU", idle.cpu * 100, "% of a core")
        yield Figure(f"{size:,} idle workers: Redis commands", idle.commands, "commands/s")
        for rate in (500, 1500):
            runs = [Run(Process(simulation)) for _ in range(COORDINATORS)]
            rates = {beats: size, calls(runs): rate}
            busy = cost_of(server, lambda rates=rates: keep_pace(simulation, rates), SECONDS)
            made = rate * SECONDS
            simulation.run_until(lambda runs=runs, made=made: sum(run.coordinator.outcomes for run in runs) == made)
            for run in runs:
                run.coordinator.die()
            measure = f"{size:,} workers and {rate:,} calls/s, one to a batch"
            yield Figure(f"{measure}: Redis CPU", busy.cpu * 100, "% of a core")
            yield Figure(f"{measure}: Redis CPU per call, above idle", (busy.cpu - idle.cpu) / rate * 1e6, "µs")


def large_fleet():
    for size in (10, 1000):
        yield from measure_fleet(size)
