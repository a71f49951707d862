"""The parts of LangGraph's `Pregel` that are left out. Using one fails, and says what to use in its place."""

from collections.abc import Mapping
from typing import Any

_BREAKPOINT = "Call interrupt() where the run should pause."
_OPTIONS = {
    **dict.fromkeys(["interrupt_before", "interrupt_after"], _BREAKPOINT),
    **dict.fromkeys(["interrupt_before_nodes", "interrupt_after_nodes"], _BREAKPOINT),
    "output_keys": "Pick the keys from the output, or set output_channels= on the graph.",
    "control": "Stop a run with attach(config).cancel(), or by closing its stream.",
    "checkpoint_during": "Use durability=.",
    "step_timeout": "Give the nodes a timeout=.",
}
_METHODS = {
    "stream_events astream_events astream_log transform atransform": "Use stream() or astream() with stream_mode=.",
    "get_graph aget_graph get_subgraphs aget_subgraphs": "Stream with stream_mode='tasks' to see what runs.",
    "bulk_update_state abulk_update_state": "Call update_state() for each update.",
    "get_input_schema get_output_schema input_schema output_schema": "Use get_input_jsonschema() and its like.",
    "as_tool assign bind map pick pipe with_fallbacks with_listeners with_retry with_types": (
        "Wrap the graph first: RunnableLambda(graph.invoke)."
    ),
}


def refuse_options(where: str, options: Mapping[str, Any]) -> None:
    """An option that is left at LangGraph's default asks for nothing, and passes."""
    for name, value in options.items():
        if name not in _OPTIONS:
            raise TypeError(f"{where}() got an unexpected keyword argument {name!r}.")
        if value not in (None, (), []):
            raise NotImplementedError(f"{where}({name}=) is not supported. {_OPTIONS[name]}")


def missing_attribute(graph: object, name: str) -> AttributeError:
    for names, advice in _METHODS.items():
        if name in names.split():
            return AttributeError(f"Pregel.{name} is not supported. {advice}")
    return AttributeError(f"{type(graph).__name__!r} object has no attribute {name!r}", name=name, obj=graph)
