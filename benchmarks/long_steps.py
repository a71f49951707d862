"""The longest that one step holds Redis, when a great deal of work falls due at once.

Each scene sets up a simulation, and returns a function that sets off the work and waits until all of it is done.
"""

import os
from dataclasses import replace

from benchmarks.rig import Figure
from benchmarks.simulation import KEPT, PLAIN, Process, Run, Simulation
from funcgraph_dist.storage.blobs import pieces
from funcgraph_dist.storage.blobs.payloads import bare_payload_of
from funcgraph_dist.storage.redis import commands
from tests.harness import RedisServer

CACHED = commands.CacheRequest("cache", "entry", ttl=0, digests={})


def is_queue_empty(simulation):
    return not simulation.server.client.exists(simulation.keys("groups"))


def join_large_result(simulation, threads, size=5_000_000):
    worker, coordinator = simulation.worker(), Process(simulation)
    for _ in range(threads):
        Run(coordinator).fan_out(1, spec=KEPT, cache=CACHED)
    simulation.run_until(lambda: worker.kept)

    def finish():
        (job,), data = worker.kept, os.urandom(size)
        reference = bare_payload_of(data)
        upload = b"".join([reference, *pieces.with_length(pieces.RAW + data)])
        worker.send(commands.put_blob(upload=upload).under(job.fence))
        worker.finish(job, result=reference)
        simulation.run_until(lambda: coordinator.outcomes == threads, worker)

    return finish


def identical_calls(simulation, count):
    worker, coordinator = simulation.worker(), Process(simulation)

    def call_and_finish():
        Run(coordinator).fan_out(count, spec=KEPT, cache=CACHED)
        simulation.run_until(lambda: worker.kept)
        worker.finish(*worker.kept)
        simulation.run_until(lambda: coordinator.outcomes == count, worker)

    return call_and_finish


def death_of(coordinator):
    simulation = coordinator.simulation
    survivor = Process(simulation)

    def die():
        coordinator.die()
        simulation.run_until(lambda: is_queue_empty(simulation), survivor)

    return die


def death_with_runs(simulation, runs, calls=500):
    coordinator = Process(simulation)
    for _ in range(runs):
        Run(coordinator, has_thread=False).fan_out(calls)
    return death_of(coordinator)


def death_with_local_calls(simulation, count):
    coordinator = Process(simulation)
    coordinator.send(commands.offer_local_slots(sync_slots=32, async_slots=1000))
    Run(coordinator).fan_out(count, replace(PLAIN, kind="local", queue=f"@{coordinator.id}"), KEPT)
    return death_of(coordinator)


def death_of_worker(simulation, count):
    worker, coordinator = simulation.worker(slots=count), Process(simulation)
    Run(coordinator).fan_out(count, spec=KEPT)
    simulation.run_until(lambda: len(worker.kept) == count, coordinator)

    def take_over():
        worker.die()
        heir = simulation.worker(slots=count)
        simulation.run_until(lambda: len(heir.kept) == count, heir)

    return take_over


SCENES = [
    ("300 threads join one cached call of 5 MB", join_large_result, 300),
    ("50,000 identical cached calls", identical_calls, 50_000),
    ("a coordinator dies with 400 runs of 500 calls", death_with_runs, 400),
    ("a coordinator dies with 100,000 local calls", death_with_local_calls, 100_000),
    ("a worker dies with 10,000 attempts, and another takes them", death_of_worker, 10_000),
]


def long_steps():
    slowlog = "--slowlog-log-slower-than", "1000", "--slowlog-max-len", "100000"
    for measure, scene, size in SCENES:
        with RedisServer(*slowlog) as server, Simulation(server) as simulation:
            work = scene(simulation, size)
            server.client.slowlog_reset()
            simulation.steps = []
            work()
            longest = max((entry["duration"] for entry in server.client.slowlog_get(100_000)), default=0)
        yield Figure(f"longest step, by SLOWLOG: {measure}", longest / 1000, "ms")
        yield Figure(f"longest step, by Redis's CPU: {measure}", max(step.cpu for step in simulation.steps) * 1e3, "ms")
