"""The work that is measured, written for funcgraph_dist. Workers import this."""

import asyncio
import time

from benchmarks.payloads import answered_intact, reply_to
from funcgraph_dist import (
    CachePolicy,
    Limit,
    RedisCache,
    RedisSaver,
    entrypoint,
    get_stream_writer,
    interrupt,
    sleep,
    task,
)

RATE = 500
TOKENS = 10_000
saved = entrypoint(checkpointer=RedisSaver(), cache=RedisCache())


@task
def echo(value):
    return reply_to(value)


@task
async def aecho(value):
    return value


@task(cache_policy=CachePolicy())
def cached(value):
    return value


@task
def parent(value):
    return echo(value).result()


@task
def nap(seconds):
    time.sleep(seconds)
    return seconds


@task
async def anap(seconds):
    await asyncio.sleep(seconds)
    return seconds


@task(limit=Limit("bench-slots", concurrency=10))
def nap_in_a_slot(seconds):
    time.sleep(seconds)
    return seconds


@task(limit=Limit("bench-rate", rate=RATE, per=1))
def echo_at_a_rate(value):
    return value


@task(limit=Limit("bench-tenant", concurrency=5, key=str))
def nap_for_a_tenant(tenant):
    time.sleep(0.2)
    return tenant


@task(limit=Limit("bench-tokens", rate=TOKENS, per=1, cost=int))
def spend_tokens(tokens):
    return tokens


@task(limit=Limit("bench-closed", rate=1, per=3600))
async def held_back_call(value):
    return value


@task
def chatter(count):
    write = get_stream_writer()
    for n in range(count):
        write(n)
    return count


@task
def tokens(count):
    """Each token is the time at which a chat model made it."""
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessageChunk
    from langchain_core.outputs import ChatGenerationChunk

    class Clock(BaseChatModel):
        _llm_type = "clock"

        def _generate(self, *args, **kwargs):
            raise NotImplementedError("It only streams.")

        def _stream(self, *args, **kwargs):
            for _ in range(count):
                time.sleep(0.005)
                yield ChatGenerationChunk(message=AIMessageChunk(f"{time.time()} "))

    return len(Clock().invoke("go").content.split())


def run_each(request):
    name, values = request
    return [globals()[name](value).result() for value in values]


def run_all(request):
    name, values = request
    return [future.result() for future in [globals()[name](value) for value in values]]


@saved
def in_sequence(request):
    return run_each(request)


@saved
def fan_out(request):
    return run_all(request)


@saved
async def async_sequence(request):
    name, values = request
    return [await globals()[name](value) for value in values]


@saved
async def async_fan_out(request):
    name, values = request
    return await asyncio.gather(*map(globals()[name], values))


@saved
async def held_back(value):
    return await held_back_call(value)


@saved
def then_ask(count):
    return [sum(run_all(("echo", range(count)))), interrupt("go?")]


@saved
def sleeper(seconds):
    sleep(seconds).result()


@saved
def round_trips(request):
    return answered_intact(lambda payload: echo(payload).result(), *request)


@saved
def turn(number, *, previous=None):
    return (previous or 0) + echo(number).result()
