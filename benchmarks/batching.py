"""A batched task against batching by hand, with a real embedding model: `python -m benchmarks.batching`.

It needs the extra `bench-batching`, and downloads the model (90 MB) from Hugging Face at its first run.
"""

import argparse
import functools
import os
import random
import statistics
import time

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

from funcgraph_dist import Batch, configure, entrypoint, task
from tests.harness import ROOT, Fleet

MODEL = "Xenova/all-MiniLM-L6-v2"
SIZE = 64
TARGET = 0.8


@functools.cache
def model():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.truncation, tokenizer.padding = Truncation(max_length=256), Padding()
    return tokenizer.compile(), onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def vectors(texts):
    """The mean of each text's token vectors, at length 1."""
    tokenizer, session = model()
    encoded = tokenizer.encode_batch(texts)
    ids = numpy.array([each.ids for each in encoded])
    mask = numpy.array([each.attention_mask for each in encoded])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)}
    sums = (session.run(None, inputs)[0] * mask[..., None].astype("float32")).sum(axis=1)
    return sums / numpy.linalg.norm(sums, axis=1, keepdims=True)


@task
def embed_list(texts):
    return vectors(texts)


@task(batch=Batch(size=SIZE, wait=0.05))
def embed(texts):
    return vectors(texts)


@entrypoint()
def by_hand(texts):
    futures = [embed_list(texts[start : start + SIZE]) for start in range(0, len(texts), SIZE)]
    return numpy.concatenate([future.result() for future in futures])


@entrypoint()
def batched(texts):
    futures = [embed(text) for text in texts]
    return numpy.stack([future.result() for future in futures])


def passages(count, length):
    """Stretches of the manual, so that they are real prose."""
    text = " ".join(page.read_text("utf-8") for page in sorted((ROOT / "docs").glob("*.md")))
    words = [word for word in text.split() if word.rstrip(".,").isalpha()]
    starts = random.Random(0).choices(range(len(words) - length), k=count)
    return [" ".join(words[start : start + length]) for start in starts]


def compare(texts, rounds):
    """The median texts per second by hand, and batched. They take turns, so a machine that drifts slows both."""
    rates = {by_hand: [], batched: []}
    for _ in range(rounds):
        results = []
        for flow, seen in rates.items():
            began = time.perf_counter()
            results.append(flow.invoke(texts))
            seen.append(len(texts) / (time.perf_counter() - began))
        numpy.testing.assert_allclose(*results, atol=1e-4)
    return [statistics.median(seen) for seen in rates.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=1024, help="texts in a round")
    parser.add_argument("--words", type=int, nargs="+", default=[12, 50, 150], help="words in a text; a row for each")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slots", type=int, default=1, help="the worker's -c")
    options = parser.parse_args()
    model()  # A download that fails is easier to read here than in a worker's log.
    with Fleet(lease_seconds=10) as fleet:
        configure(**fleet.settings)
        try:
            fleet.start_worker("-c", options.slots, include=["benchmarks.batching"])
            compare(passages(SIZE, 5), 1)  # The worker loads the model.
            print(f"{MODEL}, batches of {SIZE}, one worker with -c {options.slots}, {os.cpu_count()} cores")
            print(f"words  by hand/s  batched/s  share (target {TARGET:.0%})")
            for length in options.words:
                hand, ours = compare(passages(options.texts, length), options.rounds)
                print(f"{length:5}  {hand:9.0f}  {ours:9.0f}  {ours / hand:5.0%}", flush=True)
        finally:
            configure(redis_url="memory://")


if __name__ == "__main__":
    main()
