import logging

from funcgraph_dist import CachePolicy, RedisCache, RedisSaver, RetryPolicy, entrypoint, interrupt, task


@task(retry_policy=RetryPolicy(initial_interval=0.01, jitter=False))
def shaky(log):
    attempt = log.add("shaky")
    logging.getLogger("user").warning("hello from try %d", attempt)
    if attempt == 1:
        raise ConnectionError("not yet")
    return attempt


@task
async def above(log):
    return await shaky(log)


@task(cache_policy=CachePolicy())
def remembered(word):
    return word


@entrypoint(checkpointer=RedisSaver(), cache=RedisCache())
def observed(log):
    return [above(log).result(), remembered("a").result(), interrupt("go?"), remembered("a").result()]
