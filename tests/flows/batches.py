"""Batched tasks. An item is a log and a word, and the word says what the function does with it."""

import asyncio
import os
import signal
import threading

from funcgraph_dist import Batch, CachePolicy, RetryPolicy, entrypoint, get_config, interrupt, task

FOUR = Batch(size=4, wait=60)  # No test waits that long, so only a full batch starts.
AGAIN = RetryPolicy(retry_on=ConnectionError, initial_interval=0, jitter=False)


def begin(items):
    log, words = items[0][0], [word for _, word, *_ in items]
    log.add(f"batch {' '.join(sorted(words))}")
    return log, words


def batches(log):
    return [line.split()[1:] for line in log.lines() if line.startswith("batch ")]


def answer(log, words):
    if "raise" in words:
        raise KeyError("all")
    if "exit" in words:
        raise SystemExit
    if "outage" in words and log.add("outage") == 1:
        raise ConnectionError
    if "kill" in words:
        os.kill(os.getpid(), signal.SIGKILL)
    return [answer_one(log, word) for word in words]


def answer_one(log, word):
    if word == "flaky" and log.add("flaky") == 1:
        return ConnectionError()
    return {"bad": ValueError("one"), "lock": threading.Lock()}.get(word, word.upper())


def shout(items):
    log, words = begin(items)
    if "hold" in words:
        log.wait_for("go")
    return answer(log, words)


async def async_shout(items):
    log, words = begin(items)
    try:
        while "hold" in words and not log.count("go"):
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        log.add("cancelled")
        raise
    return answer(log, words)


KINDS = {
    "sync": task(shout, batch=FOUR),
    "async": task(async_shout, batch=FOUR),
    "local": task(shout, name="local", batch=FOUR, local=True),
    "local-async": task(async_shout, name="local-async", batch=FOUR, local=True),
}
prompt = task(shout, name="prompt", batch=Batch(size=4, wait=0.2), retry_policy=AGAIN, cache_policy=CachePolicy())
timed = task(async_shout, name="timed", batch=FOUR, timeout=0.3)
wide = task(shout, name="wide", batch=Batch(size=64, wait=1))


@task(batch=Batch(size=2, wait=60))
def misbehave(words):
    import numpy

    return {
        "short": lambda: [1],
        "none": lambda: None,
        "str": lambda: "ab",
        "dict": lambda: {0: 1, 1: 2},
        "set": lambda: {1, 2},
        "array": lambda: numpy.eye(2),
        "task": lambda: plain(1),
        "interrupt": lambda: interrupt("?"),
        "config": get_config,
    }[words[0]]()


@task(batch=Batch(size=1), local=True)
async def read_config(items):
    return [get_config()]


@task
def plain(value):
    return value


def outcome(future):
    return future.exception() or future.result()


def call_all(batched, log, words, config=None, **options):
    @entrypoint(**options)
    def flow(_):
        return [outcome(future) for future in [batched((log, word)) for word in words]]

    return flow.invoke(0, config)
