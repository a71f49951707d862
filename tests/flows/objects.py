"""Flows whose values go to the bucket."""

import asyncio

from funcgraph_dist import entrypoint, task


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
