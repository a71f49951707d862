import asyncio
import os

from funcgraph_dist import CachePolicy, RetryPolicy, TimeoutPolicy, get_runtime, interrupt, task
from tests.flows.basic import Declined
from tests.harness import wait_for


def quick(**options):
    return RetryPolicy(initial_interval=0, jitter=False, **options)


def _fail(log, errors):
    attempt = log.add("attempt")
    if attempt <= len(errors):
        raise errors[attempt - 1]
    return attempt


@task
def bare(log, errors=()):
    return _fail(log, errors)


@task
def parent_of_bare(log, errors=()):
    return bare(log, errors).result()


@task(retry_policy=quick())
def retried(log, errors):
    return _fail(log, errors)


@task(retry_policy=quick())
async def aretried(log, errors):
    return _fail(log, errors)


@task(
    retry_policy=[
        quick(retry_on=[KeyError, IndexError], max_attempts=2),
        quick(retry_on=lambda error: error.code >= 500, max_attempts=4),
    ]
)
def choosy(log, errors):
    return _fail(log, errors)


@task(retry_policy=RetryPolicy(initial_interval=3600, max_interval=3600))
def retried_in_an_hour():
    raise ConnectionError


@task(retry_policy=RetryPolicy(initial_interval=0.05, backoff_factor=1, max_attempts=10**6, jitter=False))
def retried_until_elsewhere(log):
    info = get_runtime().execution_info
    log.add(f"{os.getpid()} {info.task_id} {info.node_attempt}")
    if len({line.split()[0] for line in log.lines()}) == 1:
        raise ConnectionError
    return os.getpid()


@task(cache_policy=CachePolicy())
def cached(log, *args, **kwargs):
    return log.add("ran"), os.getpid()


@task(cache_policy=CachePolicy(ttl=0.2))
def cached_briefly(log):
    return log.add("briefly")


@task(cache_policy=CachePolicy(key_func=lambda log, word: f"{log.path} {word.lower()}"))
def cached_by_key(log, word):
    return word


@task(cache_policy=CachePolicy(key_func=lambda page, hops: page))
def crawl(page, hops):
    """Each of the pages "a" and "b" links to the other."""
    return page + (crawl("b" if page == "a" else "a", hops - 1).result() if hops else "")


@task(cache_policy=CachePolicy())
def cached_slowly(log, first_time=None):
    number = log.add("ran")
    log.wait_for("go")
    if number == 1 and first_time == "pauses":
        interrupt("?")
    if number == 1 and first_time == "is cancelled":
        wait_for(get_runtime().cancelled)
    return number


@task(cache_policy=CachePolicy())
def cached_flaky(log):
    return _fail(log, [Declined(500)])


@task(cache_policy=CachePolicy())
def parent_of_cached(log):
    return cached(log).result()


@task(timeout=0.05, retry_policy=quick(max_attempts=2))
async def hangs(log):
    log.add("attempt")
    try:
        await asyncio.Event().wait()
    finally:
        log.add("stopped")


async def _busy(sign, runtime):
    while True:
        await asyncio.sleep(0.01)
        runtime.heartbeat() if sign == "heartbeat" else runtime.stream_writer("busy")


@task(timeout=TimeoutPolicy(run_timeout=0.6, idle_timeout=0.4))
async def busy(sign, runtime):
    await _busy(sign, runtime)


@task(timeout=TimeoutPolicy(run_timeout=0.6, idle_timeout=0.4, refresh_on="heartbeat"))
async def busy_strictly(sign, runtime):
    await _busy(sign, runtime)
