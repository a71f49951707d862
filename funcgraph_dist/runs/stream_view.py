"""Printing chunks, and giving them the shapes that `stream()` has in LangGraph."""

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple

from funcgraph_dist.types import INTERRUPT, Chunk


class View(NamedTuple):
    """What a caller of `stream()` asked to get, and to have printed."""

    modes: set[str]
    printed: set[str]
    labelled: bool
    subgraphs: bool
    version: str

    def of(self, chunks: Generator[Chunk, None, None]) -> Generator[Any, None, None]:
        with contextlib.closing(chunks):
            for chunk in chunks:
                if chunk.mode in self.printed:
                    print(f"[{chunk.mode}]{f'[graph={chunk.ns}]' if chunk.ns else ''} {chunk.data!r}")
                if chunk.mode in self.modes:
                    yield self._shape(chunk)

    def _shape(self, chunk: Chunk) -> Any:
        """The chunk as LangGraph gives it."""
        _, mode, data, ns = chunk
        if self.version == "v2":
            part = {"type": mode, "ns": ns, "data": data}
            if mode == "values":
                part["interrupts"] = data.pop(INTERRUPT, ()) if isinstance(data, dict) else ()
            return part
        if self.subgraphs:
            return (ns, mode, data) if self.labelled else (ns, data)
        return (mode, data) if self.labelled else data
