"""Flows whose values go to the bucket."""

import asyncio

from funcgraph_dist import RedisSaver, entrypoint, get_stream_writer, interrupt, task


@task
def reverse(data):
    return data[::-1]


@task
async def areverse(data):
    return data[::-1]


@entrypoint()
def once(data):
    return reverse(data).result()


@entrypoint()
async def each(values):
    return await asyncio.gather(*map(areverse, values))


@task
def chunk(data):
    get_stream_writer()(data[::-1])
    return interrupt(data) == data


@entrypoint(checkpointer=RedisSaver())
def asking(data):
    return chunk(data).result()
