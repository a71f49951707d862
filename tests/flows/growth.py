"""Flows whose values are large, or grow."""

import secrets

from funcgraph_dist import CachePolicy, RedisCache, RedisSaver, entrypoint, task


@task
def reply(history):
    return history


@task
def size(data):
    return len(data)


@task(cache_policy=CachePolicy())
def sign(value, salt):
    return value, secrets.token_hex()


@entrypoint(checkpointer=RedisSaver())
def chat(lines, *, previous=None):
    return reply([*(previous or []), *lines]).result()


@entrypoint(checkpointer=RedisSaver(), cache=RedisCache())
def cached(arguments):
    return sign(*arguments).result()
