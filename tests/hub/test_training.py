"""Hugging Face's own models, collators and data sets, against the plain loop. The models are tiny."""

import copy
import re
import runpy
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers as hf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from gpujobs import InputError, load_weights, train_multi
from tests.support import ROOT
from tests.training import text_kit as kit
from tests.training.cases import assert_close, bits, cpus
from tests.training.torch_kit import weights

TEXTS = [
    " ".join(["a", "b", "c", "d", "e", "f", "g"][(i + j) % 7] for j in range(1 + i * 5 % 13))
    for i in range(18)
]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
BERT = {"vocab_size": 1100, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, **SMALL}


@pytest.fixture(scope="module")
def tokenizer():
    return hf.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=1100, tie_word_embeddings=True, **SMALL, **options))


def gpt2():
    config = hf.GPT2Config(vocab_size=1100, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    return hf.GPT2LMHeadModel(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=1100, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    )


def lora(seed=0):
    torch.manual_seed(seed)
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))


def checkpointed():
    (model := llama()).gradient_checkpointing_enable()
    return model


def causal(tokenizer):
    return hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)


# The model, the collator, and what a row has besides its tokens.
TASKS = {
    "causal": (llama, causal, lambda ids: {}),
    "checkpointed": (checkpointed, causal, lambda ids: {}),
    "lora": (lora, causal, lambda ids: {}),
    "masked": (
        lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)),
        lambda tokenizer: hf.DataCollatorForLanguageModeling(
            tokenizer, mlm_probability=0.3, random_replace_prob=0
        ),
        lambda ids: {},
    ),
    "tokens": (
        lambda: hf.BertForTokenClassification(hf.BertConfig(num_labels=3, **BERT)),
        hf.DataCollatorForTokenClassification,
        lambda ids: {"labels": [-100, *(each % 3 for each in ids[1:-1]), -100]},
    ),
    "sequences": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(return_dict=False, **BERT)),
        hf.DataCollatorWithPadding,
        lambda ids: {"label": len(ids) % 2},
    ),
    "regression": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(num_labels=1, **BERT)),
        hf.DataCollatorWithPadding,
        lambda ids: {"label": len(ids) / 8},
    ),
    "questions": (
        lambda: hf.BertForQuestionAnswering(hf.BertConfig(**BERT)),
        hf.DataCollatorWithPadding,
        lambda ids: {"start_positions": 1, "end_positions": len(ids) - 2},
    ),
    "seq2seq": (t5, hf.DataCollatorForSeq2Seq, lambda ids: {"labels": ids[::2]}),
}


def rows(tokenizer, more=lambda ids: {}):
    def encode(row):
        encoded = tokenizer(row["text"], return_token_type_ids=False)
        return {**encoded, **more(encoded["input_ids"])}

    return datasets.Dataset.from_dict({"text": TEXTS}).map(encode, remove_columns="text")


@pytest.mark.parametrize("task", TASKS)
def test_two_workers_equal_the_plain_loop(task, tokenizer, capfd):
    build, collator, more = TASKS[task]
    torch.manual_seed(0)
    data = list(DataLoader(rows(tokenizer, more), 7, collate_fn=collator(tokenizer)))
    expected = copy.deepcopy(model := build())
    seen = []
    train_multi(data, cpus(2), 2, model=model, optimizer=kit.sgd, validate=data, on_step=seen.append)
    losses = kit.loop(expected, data * 2)
    assert_close(weights(model), weights(expected), 2e-5)
    assert [record["loss"] for record in seen] == pytest.approx(losses, rel=1e-4)
    assert "gpujobs:" not in capfd.readouterr().err


@pytest.mark.parametrize("used", [False, True])
def test_a_mixture_of_experts_keeps_its_balancing_loss(used):
    experts = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    torch.manual_seed(0)
    model = hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=11, num_key_value_heads=2, **experts, **SMALL))
    expected, data = copy.deepcopy(model), kit.batches()
    if used:  # which installs the hooks that gather the routers' outputs
        model(**data[0])
    train_multi(data, cpus(2), 1, model=model, optimizer=kit.sgd)
    kit.loop(expected, data)
    assert_close(weights(model), weights(expected), 2e-5)


def test_a_shuffled_stream_with_dropout_continues_to_the_same_bits(tokenizer, capfd):
    def run(devices, steps, **options):
        stream = rows(tokenizer).to_iterable_dataset(num_shards=2).shuffle(0, buffer_size=5).repeat(None)
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := gpt2()).parameters(), 0.01)
        schedule = hf.get_linear_schedule_with_warmup(optimizer, 2, 8)
        loader = DataLoader(stream, 6, collate_fn=causal(tokenizer))
        options |= {"optimizer": optimizer, "schedule": schedule, "steps": steps, "microbatch": 2}
        train_multi(loader, cpus(devices), model=model, **options)
        return bits(weights(model))

    run(2, 4, run_dir="run")
    assert run(2, 8, run_dir="run") == run(1, 8)
    assert capfd.readouterr().err.count("gpujobs:") == 1


def test_a_peft_factory_saves_its_adapter_and_writes_scalars(tokenizer):
    loader = DataLoader(rows(tokenizer), 6, collate_fn=causal(tokenizer))
    metrics = {"top": lambda output, labels: output.logits.max()}
    options = {"optimizer": kit.sgd, "validate": loader, "validate_every": 2, "metrics": metrics}
    options |= {"run_dir": "run", "tensorboard": True}
    train_multi(loader, cpus(2), model=lora, steps=2, **options)
    history = train_multi(loader, cpus(2), model=lora, steps=4, **options)
    losses = kit.loop(expected := lora(), islice([*loader, *loader], 4))
    assert_close(weights(history.model), weights(expected), 1e-5)
    assert_close(weights(load_weights(lora(), "run/last.npz")), weights(expected), 1e-5)
    assert history["val_top"][-1] == pytest.approx(
        np.mean([expected(**b).logits.max().item() for b in loader]), abs=1e-5
    )
    with np.load("run/last.npz") as stored:
        assert all("lora_" in name for name in stored if name.startswith("weights/"))
    with pytest.raises(InputError, match="another base"):
        train_multi(loader, cpus(2), model=lambda: lora(1), steps=6, **options)
    events = EventAccumulator("run/tensorboard").Reload()
    assert [each.step for each in events.Scalars("step/loss")] == [1, 2, 3, 4]
    assert [each.value for each in events.Scalars("step/loss")] == pytest.approx(losses, rel=1e-4)
    assert [each.value for each in events.Scalars("validation/loss")] == pytest.approx(history.val_loss)


def test_the_example_learns(monkeypatch, capfd):
    monkeypatch.setenv("GPUJOBS_CORES", "2")
    runpy.run_path(str(ROOT / "examples/lora.py"), run_name="__main__")
    assert float(capfd.readouterr().out.split()[-1]) > 0.9
    assert Path("log/lora/last.npz").stat().st_size < 1.5e6


def test_the_manuals_code_runs():
    page = (ROOT / "docs/training.md").read_text()
    blocks = re.findall(r"<!-- not run here: tests/hub runs it -->\n```python\n(.*?)```", page, re.DOTALL)
    Path("page.py").write_text("\n".join(blocks))
    assert runpy.run_path(str(Path("page.py").absolute()), run_name="__main__")["history"]["step"] == [5, 10]
