"""Embed a corpus on every GPU, and find the passage nearest to a question.

    python examples/embeddings.py [CORPUS.jsonl [MODEL]]

Each line has a "text". Without one, it takes Python's own help. It needs the extra transformers.
"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import gpujobs

corpus = Path(sys.argv[1] if sys.argv[1:] else "help.jsonl")
name = sys.argv[2] if sys.argv[2:] else "sentence-transformers/all-MiniLM-L6-v2"
if not corpus.exists() and not sys.argv[1:]:
    corpus.write_text("".join(json.dumps({"text": text[:300]}) + "\n" for text in topics.values()))


def load(device):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device=device)


def embed(rows, state):
    return state.encode([row["text"] for row in rows], normalize_embeddings=True)


# Stop it and start it again, and it continues.
vectors = gpujobs.map_batches(
    embed, corpus, setup=load, sort_by=lambda row: len(row["text"]), out="vectors.npy", run_dir="log/embed"
)
scores = vectors @ embed([{"text": "How do I leave a loop early?"}], load("cpu"))[0]
print(
    json.loads([line for line in corpus.read_bytes().splitlines() if line.strip()][scores.argmax()])["text"]
)
print(f"similarity {scores.max():.2f}")
