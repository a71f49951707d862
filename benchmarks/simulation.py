"""Workers and coordinators that run no tasks, but send Redis the real commands and read its real messages.

All of them live on one thread. Each has a connection that writes and one that waits on its inbox, as a real one does.
"""

import contextlib
import itertools
import selectors
import socket
import time
import uuid
from typing import NamedTuple

import hiredis
import redis

from funcgraph_dist.storage.redis import commands, library, messages, outbox
from funcgraph_dist.storage.redis.keys import FORMAT, Keys, thread_key
from funcgraph_dist.storage.redis.lanes import Lane
from tests.harness import PATIENCE

PLAIN = Lane("sync", "default", "app.tasks.echo", 1)
SPEC = b"s" * 100
KEPT = b"kept"  # A process keeps a job with this spec until it is told to finish it.


class Cost(NamedTuple):
    cpu: float  # This is in seconds of Redis's own time, so other load on the machine barely changes it.
    commands: float  # Those that the Lua library calls count too.


def spent(server):
    info = server.client.info("cpu", "stats")
    return Cost(info["used_cpu_sys"] + info["used_cpu_user"], info["total_commands_processed"])


def cost_of(server, work, per=1):
    before = spent(server)
    work()
    after = spent(server)
    return Cost((after.cpu - before.cpu) / per, (after.commands - before.commands - 1) / per)


def new_id():
    return uuid.uuid4().hex[:20]


class Simulation(contextlib.ExitStack):
    """A namespace of its own. With the default lease nobody has to renew theirs, so Redis does only what is asked."""

    def __init__(self, server, lease_seconds=3600, listen_seconds=0):
        super().__init__()
        self.server, self.keys = server, Keys(new_id()[:9])
        self.lease_ms, self.listen_ms = int(lease_seconds * 1000), int(listen_seconds * 1000)
        self.selector = self.enter_context(selectors.DefaultSelector())
        self.steps = None  # While this is a list, it gets the cost of each batch.

    def worker(self, queues=(PLAIN.queue,), slots=32):
        worker = Process(self)
        facts = commands.WorkerFacts(0, "simulated", FORMAT, "threads")
        offer = commands.offer_worker_slots(
            name=worker.id, sync_slots=slots, async_slots=1000, queues=queues, tasks=[PLAIN.task], facts=facts
        )
        worker.send(offer)
        return worker

    def deliver(self, seconds):
        """Let each process that has messages handle them. Returns whether any had."""
        ready = self.selector.select(seconds)
        for key, _ in ready:
            key.data.receive()
        return bool(ready)

    def run_until(self, condition, ticker=None):
        """`ticker` is the process that fires the timers, if any are needed."""
        deadline = time.monotonic() + 4 * PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError("The simulation has stalled.")
            if ticker:
                ticker.send(commands.tick())
            self.deliver(0 if ticker and ticker.has_timer_due else 0.01)


class Process:
    def __init__(self, simulation):
        self.simulation, self.id = simulation, new_id()
        self.cursor, self.batch_numbers = b"0-0", itertools.count(1)
        self.has_timer_due = False
        self.kept = []  # These are the jobs that it is running, oldest first.
        self.outcomes = 0
        self.on_outcome = lambda outcome: None
        self.writer = redis.Connection(host="127.0.0.1", port=simulation.server.port, protocol=2)
        simulation.callback(self.writer.disconnect)
        self.listener = simulation.enter_context(socket.create_connection(("127.0.0.1", simulation.server.port)))
        self.reader = hiredis.Reader()
        simulation.selector.register(self.listener, selectors.EVENT_READ, self)
        self.apply([])
        self.listen()

    def send(self, *writes):
        """Send these in batches as large as the outbox would make them."""
        for at in range(0, len(writes), outbox.MOST_COMMANDS):
            batch = writes[at : at + outbox.MOST_COMMANDS]
            if self.simulation.steps is None:
                self.apply(batch)
            else:
                self.simulation.steps.append(cost_of(self.simulation.server, lambda batch=batch: self.apply(batch)))

    def apply(self, batch):
        ms, _, sequence = self.cursor.partition(b"-")
        header = self.id, next(self.batch_numbers), self.simulation.lease_ms, b"%b-%d" % (ms, int(sequence) + 1)
        timer_ms, _, *flat = library.run(self.writer, self.simulation.keys.prefix, [*header, *library.flatten(batch)])
        self.has_timer_due = timer_ms == 0
        replies = library.split_replies(flat)
        for reply in replies.values():
            if reply[:1] == [b"error"]:
                raise AssertionError(f"Redis could not apply a command: {reply[1]}")
        return replies

    def ask(self, command):
        return command.parse(self.apply([command])[0])

    def send_as_keeper(self, command):
        library.run(self.writer, self.simulation.keys.prefix, [self.id, 0, 0, "", *library.flatten([command])])

    def listen(self):
        inbox = self.simulation.keys("inbox", self.id)
        read = "XREAD", "COUNT", 1000, "BLOCK", self.simulation.listen_ms, "STREAMS", inbox, self.cursor
        self.listener.sendall(hiredis.pack_command(read))

    def receive(self):
        self.reader.feed(self.listener.recv(2**20))
        if (streams := self.reader.gets()) is False:
            return
        entries = streams[0][1] if streams else []
        if entries:
            self.cursor = entries[-1][0]
        self.listen()
        finished = []
        for _, fields in entries:
            match messages.parse(*fields):
                case messages.JobGranted() as job:
                    (self.kept if job.spec == KEPT else finished).append(job)
                case messages.CallSettled() as outcome:
                    self.outcomes += 1
                    self.on_outcome(outcome)
        self.finish(*finished)

    def finish(self, *jobs, result=b"result"):
        report = commands.finish_attempt(worker_id=self.id, verdict="done", payload=result)
        self.send(*(report.under(job.fence) for job in jobs))

    def die(self):
        self.simulation.selector.unregister(self.listener)
        self.send(commands.report_death())


class Run:
    def __init__(self, coordinator, tenant=None, has_thread=True):
        self.coordinator, self.id, self.numbers = coordinator, new_id(), itertools.count()
        self.fence = f"{self.id}-#leg"
        self.thread = thread_key("saver", self.id) if has_thread else ""
        opening = commands.open_run(
            run_id=self.id,
            leg="leg",
            thread=self.thread,
            thread_options=commands.ThreadOptions(),
            flow="app.flow",
            is_async=False,
            logs_events=False,
            tenant=tenant,
        )
        coordinator.send(opening)

    def call(self, lane=PLAIN, spec=SPEC, cache=None):
        """The command that makes the run's next call."""
        name = f"r.{next(self.numbers)}"
        return commands.submit_call(name=name, spec=spec, lane=lane, cache=cache, watch_reads=False).under(self.fence)

    def fan_out(self, count, lane=PLAIN, spec=SPEC, cache=None):
        self.coordinator.send(*(self.call(lane, spec, cache) for _ in range(count)))

    def call_and_wait(self, lane=PLAIN):
        seen = self.coordinator.outcomes
        self.coordinator.send(self.call(lane))
        self.coordinator.simulation.run_until(lambda: self.coordinator.outcomes > seen)
