"""Watching an async function for its `TimeoutPolicy`."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from funcgraph_dist.errors import NodeTimeoutError
from funcgraph_dist.types import TimeoutPolicy


async def until_timeout(name: str, policy: TimeoutPolicy, last_progress: Callable[[], float]) -> NodeTimeoutError:
    """Sleep until the function has run, or has made no progress, for too long. Returns the error to stop it with."""
    # The policy has turned its lengths into seconds, though it is declared to take timedeltas too.
    seconds: dict[str, Any] = {"run_timeout": policy.run_timeout, "idle_timeout": policy.idle_timeout}
    began = time.monotonic()
    while True:
        deadlines: list[tuple[float, Any]] = []
        if policy.run_timeout:
            deadlines.append((began + seconds["run_timeout"], "run"))
        if policy.idle_timeout:
            deadlines.append((max(began, last_progress()) + seconds["idle_timeout"], "idle"))
        deadline, kind = min(deadlines)
        now = time.monotonic()
        if now >= deadline:
            return NodeTimeoutError(name, now - began, kind=kind, **seconds)
        await asyncio.sleep(deadline - now)
