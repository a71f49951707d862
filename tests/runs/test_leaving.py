"""A caller that leaves, by Ctrl-C or by `break`, frees its thread."""

import asyncio
import contextlib
import itertools
import os
import sys

import pytest

import funcgraph_dist
from funcgraph_dist import EmptyInputError, RedisSaver, ThreadBusyError, entrypoint
from tests.flows import cli as flows
from tests.harness import new_thread

ENGINE = tuple(os.path.join(os.path.dirname(funcgraph_dist.__file__), folder) for folder in ("pregel", "runs"))


def interrupted_at(instant, use):
    """Python delivers a signal as a function begins or a built-in returns. Says whether there was such an instant."""
    instants, hit = itertools.count(), []

    def profile(frame, event, _):
        frames = (frame, frame.f_back) if event == "call" else (frame,) if event == "c_return" else ()
        if any(each.f_code.co_filename.startswith(ENGINE) for each in frames) and next(instants) == instant:
            hit.append(instant)
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            use()
        finally:
            sys.setprofile(None)
    return bool(hit)


USES = {
    "invoke": lambda thread: flows.echo.invoke(1, thread),
    "stream": lambda thread: list(flows.echo.stream(1, thread)),
    "start": lambda thread: flows.echo.start(1, thread),
    "update_state": lambda thread: flows.echo.update_state(thread, 1),
}


# Some instants fall where a dropped generator is being closed, and Python ignores an exception there.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("use", USES)
def test_ctrl_c_at_any_instant_leaves_the_thread_free(distributed, use):
    flows.echo.invoke(0, new_thread())
    for instant in itertools.count():
        thread = new_thread()
        if not interrupted_at(instant, lambda: USES[use](thread)):  # noqa: B023
            break
        with contextlib.suppress(EmptyInputError):  # if it had not begun
            if use == "start":  # once it is handed over, it is meant to outlive its caller
                with contextlib.suppress(ThreadBusyError):
                    flows.echo.start(None, thread)
                assert flows.echo.attach(thread).result(30) == 1
            assert flows.echo.invoke(None, thread) == 1, instant
    assert instant > 30


@entrypoint(checkpointer=RedisSaver())
async def talks(forever, writer):
    writer("hello")
    if forever:
        await asyncio.Event().wait()
    return "done"


async def wrapped(chunks, depth):
    async for chunk in wrapped(chunks, depth - 1) if depth > 1 else chunks():
        yield chunk


@pytest.mark.parametrize("depth", [0, 1, 5])
@pytest.mark.parametrize("then", ["ainvoke", "aupdate_state"])
def test_the_thread_is_free_right_after_break(mode, thread, depth, then):
    def chunks():
        return talks.astream(True, thread, stream_mode="custom")

    async def main():
        async for _ in wrapped(chunks, depth) if depth else chunks():
            break
        await (talks.ainvoke(False, thread) if then == "ainvoke" else talks.aupdate_state(thread, "done"))

    asyncio.run(main())
    assert talks.get_state(thread).values == "done"


def test_a_stream_that_is_still_held_keeps_its_thread(embedded, thread):
    async def main():
        async with contextlib.aclosing(talks.astream(True, thread, stream_mode="custom")) as chunks:
            await anext(chunks)
            with pytest.raises(ThreadBusyError):
                await talks.ainvoke(False, thread)

    asyncio.run(main())
