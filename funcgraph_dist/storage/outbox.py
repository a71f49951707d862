"""Every write of this process, in order, through one connection.

A thread sends whatever has piled up as one batch: a lone write leaves at once, and a burst shares a round trip. Batches
are numbered, so one whose reply was lost is sent again and still acts once.
"""

import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

from funcgraph_dist import waiting
from funcgraph_dist.errors import StorageError

Op: TypeAlias = tuple[Any, ...]  # a verb's name, then its arguments
logger = logging.getLogger("funcgraph_dist")

LAST: Op = ("leave",)  # it closes the outbox, since any later write would register the process again
_MOST_OPS, _MOST_BYTES = 250, 2**19
_BYTES_PER_WRITE = 2048  # in the backlog
_BYTES_PER_ARGUMENT = 8  # about what the protocol adds


class _Item(NamedTuple):
    ops: tuple[Op, ...]
    size: int
    reply: Future[list[bytes]] | None = None


class Outbox:
    def __init__(
        self,
        apply: Callable[[list[Any], int], list[Any]],
        period: float,
        on_tick: Callable[[], None],
        on_refused: Callable[[list[Op], str], list[Op]],
    ) -> None:
        """`on_refused` gets writes that Redis will never take and why, and returns those to send before any other."""
        self._apply = apply
        self._period = period
        self._on_tick = on_tick
        self._on_refused = on_refused
        # SimpleQueue alone is safe to use from signal handlers and finalizers.
        self._queue: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        self._bytes = 0  # queued. No lock guards it, so it is put right whenever the queue is empty.
        self._batch: list[_Item] = []
        self._held_over: _Item | None = None
        self.closed = False
        self.why_closed = "The connection to Redis was closed by configure() or by exit."
        self._next_tick = time.monotonic() + period
        self._next_timer = 0.0

    def send(self, op: Op) -> None:
        self._put((op,), None)

    def request(self, *ops: Op) -> Future[list[bytes]]:
        """Send verbs in one batch, after all that was sent before. The future gets the reply of the first."""
        reply: Future[list[bytes]] = waiting.Promise()
        self._put(ops, reply)
        return reply

    def backlog(self) -> int:
        """How many writes are waiting. A large one counts as many, so that a bound on this bounds memory."""
        return self._queue.qsize() + max(0, self._bytes) // _BYTES_PER_WRITE

    def _put(self, ops: tuple[Op, ...], reply: Future[list[bytes]] | None) -> None:
        size = sum([len(each) for op in ops for each in op if type(each) is bytes or type(each) is str])
        self._bytes += size
        self._queue.put(_Item(ops, size, reply))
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
        ops = [op for item in self._batch for op in item.ops]
        replies: dict[int, list[bytes]] = {}
        failure: Exception | None = None
        try:
            replies = self._round_trip(ops, size)
        except Exception as error:
            failure = error
            if not self.closed:
                logger.exception("A batch of writes to Redis failed.")
                self._give_up([op for op in ops if size > _MOST_BYTES or op[0] == "put_blob"], str(error))
        if ops and ops[-1] is LAST:
            self.closed = True
        errors = {
            index: f"Redis could not apply {ops[index][0]!r}: {reply[1]!r}"
            for index, reply in replies.items()
            if reply[:1] == [b"error"]
        }
        for index, cause in errors.items():
            logger.error("%s", cause)
            if ops[index][0] == "put_blob":
                self._give_up([ops[index]], cause)
        index = 0
        for item in self._batch:
            first, index = index if item.ops else -1, index + len(item.ops)
            if item.reply and (failure or first in errors):
                item.reply.set_exception(failure or StorageError(errors[first]))
            elif item.reply:
                item.reply.set_result(replies.get(first, []))
        self._batch = []

    def _give_up(self, ops: list[Op], cause: str) -> None:
        self._round_trip(self._on_refused(ops, cause), 0)

    def _gather(self) -> int:
        """Fill the batch, and return its size. A write over the bound has no company, so that it fails alone."""
        due = min(self._next_tick, self._next_timer)
        self._held_over = self._held_over or self._take(max(0.0, due - time.monotonic()))
        count = size = 0
        if (now := time.monotonic()) >= due:
            self._batch.append(_Item((("tick",),), 0))
            if now >= self._next_tick:
                self._next_tick = now + self._period
                self._on_tick()
            self._next_timer = self._next_tick
        while (item := self._held_over) and not (count and size + item.size > _MOST_BYTES):
            self._batch.append(item)
            count, size = count + len(item.ops), size + item.size
            is_full = count >= _MOST_OPS or (item.ops and item.ops[-1] is LAST)
            self._held_over = None if is_full else self._take()
        return size

    def _take(self, timeout: float = 0) -> _Item | None:
        try:
            item = self._queue.get(timeout > 0, timeout)
        except queue.Empty:
            self._bytes = 0
            return None
        self._bytes -= item.size
        return item

    def _round_trip(self, ops: list[Op], size: int) -> dict[int, list[bytes]]:
        if not ops:
            return {}
        if len(ops) > 1 and ops[-1] is LAST:  # leaving deletes the record by which a batch sent twice acts once
            earlier = self._round_trip(ops[:-1], size)
            self._round_trip([LAST], 0)
            return earlier
        arguments: list[Any] = []
        for op in ops:
            arguments += (op[0], len(op) - 1, *op[1:])
        reply = self._apply(arguments, size + _BYTES_PER_ARGUMENT * len(arguments))
        if reply[0] != b"":
            self._next_timer = min(self._next_timer, time.monotonic() + int(reply[0]) / 1000)
        replies, at = {}, 2
        while at < len(reply):
            end = at + 2 + int(reply[at + 1])
            replies[int(reply[at])] = reply[at + 2 : end]
            at = end
        return replies

    def _refuse_the_rest(self) -> None:
        while item := self._take():
            if item.reply:
                item.reply.set_exception(StorageError(self.why_closed))
