"""Where the calls of a graph's nodes are journaled: a key space per thread of the graph, with a thread per node."""

import hashlib

from funcgraph_dist.storage import namespace
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.commands import ThreadOptions
from funcgraph_dist.storage.redis.keys import thread_key
from funcgraph_dist.storage.saver import Thread
from funcgraph_dist.types import Seconds, to_seconds

IN_MEMORY_TTL = 30 * 86400  # Nothing says when the process that held such a thread has ended.
# A node that has returned runs again only if its process died before LangGraph saved its writes.
_FINISHED_TTL = 86400


def _key_space(thread_id: object) -> str:
    return "graph." + hashlib.sha256(str(thread_id).encode(errors="surrogatepass")).hexdigest()[:32]


def thread(thread_id: object, task_id: str, ttl: Seconds | None) -> Thread:
    """LangGraph's task id stays the same on a resume and a retry, and changes with a new turn or a fork."""
    seconds = None if ttl is None else to_seconds(ttl, "configurable['journal_ttl']")
    options = ThreadOptions(
        ttl=round(min(seconds or _FINISHED_TTL, _FINISHED_TTL) * 1000),
        keep=round(seconds * 1000) if seconds else None,
        leased=True,
        seize=True,
    )
    key = thread_key(_key_space(thread_id), f"{thread_id}/{task_id}")
    return Thread(namespace.current().partition_of(key), key, options)


def delete(thread_id: object) -> None:
    """Cancel and delete the calls of every node on one of LangGraph's threads."""
    namespace.current().home.ask(commands.delete_key_space(key_space=_key_space(thread_id)))
