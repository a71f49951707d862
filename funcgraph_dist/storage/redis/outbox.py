"""Every write of this process, in order, through one connection.

A thread sends whatever has piled up as one batch: a lone write leaves at once, and a burst shares a round trip. Batches
are numbered, so one whose reply was lost is sent again and still acts once.
"""

import logging
import queue
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from funcgraph_dist import async_bridge
from funcgraph_dist.errors import StorageError
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.command import Command, Reply
from funcgraph_dist.storage.redis.connect import TurnedAwayError

logger = logging.getLogger("funcgraph_dist")

LAST = commands.leave()  # This closes the outbox, since any later write would register the process again.
MOST_COMMANDS, _MOST_BYTES = 250, 2**19
_BYTES_PER_WRITE = 2048  # The backlog counts this many queued bytes as one more write.


class BatchReply(NamedTuple):
    replies: dict[int, Reply]  # These are by the index of the command, and only some commands reply.
    timer_in: float | None  # A timer is due in this many seconds.


class Sender(Protocol):
    def apply(self, batch: Sequence[Command[object]], size: int) -> BatchReply:
        """Have Redis apply the batch once, waiting for as long as it is away."""

    def before_tick(self) -> None: ...

    def give_up(self, refused: Sequence[Command[object]], cause: str) -> list[Command[object]]:
        """Redis will never take these. Returns the commands to send before any other."""


class _Item(NamedTuple):
    commands: tuple[Command[object], ...]
    size: int
    reply: Future[Reply] | None = None


def _size_of(together: Sequence[Command[object]]) -> int:
    return sum([len(each) for command in together for each in command.arguments if not isinstance(each, int)])


class Outbox:
    def __init__(self, sender: Sender, period: float) -> None:
        self._sender = sender
        self._period = period
        # SimpleQueue alone is safe to use from signal handlers and finalizers.
        self._queue: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        self._queued_bytes = 0  # No lock guards this, so it is put right whenever the queue is empty.
        self._batch: list[_Item] = []
        self._held_over: _Item | None = None
        self.closed = False
        self.why_closed = "The connection to Redis was closed by configure() or by exit."
        self._next_tick = time.monotonic() + period
        self._next_timer = 0.0

    def send(self, command: Command[object]) -> None:
        self._put((command,), None)

    def request(self, *together: Command[object]) -> Future[Reply]:
        """Send commands in one batch, after all that was sent before. The future gets the reply of the first."""
        reply: Future[Reply] = async_bridge.Promise()
        self._put(together, reply)
        return reply

    def backlog(self) -> int:
        """How many writes are waiting. A large one counts as many, so that a bound on this bounds memory."""
        return self._queue.qsize() + max(0, self._queued_bytes) // _BYTES_PER_WRITE

    def _put(self, together: tuple[Command[object], ...], reply: Future[Reply] | None) -> None:
        size = _size_of(together)
        self._queued_bytes += size
        self._queue.put(_Item(together, size, reply))
        if self.closed:
            self._refuse_the_rest()

    def run(self) -> None:
        while not self.closed:
            self._send_batch()

    def end(self) -> None:
        """Fail all who still wait. The thread that ran `run` calls this, however that ended."""
        self.closed = True
        for item in (*self._batch, self._held_over):
            if item and item.reply and not item.reply.done():
                item.reply.set_exception(StorageError(self.why_closed))
        self._refuse_the_rest()

    def _send_batch(self) -> None:
        size = self._gather()
        batch = [command for item in self._batch for command in item.commands]
        replies: dict[int, Reply] = {}
        failure: Exception | None = None
        try:
            replies = self._round_trip(batch, size)
        except TurnedAwayError:
            raise
        except Exception as error:
            failure = error
            if not self.closed:
                logger.exception("A batch of writes to Redis failed.")
                self._give_up([each for each in batch if size > _MOST_BYTES or each.stores_value], str(error))
        if batch and batch[-1] is LAST:
            self.closed = True
        errors = {
            index: f"Redis could not apply {batch[index].name!r}: {reply[1]!r}"
            for index, reply in replies.items()
            if reply[:1] == [b"error"]
        }
        for index, cause in errors.items():
            logger.error("%s", cause)
            if batch[index].stores_value:
                self._give_up([batch[index]], cause)
        self._answer(replies, errors, failure)

    def _answer(self, replies: dict[int, Reply], errors: dict[int, str], failure: Exception | None) -> None:
        index = 0
        for item in self._batch:
            first = index if item.commands else -1
            index += len(item.commands)
            if item.reply and (failure or first in errors):
                item.reply.set_exception(failure or StorageError(errors[first]))
            elif item.reply:
                item.reply.set_result(replies.get(first, []))
        self._batch = []

    def _give_up(self, refused: list[Command[object]], cause: str) -> None:
        self._round_trip(self._sender.give_up(refused, cause), 0)

    def _gather(self) -> int:
        """Fill the batch, and return its size. A write over the bound has no company, so that it fails alone."""
        due = min(self._next_tick, self._next_timer)
        self._held_over = self._held_over or self._take(max(0.0, due - time.monotonic()))
        count = size = 0
        if (now := time.monotonic()) >= due:
            self._batch.append(_Item((commands.tick(),), 0))
            if now >= self._next_tick:
                self._next_tick = now + self._period
                self._sender.before_tick()
            self._next_timer = self._next_tick
        while (item := self._held_over) and not (count and size + item.size > _MOST_BYTES):
            self._batch.append(item)
            count += len(item.commands)
            size += item.size
            is_full = count >= MOST_COMMANDS or (item.commands and item.commands[-1].ends_batch)
            self._held_over = None if is_full else self._take()
        return size

    def _take(self, timeout: float = 0) -> _Item | None:
        try:
            item = self._queue.get(timeout > 0, timeout)
        except queue.Empty:
            self._queued_bytes = 0
            return None
        self._queued_bytes -= item.size
        return item

    def _round_trip(self, batch: list[Command[object]], size: int) -> dict[int, Reply]:
        if not batch:
            return {}
        # Leaving deletes the record by which a batch that is sent twice acts once, so it goes by itself.
        if len(batch) > 1 and batch[-1] is LAST:
            earlier = self._round_trip(batch[:-1], size)
            self._round_trip([LAST], 0)
            return earlier
        replies, timer_in = self._sender.apply(batch, size)
        if timer_in is not None:
            self._next_timer = min(self._next_timer, time.monotonic() + timer_in)
        if replies and replies[last := max(replies)] == [b"resend"] and (in_full := batch[last].in_full):
            del replies[last]
            batch[last] = in_full()
            rest = self._round_trip(batch[last:], _size_of(batch[last:]))
            replies |= {last + index: reply for index, reply in rest.items()}
        return replies

    def _refuse_the_rest(self) -> None:
        while item := self._take():
            if item.reply:
                item.reply.set_exception(StorageError(self.why_closed))
