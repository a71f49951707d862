"""Tasks and entrypoints for started runs, their streams and sleep."""

import asyncio
import os
import signal
import threading
import time

from funcgraph_dist import (
    RedisSaver,
    RetryPolicy,
    entrypoint,
    get_config,
    get_runtime,
    get_stream_writer,
    interrupt,
    sleep,
    task,
)
from funcgraph_dist.calls.context import find_scope
from funcgraph_dist.runs import ending
from tests.harness import wait_for

durable = entrypoint(checkpointer=RedisSaver())


@task
def note(log, line):
    log.add(line)
    return line


@task
def hold(log):
    """Runs until the test logs "go", or it is cancelled."""
    log.add("held")
    wait_for(lambda: log.count("go") or get_runtime().cancelled())
    log.add("told" if get_runtime().cancelled() else "released")
    return "held"


@task
async def ahold(log):
    log.add("held")
    try:
        while not log.count("go"):
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        log.add("told")
        raise
    return "held"


@durable
def staged(log):
    log.add(f"body {os.getpid()}")
    write = get_stream_writer()
    write("began")
    results = [note(log, "first").result(), hold(log).result(), note(log, "last").result()]
    write("ended")
    return results


@durable
async def astaged(log):
    log.add(f"body {os.getpid()}")
    write = get_stream_writer()
    write("began")
    results = [await note(log, "first"), await ahold(log), await note(log, "last")]
    write("ended")
    return results


@durable
def echo(value):
    return value


@task
def read_settings():
    return get_runtime().context, get_config()["configurable"].get("user")


@durable
def asking(log):
    note(log, "before").result()
    return interrupt("sure?"), read_settings().result()


@task
def stubborn(log):
    log.add("held")
    log.wait_for("go")


@durable
async def slow_to_pause(log):
    """A sync task goes on though it is cancelled, which holds up the pause."""
    straggler = stubborn(log)
    await asyncio.to_thread(log.wait_for, "held")
    straggler.cancel()
    threading.Timer(0.3, log.add, ["go"]).start()  # A chunk that came too early would come within this time.
    return interrupt("sure?")


@durable
def failing(log):
    note(log, "first").result()
    if log.add("body") == 1:
        raise KeyError("broken")
    return "mended"


@durable
def poison(log):
    note(log, "first").result()
    log.add("body")
    find_scope().author.journal.partition.flush()  # Until Redis hears that the wait is over, a death is not counted.
    os.kill(os.getpid(), signal.SIGKILL)


@task
def stubborn_parent(log):
    log.add("held")
    wait_for(lambda: log.count("go"))
    try:
        return note(log, "child").result()
    finally:
        log.add("unwound")


@durable
def with_descendant(log):
    return stubborn_parent(log).result()


@task(retry_policy=RetryPolicy(initial_interval=3600, max_interval=3600))
def flaky(log):
    log.add("tried")
    raise ConnectionError


@durable
def retrying(log):
    return flaky(log).result()


@task(queue="unserved")
def unserved():
    pass


@durable
def backlog(log):
    futures = [unserved() for _ in range(20)]
    note(log, "queued").result()
    return [future.result() for future in futures]


@task
def follow(log, config, how):
    """Waits for another run, from inside a task."""
    run = staged.start(log, config)
    try:
        return run.result() if how == "result" else [chunk.data for chunk in run.stream("custom")]
    finally:
        log.add("unwound")


@durable
def following(arguments):
    return follow(*arguments).result()


@durable
async def blocking(config):
    return next(echo.start(1, config).stream())


@durable
def chatty(count):
    for number in range(count):
        get_stream_writer()(number)
    return count


@task
def clock():
    return time.time()


@durable
def napping(arguments):
    log, seconds = arguments
    log.add("body")
    get_stream_writer()("before")
    began = clock().result()
    sleep(seconds).result()
    get_stream_writer()("after")
    return clock().result() - began, read_settings().result()


@durable
async def anapping(arguments):
    log, seconds = arguments
    log.add("body")
    get_stream_writer()("before")
    began = await clock()
    await asyncio.gather(sleep(seconds), sleep(seconds / 10))
    get_stream_writer()("after")
    return await clock() - began, await read_settings()


@durable
def nap_until(deadline):
    write = get_stream_writer()
    try:
        sleep(deadline - time.time()).result()
        write("woken")
    finally:
        write("tidied")


@task
def leave_a_sleep():
    sleep(3600)


@durable
def slow_to_unwind(seconds):
    """Its sleep ends before it has left its worker."""
    leave_a_sleep().result()
    timer = sleep(seconds)
    try:
        timer.result()
    except BaseException:
        time.sleep(seconds + 0.2)
        raise
    return "rested"


@task
def nap(seconds):
    began = time.time()
    sleep(seconds).result()
    return time.time() - began


@task
async def anap(seconds):
    began = time.time()
    await sleep(seconds)
    return time.time() - began


@durable
def napping_tasks(seconds):
    return [future.result() for future in [nap(seconds), anap(seconds)]]


@entrypoint()
def inner_nap(seconds):
    sleep(seconds).result()
    return "rested"


@entrypoint()
async def ainner_nap(seconds):
    await sleep(seconds)
    return "rested"


@durable
def nested_nap(seconds):
    return inner_nap.invoke(seconds)


@durable
async def anested_nap(seconds):
    return await ainner_nap.ainvoke(seconds)


@durable
async def nap_beside_work(arguments):
    log, nested = arguments

    async def work():
        for line in ("one", "two", "three"):
            await note(log, line)

    await asyncio.gather(ainner_nap.ainvoke(3600) if nested else sleep(3600), work())


@durable
async def nap_with_timeout(nested):
    try:
        await asyncio.wait_for(ainner_nap.ainvoke(3600) if nested else sleep(3600), 0.3)
    except TimeoutError:
        return "gave up"


@durable
async def deadline_race(log):
    work = ahold(log)
    done, _ = await asyncio.wait([work, sleep(3600)], return_when=asyncio.FIRST_COMPLETED)
    return work in done


@durable
def cooling_off(seconds):
    timer = sleep(seconds)
    interrupt("sure?")
    return timer.done()


@durable
def dormant(seconds):
    """Sleeps that long, or for 0 asks a question."""
    return sleep(seconds).result() if seconds else interrupt("sure?")


@task
def invoke_on_own_thread(log, config):
    return staged.invoke(log, config)


@durable
def invoking(arguments):
    return invoke_on_own_thread(*arguments).result()


@task
def await_run(log, config):
    log.add(f"waiting for {config}")
    return staged.attach(config).result()


@durable
def crowd(arguments):
    count, *rest = arguments
    return [future.result() for future in [await_run(*rest) for _ in range(count)]]


@task(priority=-1)
def last_in_line():
    """Starts only when the worker will take nothing else."""


@durable
def patient(_):
    return last_in_line().result()


@durable
def late_waiter(arguments):
    """Needs the very task that a crowd is waiting for it in."""
    log, other = arguments
    wait_for(lambda: log.count("late"))
    return await_run(log, other).result()


@durable
def waits_for_itself(_):
    return waits_for_itself.attach(get_config()).result()


@entrypoint(checkpointer=RedisSaver())
def dies_as_it_pauses(log):
    def die(author, *_):
        author.journal.partition.flush()  # Redis then has the question, but not the pause.
        os.kill(os.getpid(), signal.SIGKILL)

    if log.add("began") == 1:
        ending.close = die
    return interrupt("Well?")
