"""`gpujobs map` against the libraries' own `encode` and pipelines, with tiny random models."""

import json
import random
import runpy
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder

from gpujobs import map_batches, task_parallel
from gpujobs.cli import main
from tests.support import ROOT

WORDS = [*"abcdefghij"]
TEXTS = ["", " a ", *(" ".join(random.Random(n).choices(WORDS, k=n % 41)) for n in range(600))]
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def run(*args, device="cpu"):
    return main(["map", *map(str, args), "--devices", str(device), "-q"])


def bert(kind, **settings):
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=24).save_pretrained("model")
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=15, initializer_range=0.5, **TINY, **settings)
    getattr(transformers, kind)(config).save_pretrained("model")


@pytest.fixture(autouse=True)
def corpus():
    pd.DataFrame({"id": range(len(TEXTS)), "text": TEXTS, "other": TEXTS[::-1]}).to_parquet("t.parquet")


def test_embeddings_are_those_of_encode_and_follow_a_change_of_the_model(capsys):
    bert("BertModel")
    model = SentenceTransformer("model", prompts={"q": "a b "}, default_prompt_name="q", truncate_dim=9)
    model.save("saved")
    assert run("t.parquet", "--model", "saved", "-o", "x.npy") == 0
    assert_allclose(np.load("x.npy"), SentenceTransformer("saved").encode(TEXTS), atol=1e-5)
    assert run("t.parquet", "--model", "saved", "-o", "x.npy") == 0
    assert "finished already" in capsys.readouterr().err
    with torch.no_grad():
        next(model.parameters())[14] += torch.arange(16)
    model.save("saved")
    assert run("t.parquet", "--model", "saved", "-o", "x.npy") == 0
    assert_allclose(np.load("x.npy"), SentenceTransformer("saved").encode(TEXTS), atol=1e-5)


def test_embeddings_on_a_gpu(gpus):
    bert("BertModel")
    assert run("t.parquet", "--model", "model", "-o", "x.npy", device=gpus[1]) == 0
    assert_allclose(np.load("x.npy"), SentenceTransformer("model", device="cpu").encode(TEXTS), atol=1e-5)


def test_a_plain_model_over_a_folder_of_texts():
    bert("BertForMaskedLM")
    Path("d").mkdir()
    for n, text in enumerate(TEXTS[:20]):
        Path(f"d/{n:02}.txt").write_text(f"{text}\nb")
    assert run("d", "--model", "model", "--prompt", "c ", "-o", "x.parquet") == 0
    table, expected = (
        pd.read_parquet("x.parquet"),
        SentenceTransformer("model").encode([f"c {t}\nb" for t in TEXTS[:20]]),
    )
    assert table.path[3] == "d/03.txt"
    assert_allclose(np.stack(table.embedding), expected, atol=1e-5)


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_class_scores_are_the_pipelines(problem):
    bert("BertForSequenceClassification", id2label=dict(enumerate("xyz")), problem_type=problem)
    assert run("t.parquet", "--model", "model", "--keep", "id", "-o", "x.jsonl") == 0
    pipeline = transformers.pipeline("text-classification", "model", top_k=None, truncation=True)
    for n, (line, right) in enumerate(
        zip(Path("x.jsonl").read_text().splitlines(), pipeline(TEXTS), strict=True)
    ):
        row, scores = json.loads(line), {each["label"]: each["score"] for each in right}
        assert (row["id"], row["prediction"]) == (n, right[0]["label"])
        assert_allclose(row["scores"], [scores[label] for label in "xyz"], atol=1e-5)


@pytest.mark.parametrize("saved_by", ["today", "an older release"])
def test_pairs_are_scored_as_by_a_cross_encoder(saved_by):
    identity = "torch.nn.modules.linear.Identity"
    bert("BertForSequenceClassification", num_labels=1, sbert_ce_default_activation_function=identity)
    if saved_by == "today":
        CrossEncoder("model", activation_fn=torch.nn.Tanh()).save("saved")
    name = "saved" if saved_by == "today" else "model"
    assert run("t.parquet", "--model", name, "--column", "text", "other", "-o", "x.npy") == 0
    expected = CrossEncoder(name).predict([*zip(TEXTS, TEXTS[::-1], strict=True)])
    assert_allclose(np.load("x.npy"), expected, atol=1e-5, strict=True)


def test_a_sparse_encoder_is_not_taken_for_a_dense_one(capsys):
    bert("BertForMaskedLM")
    SparseEncoder("model").save("saved")
    assert run("t.parquet", "--model", "saved", "-o", "x.npy") == 2
    assert "is a SparseEncoder" in capsys.readouterr().err


