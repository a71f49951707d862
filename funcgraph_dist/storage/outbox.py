"""Every write of this process, in order, through one connection.

A thread sends whatever has piled up as one batch: a lone write leaves at once, and a burst shares a round trip. Batches
are numbered, so one whose reply was lost is sent again and still acts once.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

from funcgraph_dist.errors import StorageError

Op: TypeAlias = tuple[Any, ...]  # a verb's name, then its arguments
logger = logging.getLogger("funcgraph_dist")

LAST: Op = ("leave",)  # it closes the outbox, since any later write would register the process again
_MOST_OPS = 250


class _Request(NamedTuple):
    ops: tuple[Op, ...]
    reply: Future[list[bytes]]


class Outbox:
    def __init__(
        self,
        apply: Callable[[list[Any]], list[Any]],
        period: float,
        on_tick: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self._apply = apply
        self._period = period
        self._on_tick = on_tick
        self._on_end = on_end
        # SimpleQueue alone is safe to use from signal handlers and finalizers.
        self._queue: queue.SimpleQueue[Op | _Request] = queue.SimpleQueue()
        self.send: Callable[[Op], None] = self._queue.put
        self.backlog = self._queue.qsize
        self.closed = False
        self._next_tick = time.monotonic() + period
        self._next_timer = 0.0
        threading.Thread(target=self._run, name="funcgraph-outbox", daemon=True).start()

    def request(self, *ops: Op) -> Future[list[bytes]]:
        """Send verbs in one batch, after all that was sent before. The future gets the reply of the first."""
        reply: Future[list[bytes]] = Future()
        self._queue.put(_Request(ops, reply))
        if self.closed:
            self._refuse_the_rest()
        return reply

    def _run(self) -> None:
        while not self.closed:
            self._send_batch()
        self._refuse_the_rest()
        self._on_end()

    def _send_batch(self) -> None:
        ops, requests = self._gather()
        replies: dict[int, list[bytes]] = {}
        failure: Exception | None = None
        try:
            replies = self._round_trip(ops)
        except Exception as error:
            failure = error
            if not self.closed:
                logger.exception("A batch of writes to Redis failed.")
        if ops and ops[-1] is LAST:
            self.closed = True
        for index, reply in replies.items():
            if reply[:1] == [b"error"] and not any(index == at for at, _ in requests):
                logger.error("Redis could not apply %r: %r", ops[index][0], reply[1])
        for index, future in requests:
            reply = replies.get(index, [])
            if failure or reply[:1] == [b"error"]:
                future.set_exception(failure or StorageError(f"Redis could not apply {ops[index][0]!r}: {reply[1]!r}"))
            else:
                future.set_result(reply)

    def _gather(self) -> tuple[list[Op], list[tuple[int, Future[list[bytes]]]]]:
        due = min(self._next_tick, self._next_timer)
        try:
            item = self._queue.get(timeout=max(0.0, due - time.monotonic()))
        except queue.Empty:
            item = None
        ops: list[Op] = []
        requests = []
        if (now := time.monotonic()) >= due:
            ops.append(("tick",))
            if now >= self._next_tick:
                self._next_tick = now + self._period
                self._on_tick()
            self._next_timer = self._next_tick
        while item is not None:
            if isinstance(item, _Request):
                requests.append((len(ops) if item.ops else -1, item.reply))
                ops += item.ops
            else:
                ops.append(item)
            # A value may be 128 MB, and Redis drops a client whose command passes 1 GB.
            full = len(ops) >= _MOST_OPS or (ops and type(last := ops[-1][-1]) is bytes and len(last) > 2**20)
            item = None if full or (ops and ops[-1] is LAST) else self._take()
        return ops, requests

    def _take(self) -> Op | _Request | None:
        try:
            return self._queue.get_nowait()
        except queue.Empty:
            return None

    def _round_trip(self, ops: list[Op]) -> dict[int, list[bytes]]:
        if not ops:
            return {}
        if len(ops) > 1 and ops[-1] is LAST:  # leaving deletes the record by which a batch sent twice acts once
            earlier = self._round_trip(ops[:-1])
            self._round_trip([LAST])
            return earlier
        arguments: list[Any] = []
        for op in ops:
            arguments += (op[0], len(op) - 1, *op[1:])
        reply = self._apply(arguments)
        if reply[0] != b"":
            self._next_timer = min(self._next_timer, time.monotonic() + int(reply[0]) / 1000)
        replies, at = {}, 2
        while at < len(reply):
            end = at + 2 + int(reply[at + 1])
            replies[int(reply[at])] = reply[at + 2 : end]
            at = end
        return replies

    def _refuse_the_rest(self) -> None:
        while (item := self._take()) is not None:
            if isinstance(item, _Request):
                item.reply.set_exception(StorageError("The connection to Redis was closed by configure() or by exit."))
