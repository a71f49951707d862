"""The bridge to LangGraph and LangChain. The package loads each part once the library that it needs is loaded."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from funcgraph_dist.langgraph.saver import RedisCheckpointSaver

__all__ = ["RedisCheckpointSaver"]


def __getattr__(name: str) -> Any:
    # Lazily, since a program with LangChain alone loads this package too.
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.saver"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