def test_a_model_without_a_padding_token_gives_what_each_text_gives_alone():
    vocabulary = {word: n for n, word in enumerate(["<|endoftext|>", "Ġ", *WORDS])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("model")
    model = transformers.GPT2Model(
        transformers.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=2)
    ).eval()
    model.save_pretrained("model")
    Path("t.txt").write_text("\n".join(texts := TEXTS[3:20]))
    assert run("t.txt", "--model", "model", "-o", "x.npy") == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    alone = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).detach() for text in texts]
    assert_allclose(np.load("x.npy"), torch.stack(alone), atol=1e-5)


def test_pictures_are_classified_as_by_the_pipeline(capsys):
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, initializer_range=0.5, **TINY)
    transformers.ViTForImageClassification(config).save_pretrained("model")
    transformers.ViTImageProcessor(size=16).save_pretrained("model")
    Path("d").mkdir()
    for n in range(20):
        Image.fromarray(np.random.default_rng(n).integers(0, 256, (20 + n, 30, 3), np.uint8)).save(
            f"d/{n:02}.jpg"
        )
    assert run("d", "--model", "model", "-o", "x.npy") == 0
    right = transformers.pipeline("image-classification", "model")([f"d/{n:02}.jpg" for n in range(20)])
    expected = [[each["score"] for each in sorted(row, key=lambda each: each["label"])] for row in right]
    assert_allclose(np.load("x.npy"), expected, atol=1e-5)
    assert (
        run("t.parquet", "--model", "model", "-o", "y.npy") == 2
        and "takes no texts" in capsys.readouterr().err
    )


def test_the_example_finds_the_nearest_text(monkeypatch, capfd):
    bert("BertModel")
    pd.DataFrame({"text": ["a b", "How do I leave a loop early?", "c"]}).to_json(
        "t.jsonl", orient="records", lines=True
    )
    monkeypatch.setattr(sys, "argv", ["embeddings.py", "t.jsonl", "model"])
    runpy.run_path(str(ROOT / "examples" / "embeddings.py"), run_name="__main__")
    assert capfd.readouterr().out.endswith("early?\nsimilarity 1.00\n")


def test_kept_columns_of_a_data_frame_keep_their_types_and_gaps():
    columns = {"s": ["a", None], "i": np.int8([1, 2]), "f": np.float32([0.1, np.nan]), "o": [[1], None]}
    frame = pd.DataFrame({**columns, "t": pd.to_datetime(["2020-01-01 00:00:00.000000001", None])})
    frame["c"] = pd.Categorical(["high", "low"], ["low", "high"], ordered=True)
    for out in ("x.parquet", "x.jsonl"):
        map_batches(lambda batch: [0] * len(batch), frame, ["cpu"], keep=list(frame), out=out)
    pd.testing.assert_frame_equal(pd.read_parquet("x.parquet")[list(frame)], frame.astype({"c": "str"}))
    assert '"t": null' in Path("x.jsonl").read_text()


def test_data_sets_and_data_frames_are_rows():
    frame = pd.read_parquet("t.parquet")[::-1]
    table = datasets.Dataset.from_pandas(frame, preserve_index=False)

    def f(batch):
        return np.array([row["id"] for row in batch])

    for rows in (frame, table, table.with_format("numpy"), table.to_iterable_dataset()):
        assert map_batches(f, rows, ["cpu"], run_dir="run").tolist() == frame.id.tolist()
    for rows in (table.shuffle(0), table.select(range(5)), table.map(lambda row: {"id": row["id"] % 500})):
        assert map_batches(f, rows, ["cpu"], run_dir="run").tolist() == list(rows["id"])


@pytest.mark.parametrize("used", [False, True])
def test_a_model_in_a_closure_gives_its_hidden_states_and_its_work_is_kept(used, capfd):
    model, ids = (
        transformers.BertModel(transformers.BertConfig(vocab_size=15, **TINY)).eval(),
        np.eye(4, dtype=int),
    )

    @torch.no_grad()
    def hidden(batch):
        return model(torch.as_tensor(batch), output_hidden_states=True).hidden_states[-1].numpy()

    if used:
        hidden(ids)
    mapped = [map_batches(hidden, ids, ["cpu"], run_dir="rows") for _ in range(2)]
    assert "reusing 4 of 4" in capfd.readouterr().err
    jobs = task_parallel(hidden, [ids], ["cpu"], run_dir="jobs")
    for result in (*mapped, *jobs):
        assert_allclose(result, hidden(ids), atol=1e-5)
