"""Takes Redis's messages to the authors and callers that they are for."""

from collections.abc import Callable

from funcgraph_dist import codec
from funcgraph_dist.calls.auditor import Auditor
from funcgraph_dist.calls.recipients import LocalCall, OpenCalls, Writer
from funcgraph_dist.calls.stopping import fail_leg, stop_error
from funcgraph_dist.errors import SerializationError, StorageError
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Command
from funcgraph_dist.storage.redis.messages import CallSettled, ChunkRelayed, Stop
from funcgraph_dist.storage.redis.partition import Partition


class Router:
    def __init__(self, partition: Partition) -> None:
        self.authors: dict[str, Writer] = {}  # The key is the fence.
        self.callers: dict[str, OpenCalls] = {}  # The key is what the ids of a caller's calls begin with.
        self.relays: dict[str, Callable[[ChunkRelayed], None]] = {}  # The key is the run of a LangGraph node.
        # Each call that this worker handed back as it stopped has here the names of the sleeps that it waits for.
        self.asleep: dict[str, list[str]] = {}
        self._partition = partition
        self._auditor = Auditor(partition, self.authors, self.callers)
        partition.subscribe(CallSettled, self._on_outcome)
        partition.subscribe(Stop, self._on_stop)
        partition.subscribe(ChunkRelayed, self._on_chunk)
        partition.on_refused.append(self._on_refused)
        partition.on_close.append(self._on_close)

    def local_call(self, call_id: str) -> LocalCall | None:
        """It is None if no caller in this process is waiting for the call."""
        prefix, _, n = call_id.rpartition(".")
        caller = self.callers.get(prefix)
        return caller.local_call(int(n)) if caller else None

    def task_of(self, call_id: str) -> object:
        call = self.local_call(call_id)
        return call.task if call else None

    def _on_outcome(self, settled: CallSettled) -> None:
        prefix, _, n = settled.call_id.rpartition(".")
        if caller := self.callers.get(prefix):
            caller.arrive(int(n), settled)

    def _on_stop(self, stop: Stop) -> None:
        if author := self.authors.get(stop.fence):
            author.stop(stop_error(stop.reason, author.journal.run_id), withdraw=stop.reason == "withdrawn")

    def _on_chunk(self, chunk: ChunkRelayed) -> None:
        if relay := self.relays.get(chunk.run_id):
            relay(chunk)

    def _on_close(self) -> None:
        for author in list(self.authors.values()):
            author.stop(StorageError(self._partition.outbox.why_closed))

    def _on_refused(self, fence: str, error: SerializationError) -> Command[object]:
        """Fail the leg or the call. Redis then refuses its later writes, which may name the value that was lost."""
        if author := self.authors.get(fence):
            author.stop(error)
        payload = codec.dumps_error(error)
        if "-#" in fence:  # The fence of a leg names no call.
            return fail_leg(payload).under(fence)
        worker_id = self._partition.process_id
        return commands.finish_attempt(worker_id=worker_id, verdict="failed", payload=payload).under(fence)
