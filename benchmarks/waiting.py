"""What real runs cost Redis while they only wait behind a rate limit, and nothing runs."""

import asyncio
import time

from benchmarks import flows
from benchmarks.rig import Figure, our_fleet
from benchmarks.simulation import cost_of
from tests.harness import new_thread

SECONDS = 6


async def invoke():
    await flows.held_back.ainvoke(1, new_thread())


async def start_and_await():
    await (await flows.held_back.astart(1, new_thread())).aresult()


async def measure(server, wait_for_a_run):
    def queued():
        lanes = server.client.keys("*:lanes:*held_back_call*")
        return sum(map(server.client.zcard, lanes))

    figures, runs = {}, []
    for count in (4000, 10_000):
        runs += [asyncio.create_task(wait_for_a_run()) for _ in range(count - len(runs))]
        async with asyncio.timeout(120):
            while await asyncio.to_thread(queued) < count - 1:  # The limit lets one call through.
                await asyncio.sleep(0.5)
        await asyncio.sleep(2)
        figures[count] = await asyncio.to_thread(cost_of, server, lambda: time.sleep(SECONDS), SECONDS)
    for run in runs:
        run.cancel()
    await asyncio.gather(*runs, return_exceptions=True)
    return figures


def waiting():
    for how, wait_for_a_run in {"invoked": invoke, "started and awaited": start_and_await}.items():
        with our_fleet() as fleet:
            figures = asyncio.run(measure(fleet.redis, wait_for_a_run))
        for count, cost in figures.items():
            yield Figure(f"{count:,} runs, {how}, wait behind a rate limit", cost.commands, "commands/s")
