"""Runs one test through both the blocking methods and their async twins."""

import asyncio

import pytest


def blocking(target):
    return target


class awaited:
    """`awaited(flow).invoke(...)` runs `flow.ainvoke(...)` to its end. An async iterator comes back as a list."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        async def run(*args, **kwargs):
            made = getattr(self._target, f"a{name}")(*args, **kwargs)
            return [item async for item in made] if hasattr(made, "__aiter__") else await made

        return lambda *args, **kwargs: asyncio.run(run(*args, **kwargs))


both_forms = pytest.mark.parametrize("via", [blocking, awaited])
