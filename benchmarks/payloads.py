"""Large values for the benchmarks. Ours moves repeated bytes only once, so no two of a run have any part in common."""

import random
from functools import cache


@cache
def noise(size, seed):
    return bytes([seed]) + random.Random(seed).randbytes(size - 1)


def reply_to(value):
    """What the task that does nothing returns: its argument, or for a payload another of the same size."""
    return noise(len(value), 255 - value[0]) if type(value) is bytes else value


def answered_intact(call, size, times):
    return [call(payload) == reply_to(payload) for payload in (noise(size, seed) for seed in range(times))]
