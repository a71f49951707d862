"""The queues of ordinary Celery tasks, which wait in kombu's lists and not in our lanes."""

from collections import Counter

from funcgraph_dist.operations.fleet_view import FleetView
from funcgraph_dist.operations.waits import count_of
from funcgraph_dist.storage.redis.reader import Reader

_PRIORITY = "\x06\x16"  # kombu keeps a list for each priority, and puts this between it and the queue's name.


def unserved(reader: Reader, fleet: FleetView) -> dict[str, int]:
    """How many tasks wait in each queue that no live worker serves. kombu has no index of them, so this scans."""
    prefix = reader.keys("celery", "")
    with reader.client() as client:
        keys = list({key.decode(errors="replace") for key in client.scan_iter(f"{prefix}*", 1000, "list")})
    depths: Counter[str] = Counter()
    for key, depth in zip(keys, reader.ask(*(["LLEN", key] for key in keys)), strict=True):
        queue = key.removeprefix(prefix).partition(_PRIORITY)[0]
        is_celerys = queue.endswith(".pidbox") or queue.startswith(("celeryev.", "celery-taskset-meta-"))
        if depth and not is_celerys and not fleet.takers(queue):
            depths[queue] += depth
    return dict(sorted(depths.items()))


def complaints(reader: Reader, fleet: FleetView) -> list[str]:
    return [
        f"{count_of(depth, 'ordinary Celery task')} waiting on the queue {queue!r}, which has no worker: "
        f"start one with -Q {queue}"
        for queue, depth in unserved(reader, fleet).items()
    ]
