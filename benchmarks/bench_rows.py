"""Rows through a model, beside sentence-transformers. `make bench-hub` installs that."""

import json
import os
import pydoc_data.topics
import random
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, alternate, speedup, usage_of

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = 5000
ENCODE = """
import json, sys, numpy, torch
from sentence_transformers import SentenceTransformer
model, corpus, out, *devices = sys.argv[1:]
if __name__ == "__main__":
    texts = [json.loads(line)["text"] for line in open(corpus)]
    numpy.save(out, SentenceTransformer(model, device="cpu").encode(texts, device=devices or None))
"""
HASH = """
import sys, zlib, gpujobs, numpy as np
def f(batch):
    return np.array([zlib.crc32(row["text"].encode()) for row in batch], "f4")[:, None] * np.ones(384, "f4")
corpus, out = sys.argv[1:]
length = lambda row: len(row["text"])
gpujobs.map_batches(f, corpus, ["cpu"] * 2, sort_by=length, out=out, run_dir=out + "-run")
"""


def write_corpus(path: Path, count: int) -> None:
    """Passages of Python's own help, from a few words to a few hundred."""
    words, rng = " ".join(pydoc_data.topics.topics.values()).split(), random.Random(0)
    with open(path, "w") as file:
        for _ in range(count):
            start, length = rng.randrange(len(words)), 3 + min(300, int(rng.lognormvariate(3.2, 1)))
            print(json.dumps({"text": " ".join(words[start : start + length])}), file=file)


def embedding(rounds):
    """Whole commands, from the file of texts to the file of embeddings."""
    if not find_spec("sentence_transformers"):
        return
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(corpus := Path(folder, "corpus.jsonl"), TEXTS)
        (script := Path(folder, "encode.py")).write_text(ENCODE)
        ours = ["-m", "gpujobs", "map", corpus, "--model", MODEL, "-q", "--fresh", "--log-dir", folder]
        commands = {
            "gpujobs": [*ours, "--devices", "cpu", "cpu", "-o", f"{folder}/0.npy"],
            "encode": [script, MODEL, corpus, f"{folder}/1.npy"],
            "its pool": [script, MODEL, corpus, f"{folder}/2.npy", "cpu", "cpu"],
        }
        # Left alone, each process of the pool takes every core, which is several times slower.
        environments = {"its pool": {**os.environ, "OMP_NUM_THREADS": "1"}}

        def contender(name):
            return lambda: (
                usage_of([sys.executable, *map(str, commands[name])], environments.get(name)).seconds
            )

        seconds = alternate({name: contender(name) for name in commands}, rounds)
        error = abs(np.load(f"{folder}/0.npy") - np.load(f"{folder}/1.npy")).max()
    yield speedup(f"embedding {TEXTS:,} texts", seconds, min(("encode", "its pool"), key=seconds.get), 1.2)
    yield Row("their largest difference from `encode`", "", f"{error:.1e}", "1e-5", error <= 1e-5)


def memory(rounds, counts=(100_000, 1_000_000)):
    for suffix in (".npy", ".parquet"):
        usages = []
        for count in counts:
            with tempfile.TemporaryDirectory() as folder:
                write_corpus(corpus := Path(folder, "corpus.jsonl"), count)
                usages.append(usage_of([sys.executable, "-c", HASH, str(corpus), f"{folder}/out{suffix}"]))
        figures = ", ".join(f"{each.memory / 1e6:.0f} MB in {each.seconds:.1f} s" for each in usages)
        ratio = usages[1].memory / usages[0].memory
        yield Row(
            f"{counts[0]:,} and {counts[1]:,} rows to {suffix}",
            figures,
            f"{ratio:.2f}×",
            "1.25×",
            ratio < 1.25,
        )


BENCHMARKS = {"embedding": embedding, "memory": memory}
