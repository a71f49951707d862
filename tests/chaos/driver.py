"""Keeps a fleet at strength while faults strike it, lets the runs finish, and hands the evidence to the checker."""

import contextlib
import itertools
import os
import random
import shutil
import time

from tests.chaos import checker, notes, terms
from tests.chaos.faults import FAULTS
from tests.harness import ROOT, Fleet, Python, run_python, wait_for
from tests.proxy import Proxy

STRENGTH = {"worker": 3, "coordinator": 3}
PACE = 0.5  # mean seconds between faults
PATIENCE = 90
# With `appendfsync no` Redis still writes the file before it replies, which is all that a killed process needs.
AOF = ("--appendonly", "yes", "--appendfsync", "no", "--auto-aof-rewrite-percentage", "0")


class Rig(contextlib.ExitStack):
    def __init__(self, folder, seed, engine):
        super().__init__()
        for name in ("open", "aof", "output"):
            (folder / name).mkdir()
        self.folder = folder
        self.fleet = self.enter_context(Fleet(*AOF, lease_seconds=terms.LEASE))
        self.redis = self.fleet.redis
        self.proxy = self.enter_context(Proxy(self.redis))
        self.proxy.on_reply, self.replies_to_lose = self._pass_reply, 0
        self.env = self.fleet.env | {
            "FUNCGRAPH_REDIS_URL": self.proxy.url,
            "FUNCGRAPH_IMPORTS": None,
            "CHAOS_FOLDER": folder,
            "PYTHONPATH": os.pathsep.join(str(path.resolve()) for path in (engine, ROOT) if path),
        }
        self.roles, self.retired = {}, set()
        self.lasting = {}  # by fault in progress: its target, and when to go on with it
        self._names = (f"{seed}-{number}" for number in itertools.count())

    def _pass_reply(self, _, reply):
        self.replies_to_lose -= 1
        return reply if self.replies_to_lose < 0 else None

    def members(self, role):
        return [each for each, its in self.roles.items() if its == role and each not in self.retired]

    def retire(self, process):
        self.retired.add(process)
        return process

    def start(self, role):
        if role == "worker":
            process = self.fleet.start_worker(
                "-c", "4", include=["tests.chaos.flows"], env=self.env, wait=False, mingle=True
            )
        else:
            code = f"from tests.chaos.coordinator import main; main({next(self._names)!r}, {terms.EVERYDAY!r})"
            process = self.enter_context(Python(code, env=self.env))
        self.roles[process] = role

    def keep_output(self, process):
        shutil.copy(process.log_file, self.folder / "output" / f"{self.roles[process]}-{process.pid}.log")

    def tend(self, roles=STRENGTH):
        """Undo the faults that are due, and replace the processes that have ended."""
        time.sleep(0.02)
        for steps, (target, due) in list(self.lasting.items()):
            if time.monotonic() >= due:
                self.go_on(steps, target)
        for process, role in list(self.roles.items()):
            if not process.alive:
                facts = {"role": role, "process": process.pid, "code": process.popen.returncode}
                notes.note("exit", self.folder, **facts, struck=process in self.retired, last=process.output()[-300:])
                self.keep_output(process)
                del self.roles[process]
        for role in roles:
            if self.redis.alive and len(self.members(role)) < STRENGTH[role]:
                self.start(role)

    def go_on(self, steps, target):
        self.lasting.pop(steps, None)
        if (seconds := next(steps, None)) is not None:
            self.lasting[steps] = target, time.monotonic() + seconds

    def targets(self, role):
        """Those that are at work and unharmed. None while most of them are not, so that runs still make progress."""
        harmed = [target for target, _ in self.lasting.values()]
        if role in (None, "redis"):
            return [None] if role is None else [] if self.redis in harmed else [self.redis]
        fit = [each for each in self.members(role) if each not in harmed and self.is_ready(each)]
        return fit if len(fit) > 1 else []

    def is_ready(self, process):
        if self.roles[process] == "worker":
            return self.redis.alive and process.record()
        return process.stdout()

    def strike(self, name, chance):
        fault, deadline = FAULTS[name], time.monotonic() + PATIENCE
        while not (targets := self.targets(fault.target)):
            assert time.monotonic() < deadline, f"No {fault.target} became fit for work. See {self.folder}."
            self.tend()
        target = chance.choice(targets)
        notes.note("fault", self.folder, name=name, process=target and target.pid)
        if steps := fault(self, target, chance):
            self.go_on(steps, target)

    def keep_aof(self):
        for file in (self.redis.folder / "appendonlydir").glob("*.incr.aof"):
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                os.link(file, self.folder / "aof" / file.name)

    def compact(self):
        """Keep restarts quick, without losing the history."""
        self.keep_aof()
        self.redis.client.bgrewriteaof()
        wait_for(lambda: not self.redis.client.info("persistence")["aof_rewrite_in_progress"])

    def tend_until(self, condition, seconds, roles=STRENGTH):
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self.tend(roles)

    def finish(self):
        """Let every run end, delete the threads, and return the keys that then have no owner."""
        self.tend_until(lambda: not self.lasting, PATIENCE)
        (self.folder / "stop").touch()
        self.tend_until(lambda: not any((self.folder / "open").iterdir()), PATIENCE)
        self.tend_until(lambda: not self.members("coordinator") and not self.retired & set(self.roles), 30, ["worker"])
        for process, role in self.roles.items():
            if role == "coordinator" or process in self.retired:
                notes.note("stuck", self.folder, role=role, process=process.pid)
        self.redis.client.save()
        shutil.copy(self.redis.folder / "dump.rdb", self.folder)  # to look into, should a check fail
        self.replies_to_lose = 0
        run_python("from tests.chaos.coordinator import delete; delete()", env=self.env)

        def orphans():
            return checker.orphans(self.redis.client, [each.pid for each in self.members("worker")])

        self.tend_until(lambda: time.sleep(0.2) or not orphans(), 30 * terms.LEASE, ["worker"])
        return orphans()


def run(folder, seed, count, *, only=None, engine=None):
    """The seed fixes the faults and each coordinator's orders. How they interleave is up to the machine."""
    chance, names = random.Random(seed), only or list(FAULTS)
    with Rig(folder, seed, engine) as rig:
        try:
            rig.tend_until(lambda: all(len(rig.targets(role)) == most for role, most in STRENGTH.items()), PATIENCE)
            for number, name in enumerate(chance.choices(names, [FAULTS[name].weight for name in names], k=count), 1):
                rig.tend_until(lambda: False, chance.uniform(0, 2 * PACE))
                rig.strike(name, random.Random(chance.random()))
                if number % 50 == 0:
                    print(f"{number} faults", flush=True)
            orphans = rig.finish()
            rig.redis.stop()
        finally:
            rig.keep_aof()
            for process in rig.roles:
                rig.keep_output(process)
    return checker.check(folder, orphans)
