"""Tells replay which ids of messages were made up here: by a message's constructor, or by `add_messages`."""

import sys
from collections.abc import Callable
from typing import Any

import wrapt
from langchain_core.messages import BaseMessage, BaseMessageChunk, convert_to_messages

from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.replay.message_ids import MessageIds


def _caller() -> tuple[MessageIds | None, bool]:
    """The ids of the caller that is running here if it may be replayed, and whether it has records left to match."""
    nodes = sys.modules.get("funcgraph_dist.langgraph.nodes")  # A program may have LangChain alone.
    node = nodes.current_node() if nodes and hasattr(nodes, "current_node") else None
    if node and node.scope is None:  # A node finds out whether it is replayed only at its first call.
        return node.message_ids, True
    scope = node.scope if node else CURRENT.get()
    if scope is None or not scope.replays:
        return None, False
    return scope.message_ids, scope.ledger.has_unmatched_records()


def _construct(init: Callable[..., None], message: BaseMessage, args: Any, kwargs: Any) -> None:
    init(*args, **kwargs)
    if message.id and "id" not in message.model_fields_set and not isinstance(message, BaseMessageChunk):
        ids, matching = _caller()
        if ids is not None and matching:
            ids.add(message)


def _add_messages(merge: Callable[..., Any], _: None, sides: Any, options: Any) -> Any:
    ids, matching = _caller()
    if ids is None or not (ids or matching):
        return merge(*sides, **options)
    left, right = (convert_to_messages(side if isinstance(side, list) else [side]) for side in sides)
    for message in (*left, *right):
        ids.update_id(message)
    given = {message.id for message in (*left, *right)}
    merged = merge(left, right, **options)
    for message in (*left, *right, *merged) if matching else ():
        if message.id not in given:
            ids.add(message)
    return merged


def watch_constructors() -> None:
    wrapt.wrap_function_wrapper(BaseMessage, "__init__", _construct)


def watch_add_messages() -> None:
    """A program may have imported `add_messages` already, so this wraps the function that it closes over."""
    outer = sys.modules["langgraph.graph.message"].add_messages
    cell = outer.__closure__[outer.__code__.co_freevars.index("func")]
    cell.cell_contents = wrapt.FunctionWrapper(cell.cell_contents, _add_messages)
