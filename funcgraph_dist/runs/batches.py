"""Several runs of one graph, side by side."""

import asyncio
import contextlib
import contextvars
import functools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed, wait
from typing import Any

from funcgraph_dist import async_bridge
from funcgraph_dist.calls import nesting
from funcgraph_dist.calls.context import find_scope
from funcgraph_dist.futures.pausing import Paused
from funcgraph_dist.runs.config import merge
from funcgraph_dist.types import AnyConfig

Configs = AnyConfig | Sequence[AnyConfig] | None
_THREADS = 32


class Batches:
    """A failure or a pause is raised once the other runs have ended, so that none is left running unwatched."""

    config: AnyConfig | None
    invoke: Callable[..., Any]
    ainvoke: Callable[..., Awaitable[Any]]

    def batch(
        self, inputs: Sequence[Any], config: Configs = None, *, return_exceptions: bool = False, **options: Any
    ) -> list[Any]:
        outputs = dict(self.batch_as_completed(inputs, config, return_exceptions=return_exceptions, **options))
        return [outputs[index] for index in range(len(inputs))]

    async def abatch(
        self, inputs: Sequence[Any], config: Configs = None, *, return_exceptions: bool = False, **options: Any
    ) -> list[Any]:
        pairs = self.abatch_as_completed(inputs, config, return_exceptions=return_exceptions, **options)
        outputs = {index: output async for index, output in pairs}
        return [outputs[index] for index in range(len(inputs))]

    def batch_as_completed(
        self, inputs: Sequence[Any], config: Configs = None, *, return_exceptions: bool = False, **options: Any
    ) -> Iterator[tuple[int, Any]]:
        """Each input's index and output, as its run ends."""
        nesting.refuse_to_block(caller := find_scope())
        configs, width = self._spread(inputs, config)
        indexes: dict[Future[Any], int] = {Future(): index for index in range(len(inputs))}
        due = deque(indexes.items())

        if caller:  # Threads start in no repeatable order, so replay tells the items apart by their index.
            caller.ledger.begin_batch()

        def one(index: int) -> Any:
            if caller:
                caller.ledger.begin_batch_item(index)
            return self.invoke(inputs[index], configs[index], **options)

        def serve() -> None:
            with contextlib.suppress(IndexError):  # The queue is empty once every input has been taken.
                while True:
                    future, index = due.popleft()
                    async_bridge.fill(future, functools.partial(contextvars.copy_context().run, one, index))

        try:
            # After Ctrl-C, the process would wait for an executor's threads, and so for their runs.
            for _ in range(min(width or _THREADS, len(inputs))):
                async_bridge.in_thread(serve, "funcgraph-batch")
            for future in as_completed(indexes):
                yield indexes[future], _output(future, return_exceptions)
        except (Exception, Paused) as error:
            wait(indexes)
            if isinstance(error, Paused) and caller:
                caller.ledger.hand_pause()
            raise
        finally:
            due.clear()

    async def abatch_as_completed(
        self, inputs: Sequence[Any], config: Configs = None, *, return_exceptions: bool = False, **options: Any
    ) -> AsyncIterator[tuple[int, Any]]:
        configs, width = self._spread(inputs, config)
        room = asyncio.Semaphore(width or len(inputs))
        ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()

        async def one(index: int) -> Any:
            async with room:
                return await self.ainvoke(inputs[index], configs[index], **options)

        indexes = {asyncio.create_task(one(index)): index for index in range(len(inputs))}
        for task in indexes:
            task.add_done_callback(ended.put_nowait)
        try:
            for _ in indexes:
                task = await ended.get()
                yield indexes[task], _output(task, return_exceptions)
        except BaseException as error:
            if not isinstance(error, Exception | Paused):  # The reader has gone.
                for task in indexes:
                    task.cancel()
            await asyncio.gather(*indexes, return_exceptions=True)
            if isinstance(error, Paused) and (caller := find_scope()):
                caller.ledger.hand_pause()
            raise

    def _spread(self, inputs: Sequence[Any], config: Configs) -> tuple[Sequence[AnyConfig | None], int | None]:
        """A config for each input, and how many may run at once."""
        configs: Sequence[AnyConfig | None] = config if isinstance(config, Sequence) else [config] * len(inputs)
        if len(configs) != len(inputs):
            raise ValueError(
                f"There are {len(inputs)} inputs and {len(configs)} configs. Pass one config, or one for each."
            )
        return configs, merge(self.config, *configs[:1]).get("max_concurrency")


def _output(future: "Future[Any] | asyncio.Task[Any]", return_exceptions: bool) -> Any:
    error = future.exception()
    return error if return_exceptions and isinstance(error, Exception) else future.result()
