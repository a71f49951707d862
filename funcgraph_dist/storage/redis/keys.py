"""Every Redis key: its type, its content and how long it lives. The Lua scripts get their key functions from here."""

from urllib.parse import quote, unquote

FORMAT = 2

# Each key is "{namespace}:" + its name, and for most ":" + one id. No name holds a colon, so ids can hold anything.
KEYS = {
    "format": "string: the storage format's version; kept",
    "digest_key": "string, in an encrypted namespace: the key of its digests, sealed; kept",
    "lease_clock": "hash: the lease clock, which stands still while nobody reaches Redis; kept",
    "clock": "string, in a namespace that began in format 1: it makes any process of that format fail; kept",
    "stats": "hash: counters for metrics, by task; kept",
    "timers": "zset: what to do, by when; a member goes when it fires",
    "probe": "never exists; deleting it shows whether a server is still the primary",
    "garbage": "list: the latest queue entries that named no call; expires after a day",
    # Processes. All of these go when the process leaves, or when it is reaped after its lease has lapsed.
    "processes": "hash: process id to its JSON record",
    "leases": "zset: process id, by the lease clock's time at which it lapses",
    "inbox": "stream, per process: its jobs, and the outcomes that it waits for; trimmed as it is read",
    "batch": "string, per process: the number of its latest batch, so that a batch sent twice acts once",
    "reply": "list, per process: the number and the reply of its latest batch that had one",
    "staged": "hash, per batch that is sent in pieces: those, by offset; deleted when it is applied, or expires",
    "held": "hash, per process: the attempts it was granted, to the state, grant number, costs and shape of each",
    "lost": "hash, per process that was reaped: what it held and has yet to be put back",
    "owns": "set, per process: the runs it coordinates",
    "spaces": "set, per process: the key spaces of its InMemory classes; swept some leases after it is reaped",
    # A crew is the workers that offer the same queues and tasks. These go with its last worker.
    "crews": "hash: crew, to JSON of its queues and tasks",
    "crew": "set, per crew: its workers",
    "crews_on": "set, per queue: the crews that serve it",
    "crews_with": "set, per task: the crews that have it",
    "idle": "zset, per crew and kind of slot: the workers that have a free one, by how many",
    # The queue, which `lua/queue.lua` explains. Each of these but the stamp goes when its last call does.
    "stamp": "string: a counter that orders groups and calls; kept",
    "ready": "zset, per crew and kind of slot: the groups that it could serve, next first",
    "groups": "hash: every group that has lanes, to the turn that it has reached and how often it was served",
    "lanes": "zset, per group: its lanes, by turn; infinite while a limit blocks the lane",
    "turns": "hash, per group: tenant, to the latest turn given to one of its lanes that have limits",
    "lane": "zset, per lane: its queued calls, next first",
    "blocked": "zset, per limit: the groups with lanes that it blocks; and per limit and group: those lanes, by turn",
    "strays": "hash: groups whose task no live worker has, to when that was first seen",
    "filling": "hash: a batched task's group, to the worker that is gathering its batch and how many calls that has",
    # Limits. A limit, or one key of it, that is not in use has nothing in any of these.
    "limits": "hash: a key of a Limit, or a run's max_concurrency, to its JSON record",
    "window": "list, per limit with a rate: the time and cost of each recent grant",
    "returning": "list, per limit: attempts that waited for a child and need their permits back",
    # Runs. With a checkpointer they live as long as their thread; without, they expire after they end.
    "journal": "hash, per run: the run's record, and those of its calls",
    "events": "stream, per run: what streams are made from; expires an hour after the run stops",
    "secrets": "hash, per run: its context and config, for its calls; deleted when it ends or pauses",
    "holds": "hash, per run that has a thread: the references that it keeps alive",
    "blobs": "hash, per owner (a thread, a LangGraph thread, a run without either): large values' pieces, by digest",
    "shares": "hash, per owner: how many more than one hold each piece",
    "released": "list, per owner: pieces that have lost a holder, which has yet to be counted",
    "index": "zset, per status and entrypoint (either may be empty, for all): runs, by start time",
    # Values in the bucket, which `lua/objects.lua` explains.
    "bucket": "string: the bucket's URL, without its login and options; kept",
    "objects": "hash: each object, to how many owners and uploads hold it",
    "named": "hash, per owner (also a cache or a store): how often it names each object, and objects of each likeness",
    "disowned": "hash, per deleted owner: what it named and has yet to let go of",
    "disownings": "string: a counter that numbers those; kept",
    "unnamed": "set: objects that nothing holds, until a process has deleted them",
    # Threads, caches and stores, each within a key space.
    "thread": "hash, per thread: its checkpoints by number, its oldest, its head and its latest run",
    "runs": "list, per thread: its runs",
    "trash": "list, per deleted thread: runs still to delete",
    "threads": "set, per leased key space: its threads",
    "cache": "hash, per key space: cached results",
    "cache_expiry": "zset, per key space: cache entries, by when they expire",
    "flight": "list, per cache entry: the call that is computing it, then those that wait for it",
    "lookups": "list, per call that has filled the cache, and one more: calls that have yet to look in it",
    "store": "hash, per key space: the store's items",
    "store_index": "zset, per key space: the store's items, in order of namespace",
    "store_expiry": "zset, per key space: the store's items, by when they expire",
    # Threads of LangGraph's own graphs, kept by RedisCheckpointSaver until they are deleted.
    "graph": "hash, per LangGraph thread: its checkpoints, channel values and pending writes",
    "graph_index": "zset, per LangGraph thread: the names of its checkpoints, writes and runs, in order",
    "graph_threads": "zset, per key space: LangGraph threads, by the id of each run on them and by the empty id",
    "celery": "kombu's and Celery's own keys, for control messages and ordinary Celery tasks",
}


class Keys:
    def __init__(self, namespace: str) -> None:
        self.prefix = f"{{{namespace}}}:"

    def __call__(self, name: str, id: str | None = None) -> str:
        assert name in KEYS, name
        return self.prefix + name if id is None else f"{self.prefix}{name}:{id}"


# The same rule for scripts. They reach keys that only Redis knows the names of, such as the inbox of whichever worker
# is free, so they cannot list them in KEYS; the one hash tag keeps them all in the same slot.
LUA = """
local function key(name, id) return id and prefix .. name .. ':' .. id or prefix .. name end
"""


def thread_key(space: str, thread_id: str) -> str:
    """A thread's id in keys: ASCII whatever the user's text, so that it passes through JSON in Lua."""
    return f"{space}:{quote(thread_id, safe='', errors='surrogatepass')}"


def thread_id_of(thread: str) -> str:
    return unquote(thread.partition(":")[2], errors="surrogatepass")
