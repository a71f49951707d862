"""A task whose worker gets a signal between the segments of its result."""

import os
import random
import time
from pathlib import Path

from funcgraph_dist import RedisSaver, entrypoint, task
from funcgraph_dist.storage.blobs.bucket import Bucket


@task
def make(marker, signal):
    if not Path(marker).exists():
        put = Bucket.put

        def put_and_signal(bucket, path, data):
            Bucket.put = put
            put(bucket, path, data)
            Path(marker).write_text(path)
            os.kill(os.getpid(), signal)
            time.sleep(2)  # The upload is slow, so a worker that did not wait for it would be gone by now.

        Bucket.put = put_and_signal
    return random.Random(1).randbytes(9 * 2**20)


@entrypoint(checkpointer=RedisSaver())
def interrupted(arguments):
    return make(*arguments).result()
