"""Knowing which node of a LangGraph graph is running here, and when it ends.

A callback handler sees both. It is called inline, so what it sets as a node starts is in the node's context.
"""

import asyncio
import threading
from contextvars import ContextVar, copy_context
from typing import Any
from uuid import UUID

from greenlet import greenlet
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.config import get_config

from funcgraph_dist import async_bridge, cpython
from funcgraph_dist.calls.context import CURRENT
from funcgraph_dist.langgraph import private, refusals
from funcgraph_dist.langgraph.scopes import InnerNodeScope, NodeScope, RootNodeScope
from funcgraph_dist.replay.message_ids import MessageIds


class Node:
    """One execution of a node, or of a task of LangGraph's."""

    def __init__(self, run_id: UUID, place: str, outer: "Node | None") -> None:
        self.run_id = run_id
        self.place = place
        self.message_ids = MessageIds()
        self.owner = async_bridge.task_or_thread()
        self.outer = outer
        self.inside = CURRENT.get()
        self.scope: NodeScope | None = None
        self.ended = False
        self.lock = threading.Lock()  # A ToolNode runs its tools on several threads.


_NODE: ContextVar[Node | None] = ContextVar("funcgraph_node", default=None)


def _live_node() -> Node | None:
    # LangGraph runs a lone node in its caller's context, where it is still set after it has ended.
    node = _NODE.get()
    while node and node.ended:
        node = node.outer
    return node


def current_node() -> Node | None:
    """The node that is running here, unless a function of ours has been entered since."""
    node = _live_node()
    return node if node and node.inside is CURRENT.get() else None


def node_scope() -> NodeScope | None:
    if (node := current_node()) is None:
        return None
    if node.scope is None:
        config = get_config()
        if config["metadata"].get("langgraph_checkpoint_ns") != node.place:
            return None  # This branch has outlived a node of a subgraph.
        # In a greenlet of its own a wait blocks the thread. Under `bridged` it would let the loop run another
        # branch of the node, which would then wait for the lock for ever.
        opener = greenlet(InnerNodeScope if config["configurable"].get(private.INNER) else RootNodeScope)
        opener.gr_context = copy_context()
        with node.lock:
            if node.scope is None and not node.ended:
                scope = opener.switch(config)
                # An async node's function runs in an asyncio task that LangGraph starts later, out of our sight.
                scope.main, scope.message_ids = None if scope.loop else node.owner, node.message_ids
                node.scope = scope
    return node.scope


class Watcher(BaseCallbackHandler):
    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def on_chain_start(
        self, serialized: Any, inputs: Any, *, run_id: UUID, metadata: dict[str, Any] | None = None, **_: Any
    ) -> None:
        place, outer = (metadata or {}).get("langgraph_checkpoint_ns"), _live_node()
        if place and not (outer and outer.place == place):  # Whatever a node runs inherits its metadata.
            _NODE.set(Node(run_id, place, outer))

    # LangChain awaits a callback only if it is a coroutine function, and makes a new loop for one that sync code
    # meets. So which form it is given depends on whether there is anything to wait for.

    @property
    def on_chain_end(self) -> Any:
        return _aend if _may_wait() else _end

    @property
    def on_chain_error(self) -> Any:
        return _afail if _may_wait() else _fail


def _may_wait() -> bool:
    node = _live_node()
    return bool(node and node.scope and cpython.running_loop())


def _ending(run_id: UUID, returned: Any) -> NodeScope | None:
    node = _live_node()
    if node is None or node.run_id != run_id:
        return None
    with node.lock:  # A cancelled node's thread may be opening its scope just now.
        scope = node.scope
        node.ended, node.scope, node.message_ids = True, None, MessageIds()
    if scope is None:  # A scope checks this itself, since it has to be ended either way.
        refusals.check(returned)
    return scope


def _fail(error: BaseException | None, *, run_id: UUID, returned: Any = None, **_: Any) -> None:
    if scope := _ending(run_id, returned):
        scope.end(error, returned)


async def _afail(error: BaseException | None, *, run_id: UUID, returned: Any = None, **_: Any) -> None:
    if scope := _ending(run_id, returned):
        await (async_bridge.bridged if scope.loop else asyncio.to_thread)(scope.end, error, returned)


def _end(outputs: Any, *, run_id: UUID, **_: Any) -> None:
    _fail(None, run_id=run_id, returned=outputs)


async def _aend(outputs: Any, *, run_id: UUID, **_: Any) -> None:
    await _afail(None, run_id=run_id, returned=outputs)
