"""A dict batch goes to `model(**batch)`, and the result is the plain loop's however uneven the texts."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from gpujobs import InputError, ParameterServer, train_multi
from gpujobs.loaders import prefetch
from gpujobs.training import readers
from tests.training import text_kit as kit
from tests.training.cases import assert_close, bits, cpus
from tests.training.torch_kit import weights


def train(net, data, devices=2, **options):
    return train_multi(data, cpus(devices), 1, model=net, optimizer=kit.sgd(net), **options)


def assert_as_plain_loop(build, data, plain_loss=kit.own_loss, **options):
    history = train(net := build(), data, **options)
    kit.loop(expected := build(), data, loss=plain_loss)
    assert_close(weights(net), weights(expected))
    return history, expected


@pytest.mark.parametrize(
    ("task", "form", "options"),
    [
        ("causal", kit.Output, {}),
        ("causal", tuple, {"microbatch": 2}),
        ("masked", dict, {"devices": 3}),
        ("by hand", dict, {}),
        ("sequence", kit.Output, {}),
        ("causal", dict, {"strategy": "async", "devices": 1, "microbatch": 2}),
    ],
)
def test_pieces_weigh_by_their_tokens(task, form, options, capfd):
    assert_as_plain_loop(lambda: kit.model(task, form), kit.batches(task), **options)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_loss_may_lie_in_a_gradient_checkpoint(reentrant, capfd):
    class Frugal(kit.Text):
        def loss_of(self, logits, labels):
            return checkpoint(super().loss_of, logits, labels, use_reentrant=reentrant)

    assert_as_plain_loop(lambda: kit.model(kind=Frugal), kit.batches())
    assert not capfd.readouterr().err


def test_a_hook_on_the_loss_is_run():
    class Hooked(kit.Text):
        def loss_of(self, logits, labels):
            (loss := super().loss_of(logits, labels)).register_hook(lambda gradient: gradient / 3)
            return loss

    assert_as_plain_loop(lambda: kit.model(kind=Hooked), kit.batches())


def test_the_loss_may_be_an_attribute():
    assert_as_plain_loop(
        lambda: kit.model(form=SimpleNamespace), kit.batches(), lambda net, batch: net(**batch).loss
    )


def test_averaging_after_each_step_weighs_by_tokens_too():
    net, expected = kit.model(), kit.model()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    train_multi(kit.batches(), cpus(2), 1, model=net, optimizer=optimizer, strategy="average", sync_every=1)
    kit.loop(expected, kit.batches(), torch.optim.SGD(expected.parameters(), 0.1))
    assert_close(weights(net), weights(expected))


def test_a_batch_without_a_counted_token_steps_as_in_the_plain_loop():
    history, _ = assert_as_plain_loop(kit.model, [*kit.batches()[:2], kit.batch([1, 1]), kit.batch([3, 5])])
    assert 0 < history.loss[0] < 100


@pytest.mark.parametrize("loss", [None, lambda output, labels: output.loss])
def test_dropout_leaves_the_weights_of_the_pieces_alone(loss):
    """Noise stands in for it: enough to make two passes differ, and too little to hide a wrong weight."""

    class Noisy(kit.Text):
        def loss_of(self, logits, labels):
            return super().loss_of(logits + self.training * 1e-3 * torch.rand_like(logits), labels)

    data = kit.batches()[1:]
    train(net := kit.model(kind=Noisy), data, loss=loss)
    kit.loop(expected := kit.model(kind=Noisy), data)
    assert_close(weights(net), weights(expected), 1e-3)


def test_with_microbatch_the_bits_are_the_same_on_any_devices():
    def run(devices):
        history = train(
            net := kit.model(dropout=0.3).float(),
            kit.batches(),
            devices,
            microbatch=2,
            validate=kit.batches(),
        )
        return bits(weights(net)), history.loss, history.val_loss

    assert run(1) == run(3)


@pytest.mark.parametrize("task", ["contrastive", "two terms", "counted by the collator"])
def test_a_loss_that_pieces_cannot_give_runs_whole(task, capfd):
    data = kit.batches(task)[1:]
    for batch in data if "collator" in task else ():
        batch["num_items_in_batch"] = (batch["labels"] != kit.IGNORED).sum()
    assert_as_plain_loop(lambda: kit.model(task), data)
    assert "each batch runs whole on one device" in capfd.readouterr().err


def test_a_count_that_is_not_recognised_shows_once_the_texts_are_uneven(capfd):
    assert_as_plain_loop(lambda: kit.model("divided by a number"), kit.batches()[:2])
    assert "each batch runs whole on one device" in capfd.readouterr().err


def test_scores_are_means_over_tokens_and_metrics_get_the_labels_and_the_batch():
    def accuracy(output, labels):
        return (output.logits.argmax(-1) == labels).sum(), (labels != kit.IGNORED).sum()

    def longest(output, labels, batch):
        return batch["attention_mask"].sum(1).max().double()

    class Words:
        def reset(self):
            self.count = 0

        def update(self, output, labels):
            self.count += int((labels != kit.IGNORED).sum()) * (output.logits.shape[:2] == labels.shape)

        def compute(self):
            return self.count

    held_out, metrics = kit.batches()[1:], {"accuracy": accuracy, "longest": longest, "words": Words()}
    history, net = assert_as_plain_loop(kit.model, kit.batches(), validate=held_out, metrics=metrics)
    counts = [int((batch["labels"][:, 1:] != kit.IGNORED).sum()) for batch in held_out]
    total = sum(net(**batch).loss.item() * count for batch, count in zip(held_out, counts, strict=True))
    right, words = map(sum, zip(*(accuracy(net(**b), b["labels"]) for b in held_out), strict=True))
    (record,) = history.records
    assert record["val_loss"] == pytest.approx(total / sum(counts))
    assert (record["val_accuracy"], record["val_words"]) == pytest.approx(
        (int(right) / int(words), int(words))
    )
    assert record["val_longest"] == pytest.approx((9 * 5 + 6 * 4 + 12 * 6 + 5) / 16)


class Bare(kit.Text):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, attention_mask).logits


def test_a_loss_gets_the_labels_which_a_model_without_that_argument_does_not(capfd):
    def loss(logits, labels):
        return F.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1)

    def plain(net, batch):
        return loss(net(batch["input_ids"], batch["attention_mask"]), batch["labels"])

    assert_as_plain_loop(lambda: kit.model(kind=Bare), kit.batches(), plain, loss=loss)
    assert not capfd.readouterr().err


def test_without_labels_a_loss_gets_the_batch_and_may_need_all_the_outputs(capfd):
    def loss(logits, batch):
        pooled = logits[:, 0] * batch["scale"][:, None]
        return F.cross_entropy(pooled @ pooled.T / 50, torch.arange(len(pooled)))

    data = [{**batch, "scale": batch.pop("labels").double() + 1} for batch in kit.batches("sequence")]
    data = [{key: value for key, value in batch.items() if key != "labels"} for batch in data]

    def plain(net, batch):
        return loss(net(batch["input_ids"], batch["attention_mask"]), batch)

    assert_as_plain_loop(lambda: kit.model(kind=Bare), data, plain, loss=loss)
    said = capfd.readouterr().err
    assert "takes no 'scale'" in said and "whole" not in said


class Particular(kit.Text):
    def forward(self, texts, boxes, use_cache, prompt, nothing, patches=None, **batch):
        assert use_cache is False and prompt == "say" and nothing is None and type(texts) is list
        assert [len(text) for text in texts] == batch["attention_mask"].sum(1).tolist()
        assert [len(each["corners"]) for each in boxes] == [len(text) for text in texts]
        assert all(map(torch.is_tensor, (each["corners"] for each in boxes)))
        assert patches is None or len(patches) == batch["attention_mask"].sum()
        return super().forward(**batch)


@pytest.mark.parametrize("patches", [False, True])
def test_lists_are_cut_settings_are_shared_and_other_arrays_keep_a_batch_whole(patches, capfd):
    data = []
    for batch in kit.batches():
        lengths = batch["attention_mask"].sum(1).tolist()
        others = {
            "texts": ["a" * n for n in lengths],
            "boxes": [{"corners": torch.ones(n, 9)} for n in lengths],
        }
        others |= {"patches": torch.ones(sum(lengths), 2)} if patches else {}
        data.append({**others, **batch, "use_cache": False, "prompt": "say", "nothing": None})
    metrics = {"letters": lambda output, labels, batch: max(map(len, batch["texts"]))}
    assert_as_plain_loop(lambda: kit.model(kind=Particular), data, run_dir="run", metrics=metrics)
    assert ("'patches' has no row for each sample" in capfd.readouterr().err) == patches


@pytest.mark.parametrize("maker", ["readers", "workers", "prefetch"])
def test_other_processes_may_make_the_batches(maker, monkeypatch, capfd):
    monkeypatch.setattr(readers, "LEAST_BYTES", 0)
    workers = int(maker == "workers")
    loader = DataLoader([3, 9, 2, 2, 7, 4, 5, 8, 2, 6, 6, 3], 3, collate_fn=kit.batch, num_workers=workers)
    train(net := kit.model(), prefetch(loader, workers=1) if maker == "prefetch" else loader)
    kit.loop(expected := kit.model(), loader)
    assert_close(weights(net), weights(expected))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("base", [torch.bfloat16, torch.float64])
def test_tensors_keep_their_types_and_arrays_take_the_models(base):
    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.base = torch.nn.Linear(2, 2, dtype=base).requires_grad_(False)
            self.head = torch.nn.Linear(2, 1, dtype=torch.float16)

        def forward(self, sound, gain, labels):
            output = self.head(self.base(sound).half() + gain)[:, 0]
            return {"loss": (0 * output + labels).mean()}

    batch = {"sound": torch.ones(4, 2, dtype=base), "gain": np.ones((4, 2)), "labels": torch.ones(4) * 4099}
    assert train(Mixed(), [batch]).loss == [4099]


def test_a_parameter_server_takes_texts_of_any_length():
    net, expected = kit.model(), kit.model()
    with ParameterServer(net, kit.batch([2] * 6), cpus(1), optimizer=kit.sgd(net)) as server:
        for batch in kit.batches():
            server.submit(batch)
    kit.loop(expected, kit.batches())
    assert_close(weights(net), weights(expected))


BATCH = kit.batch([3, 2])


@pytest.mark.parametrize(
    ("kind", "batch", "options", "message"),
    [
        (kit.Text, {key: BATCH[key] for key in ("input_ids", "attention_mask")}, {}, "without a loss"),
        (kit.Text, {key: value.tolist() for key, value in BATCH.items()}, {}, "return tensors"),
        (Bare, BATCH, {}, "takes no 'labels'"),
        (kit.Text, BATCH, {"loss_on": "batch"}, "needs loss="),
    ],
)
def test_what_cannot_train_is_refused(kind, batch, options, message):
    with pytest.raises(InputError, match=message):
        train(kit.model(kind=kind), [batch], 1, **options)
