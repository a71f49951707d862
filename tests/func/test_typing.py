"""What a type checker makes of a user's program."""

import pytest
from mypy import api

from tests.harness import ROOT

# Under --strict an ignore that is not needed is an error, so each one asserts that its line is refused.
PROGRAM = """
from collections.abc import Awaitable
from typing import assert_type

from funcgraph_dist import *

@task
def plain(text: str, times: int = 1) -> list[str]: return [text] * times

@task(retry_policy=RetryPolicy(retry_on=[KeyError]), cache_policy=CachePolicy(ttl=60), queue="gpu")
async def configured(number: int) -> float: return number

@task(batch=Batch(size=64))
def embed(texts: list[str]) -> list[list[float]]: return []

@task(batch=Batch(size=64), queue="gpu")
async def score(texts: list[str]) -> list[float | ValueError]: return []

@entrypoint(checkpointer=InMemorySaver())
async def flow(text: str, runtime: Runtime[int], writer: StreamWriter) -> entrypoint.final[float, int]:
    assert_type(plain(text), SyncAsyncFuture[list[str]])
    assert_type(plain(text, times=2).result(), list[str])
    assert_type(await configured(runtime.context), float)
    assert_type(get_runtime(int).context, int)
    pending: Awaitable[float] = configured(1)
    assert_type(embed("one text"), SyncAsyncFuture[list[float]])
    assert_type(await score.with_options(priority=1)("one text"), float)
    embed(["a list"])  # type: ignore[arg-type]
    plain(1)  # type: ignore[arg-type]
    configured()  # type: ignore[call-arg]
    return entrypoint.final(value=await pending, save="1")  # type: ignore[arg-type]

async def main(config: RunnableConfig) -> None:
    assert_type(flow, Pregel)
    flow.invoke("a", config, durability="exit")
    flow.batch(["a"], [config])
    assert_type(await flow.aget_state(config), StateSnapshot)
    async for _ in flow.astream(Command(resume=1), config, stream_mode=["updates", "custom"]): ...
    await flow.ainvoke("a", durability="never")  # type: ignore[arg-type]
    flow.invoek("a")  # type: ignore[attr-defined]
    task(retries=1)  # type: ignore[call-overload]
"""


@pytest.mark.slow
def test_signatures_are_kept(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    # The libraries behind the package do not show in its signatures, and reading them is most of mypy's work.
    skipped = ["celery", "kombu", "redis", "fakeredis", "numpy", "pydantic", "langgraph", "langchain_core", "rich"]
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nfollow_imports = silent\nmypy_path = {ROOT}\n"
        f"[mypy-{','.join(f'{name}.*' for name in skipped)}]\nfollow_imports = skip\n"
    )
    monkeypatch.chdir(tmp_path)
    report, errors, status = api.run(["program.py"])
    assert status == 0, report + errors
