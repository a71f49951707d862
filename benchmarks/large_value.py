"""The peak memory of each process while a 1 GB array goes through a task: python -m benchmarks.large_value"""

import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import psutil

from funcgraph_dist import configure, entrypoint, task
from tests.harness import Fleet

SIZE = 2**30


@task
def negate(array):
    return -array


@entrypoint()
def through(length):
    array = numpy.random.default_rng(0).random(length)
    return bool(negate(array).result()[-1] == -array[-1])


def peak(pid):
    """In bytes, as Linux counts it."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def main():
    if psutil.virtual_memory().available < 8 * SIZE:
        sys.exit("This needs 8 GB of free memory.")
    with tempfile.TemporaryDirectory() as folder, Fleet(lease_seconds=10) as fleet, ThreadPoolExecutor() as pool:
        url = Path(folder).as_uri()
        configure(**fleet.settings, blob_url=url)
        worker = fleet.start_worker(include=["benchmarks.large_value"], env={"FUNCGRAPH_BLOB_URL": url})
        assert through.invoke(2**18)
        pids = {"coordinator": psutil.Process().pid, "worker": worker.pid, "Redis": fleet.redis.pid}
        before = {name: peak(pid) for name, pid in pids.items()}
        began, large, small = time.perf_counter(), pool.submit(through.invoke, SIZE // 8), []
        while not large.done():
            start = time.perf_counter()
            assert through.invoke(1)
            small.append(time.perf_counter() - start)
            time.sleep(0.05)
        assert large.result()
        print(f"there and back: {time.perf_counter() - began:.1f} s")
        print(f"small runs meanwhile: median {numpy.median(small) * 1000:.0f} ms, slowest {max(small) * 1000:.0f} ms")
        for name, pid in pids.items():
            print(f"{name}: {(peak(pid) - before[name]) / SIZE:.2f} copies")
        configure(redis_url="memory://", blob_url="")


if __name__ == "__main__":
    from benchmarks import large_value  # Workers know the task by this module's name.

    large_value.main()
