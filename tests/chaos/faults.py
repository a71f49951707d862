"""The faults. One that lasts is a generator: it yields how many seconds to wait before it is undone."""

import os
import signal
import sys

from tests.chaos.notes import note, place
from tests.chaos.terms import LEASE
from tests.harness import Process

FAULTS = {}
PREFIX = "{funcgraph}:"


def fault(weight, target=None):
    """`target` is "worker", "coordinator" or "redis". A target suffers one fault at a time."""

    def register(function):
        function.weight, function.target = weight, target
        FAULTS[function.__name__] = function
        return function

    return register


@fault(6, "worker")
def kill_worker(rig, worker, chance):
    rig.retire(worker).kill()  # its keeper sees that, and ends the lease


@fault(6, "worker")
def kill_worker_and_keeper(rig, worker, chance):
    os.killpg(rig.retire(worker).pid, signal.SIGKILL)


@fault(5, "worker")
def terminate_worker(rig, worker, chance):
    rig.retire(worker).terminate(wait=False)


@fault(3, "worker")
def terminate_then_kill_worker(rig, worker, chance):
    rig.retire(worker).terminate(wait=False)
    yield chance.uniform(0, 0.5) * LEASE
    worker.kill()


@fault(12, "worker")
def freeze_worker(rig, worker, chance):
    worker.signal(signal.SIGSTOP)
    yield chance.uniform(0.8, 2.5) * LEASE
    worker.thaw()


@fault(4, "worker")
def delete_granted_jobs(rig, worker, chance):
    worker.signal(signal.SIGSTOP)  # so that jobs lie unread
    yield 0.4 * LEASE
    if rig.redis.alive:
        for inbox in rig.redis.client.keys(f"{PREFIX}inbox:*"):
            if jobs := [id for id, fields in rig.redis.client.xrange(inbox) if b"job" in fields]:
                rig.redis.client.xdel(inbox, *jobs)
    worker.thaw()


@fault(7, "coordinator")
def kill_coordinator(rig, coordinator, chance):
    rig.retire(coordinator).kill()


@fault(7, "coordinator")
def freeze_coordinator(rig, coordinator, chance):
    coordinator.signal(signal.SIGSTOP)
    yield chance.uniform(0.5, 4) * LEASE
    coordinator.thaw()


@fault(5, "redis")
def restart_redis(rig, server, chance):
    chance.choice([server.kill, server.stop])()
    yield chance.uniform(0, 1.5) * LEASE
    server.start()
    rig.compact()


@fault(1, "redis")
def empty_redis(rig, server, chance):
    server.client.flushall()
    note("emptied", rig.folder)


@fault(5, "redis")
def fill_redis(rig, server, chance):
    server.client.config_set("maxmemory", 1)
    yield chance.uniform(0.2, 1.5) * LEASE
    server.client.config_set("maxmemory", 0)


@fault(8, "redis")
def cut_connections(rig, server, chance):
    server.client.client_kill_filter(_type="normal", skipme=True)


@fault(2)
def leave_connections_half_open(rig, _, chance):
    rig.proxy.freeze()


@fault(12)
def lose_replies(rig, _, chance):
    rig.replies_to_lose = chance.randint(1, 12)


@fault(6, "redis")
def delete_queued_calls(rig, server, chance):
    if lanes := server.client.keys(f"{PREFIX}lane:*"):
        server.client.delete(*lanes)


@fault(6, "redis")
def add_garbage(rig, server, chance):
    client, junk = server.client, chance.choice([chance.randbytes(20), b"{}", b"0-0.0", b"call x"])
    for lane in [name for kind in ("lane", "lanes", "ready", "blocked") for name in client.keys(f"{PREFIX}{kind}:*")]:
        # One that has emptied since would come back as a key of our own making.
        client.eval(
            "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('ZADD', KEYS[1], 0, ARGV[1]) end", 1, lane, junk
        )
    client.zadd(f"{PREFIX}timers", {junk: 0})
    for inbox in client.keys(f"{PREFIX}inbox:*"):
        client.xadd(inbox, {chance.choice([b"job", b"outcome", b"junk"]): junk}, nomkstream=True)


@fault(1)
def purge_queue(rig, _, chance):
    with Process() as purge:
        purge.launch([sys.executable, "-m", "celery", "-A", "workers", "purge", "-f"], rig.env)
        while purge.alive:
            yield 0.1


@fault(2)
def hold_the_gil(rig, _, chance):
    place(rig.folder, f"hog-{chance.getrandbits(48):x}", "hog", 1, "invoke")


@fault(1)
def poison_workers(rig, _, chance):
    place(rig.folder, f"poison-{chance.getrandbits(48):x}", "poison", 1, "invoke")
