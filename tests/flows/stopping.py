"""Tasks that hang, in each way that a task can."""

import asyncio
import os
import re
import time

from celery.exceptions import SoftTimeLimitExceeded

from funcgraph_dist import Batch, Limit, RetryPolicy, task

TWICE = RetryPolicy(max_attempts=2, initial_interval=0.01, jitter=False)


@task(time_limit=0.3, retry_policy=TWICE, limit=Limit("hanging", concurrency=1))
def hang_once(log, name):
    if log.add(name) == 1:
        log.wait_for("release")
        log.add("late")
        return "late"
    return "retried"


@task(time_limit=0.1)
def hang():
    time.sleep(600)


@task(time_limit=0.1)
async def hang_async():
    await asyncio.sleep(600)


@task(time_limit=0.1, batch=Batch(2, wait=0.3))
def hang_batch(items):
    time.sleep(max(items))
    return items


@task(time_limit=0.3, retry_policy=TWICE)
def hold_gil(log):
    if log.add("gil") == 1:
        re.match(r"(a+)+$", "a" * 80 + "b")
    return "retried"


@task(time_limit=0.3, retry_policy=TWICE)
async def block_loop(log):
    if log.add("loop") == 1:
        time.sleep(600)
    return "retried"


@task
def nap(seconds):
    time.sleep(seconds)
    return os.getpid()


@task(time_limit=0.5)
def wait_for_nap(seconds):
    return nap(seconds).result()


@task
def tidy_up(runtime):
    try:
        while True:
            runtime.heartbeat()
            time.sleep(0.01)
    except SoftTimeLimitExceeded:
        return "tidied"


@task
async def nap_async(seconds):
    began = time.monotonic()
    await asyncio.sleep(seconds)
    return began, time.monotonic()


@task
def outlast_worker(log):
    """Each of its first four attempts waits to be stopped, which is more lost workers than a call is allowed."""
    if log.add("began") <= 4:
        time.sleep(600)
    return "moved"
