"""Redis, two workers and a coordinator on hosts of their own, with one worker partitioned and then healed.

Run `python -m tests.machines` as root, on Linux with iproute2. The hosts are network namespaces, joined by a switch in
a fifth, so nothing touches this machine's own network. The workflow and the checker are those of tests/chaos.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import redis

from tests.chaos import checker, notes, terms
from tests.chaos.driver import AOF
from tests.harness import Process, unique, wait_for

HOSTS = {"redis": "192.0.2.1", "cut": "192.0.2.2", "other": "192.0.2.3", "coordinator": "192.0.2.4"}


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.prefix = f"funcgraph-{unique()}-"
        self.switch = f"{self.prefix}switch"

    def build(self):
        for name in ("switch", *HOSTS):
            ip(f"netns add {self.prefix}{name}")
            self.callback(ip, f"netns delete {self.prefix}{name}")
        ip(f"-n {self.switch} link add name lan up type bridge")
        for host, address in HOSTS.items():
            ip(f"-n {self.switch} link add name to-{host} up type veth peer name eth0 netns {self.prefix}{host}")
            ip(f"-n {self.prefix}{host} address add {address}/24 dev eth0")
            ip(f"-n {self.prefix}{host} link set eth0 up")
            self.connect(host)

    def connect(self, host):
        ip(f"-n {self.switch} link set to-{host} master lan")

    def partition(self, host):
        """The host's link stays up and its packets vanish, so neither side is told."""
        ip(f"-n {self.switch} link set to-{host} nomaster")

    def run(self, host, *command, env=None):
        process = self.enter_context(Process())
        process.launch(["ip", "netns", "exec", self.prefix + host, *command], env)
        return process


def partition_and_heal(network, folder, cut, other, *, brief):
    """After a brief cut, the stale attempt writes while its successor runs, so only the attempt check refuses it."""

    def starts(worker, since):
        found = notes.read(folder)
        return [each for each in found if each.kind == "start" and each.pid == worker.pid and each.time > since]

    def has_noted(kind, **facts):
        return any(each.kind == kind and facts.items() <= vars(each).items() for each in notes.read(folder))

    stale = wait_for(lambda: starts(cut, time.time() - 0.3), what="the worker to begin a call")[-1]
    rejoins = cut.output().count("Rejoining")
    network.partition("cut")
    began = time.time()
    notes.note("fault", folder, name="partition", process=cut.pid)
    (successor,) = wait_for(lambda: [each for each in starts(other, began) if each.call == stale.call], what="takeover")
    print(f"The call restarted on the other worker {(successor.time - began) / terms.LEASE:.2f} leases after the cut.")
    if not brief:
        wait_for(lambda: has_noted("end", attempt=stale.attempt), what="the stale attempt to return")
        wait_for(lambda: has_noted("value", thread=stale.thread), what="its run to end during the partition")
    network.connect("cut")
    healed = time.time()
    wait_for(lambda: cut.output().count("Rejoining") > rejoins, what="the worker to rejoin")
    assert not (brief and has_noted("end", attempt=successor.attempt)), "The worker came back too late. Try again."
    # A job granted just before the cut may arrive now, so wait for one whose result somebody takes.
    wait_for(
        lambda: any(has_noted("seen", token=terms.token(each.attempt, "result")) for each in starts(cut, healed)),
        what="the healed worker to finish a call",
    )
    print(f"The worker was cut off for {healed - began:.1f} s, and finished a call {time.time() - healed:.1f} s later.")


def run(folder, network):
    for name in ("open", "aof", "output"):
        (folder / name).mkdir()
    (folder / "notes.jsonl").touch()
    network.build()
    options = ["--bind", HOSTS["redis"], "--requirepass", (password := unique()), "--unixsocket", "socket", *AOF]
    server = network.run("redis", os.environ.get("REDIS_SERVER") or "redis-server", *options)
    server.wait_until(lambda: "eady to accept connections" in server.output(), "Redis was ready")
    client = network.enter_context(redis.Redis(unix_socket_path=str(server.folder / "socket"), password=password))
    env = {
        "FUNCGRAPH_REDIS_URL": f"redis://:{password}@{HOSTS['redis']}:6379/0",
        "FUNCGRAPH_NAMESPACE": "funcgraph",
        "FUNCGRAPH_LEASE_SECONDS": terms.LEASE,
        "FUNCGRAPH_IMPORTS": "tests.chaos.flows",
        "CHAOS_FOLDER": folder,
    }

    def python(host, *arguments):
        process = network.run(host, sys.executable, *arguments, env=env)
        (folder / "output" / f"{host}-{process.pid}.log").hardlink_to(process.log_file)
        return process

    workers = [python(host, "-m", "celery", "-A", "workers", "worker", "-n", host) for host in ("cut", "other")]
    wait_for(lambda: sum(map(client.scard, client.keys("{funcgraph}:crew:*"))) == 2, what="both workers to join")
    coordinator = python("coordinator", "-c", "from tests.chaos.coordinator import main; main('run', ['slow'])")
    for brief in (True, False):
        partition_and_heal(network, folder, *workers, brief=brief)
    (folder / "stop").touch()
    assert coordinator.wait() == 0, coordinator.output()
    assert python("coordinator", "-c", "from tests.chaos.coordinator import delete; delete()").wait() == 0

    def orphans():
        return checker.orphans(client, [worker.pid for worker in workers])

    with contextlib.suppress(AssertionError):  # the report names those that are left
        wait_for(lambda: not orphans())
    left = orphans()
    server.terminate()
    for file in (server.folder / "appendonlydir").glob("*.incr.aof"):
        shutil.copy(file, folder / "aof")
    return checker.check(folder, left)


def main():
    if sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("ip"):
        sys.exit("This makes network namespaces. Run it as root, on Linux, with iproute2 installed.")
    folder = Path(tempfile.mkdtemp(prefix="funcgraph-machines-"))
    print(f"Logs are in {folder}, and stay if a check fails.")
    with Network() as network:
        report = run(folder, network)
    print(report)
    if report.violations:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
