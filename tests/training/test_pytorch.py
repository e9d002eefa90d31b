"""What only PyTorch has: its schedulers, DataLoader, precisions, losses and kinds of parameters."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from gpujobs import JobError, Model, Windows, infer, train_multi
from gpujobs.kernels.frameworks.pytorch import cpu_linear
from gpujobs.loaders import prefetch
from gpujobs.log.checkpoint import read_checkpoint
from tests.training import torch_kit as kit
from tests.training.cases import assert_close, batches, bits, cpus, first_time, samples


def compare(model, data, make_optimizer, loss=F.cross_entropy, devices=2, plain=None, **options):
    plain = plain or copy.deepcopy(model)
    optimizer, plain_optimizer = make_optimizer(model), make_optimizer(plain)
    train_multi(data, cpus(devices), 1, model=model, optimizer=optimizer, loss=loss, **options)
    for batch in data:
        kit.step(plain, plain_optimizer, *batch, loss)
    assert_close(kit.weights(model), kit.weights(plain))


def test_a_scheduler_steps_with_each_update_and_continues_with_its_run():
    def build(seed):
        optimizer = kit.adam(model := kit.net(seed))
        return model, optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)

    data = batches(4, 4, 4)
    for epochs in (1, 3):
        model, optimizer, scheduler = build(seed=epochs)
        train_multi(
            data, cpus(2), epochs, model=model, optimizer=optimizer, schedule=scheduler, run_dir="run"
        )
    plain, optimizer, scheduler = build(seed=1)
    for batch in data * 3:
        kit.step(plain, optimizer, *batch)
        scheduler.step()
    assert_close(kit.weights(model), kit.weights(plain))


def rates(make_scheduler, epochs, rate=0.1, run_dir=None):
    optimizer = kit.sgd(model := kit.net(), rate)
    options = {"optimizer": optimizer, "schedule": make_scheduler(optimizer, 2 * epochs), "run_dir": run_dir}
    return train_multi(batches(4, 4), cpus(1), epochs, model=model, **options)["lr"]


def warm_up_then_milestones(optimizer, steps):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.MultiStepLR(optimizer, [2])]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


@pytest.mark.parametrize(
    ("make_scheduler", "rate"),
    [
        (lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps), 0.1),
        (lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step), 0.001),
        (warm_up_then_milestones, 0.1),
    ],
)
def test_an_extended_run_follows_the_scheduler_as_it_is_now_written(make_scheduler, rate):
    rates(make_scheduler, 1, run_dir="run")
    assert rates(make_scheduler, 3, rate, "run")[1:] == pytest.approx(rates(make_scheduler, 3, rate)[1:])


def test_a_second_try_with_the_same_objects_goes_on_from_the_checkpoints_rate():
    def fails_once(output, target):
        assert len(target) == 4 or not first_time("failed")
        return F.cross_entropy(output, target)

    optimizer = kit.sgd(model := kit.net())
    options = {"optimizer": optimizer, "schedule": lr_scheduler.ExponentialLR(optimizer, 0.5)}
    options |= {"model": model, "loss": fails_once, "run_dir": "run", "checkpoint_every": 1}
    with pytest.raises(JobError):
        train_multi(batches(4, 3, 4), cpus(1), 1, **options)
    assert train_multi(batches(4, 3, 4), cpus(1), 1, **options)["lr"] == [0.1 / 8]


def test_reduce_on_plateau_follows_the_monitored_score():
    optimizer = kit.sgd(model := kit.net())
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
    history = train_multi(batches(8), cpus(1), 4, model=model, optimizer=optimizer, schedule=schedule)
    assert history["lr"] == [0.1, 0.1, 0.05, 0.025]


def test_a_shuffling_dataloader_is_replayed_after_a_stop():
    def collate(rows):
        if (calls.append(None), len(calls))[1] == 6:
            raise KeyboardInterrupt
        return torch.utils.data.default_collate(rows)

    def run(seed, run_dir):
        model = kit.net(seed)
        loader = DataLoader(
            TensorDataset(*map(torch.tensor, samples(14))), 4, shuffle=True, collate_fn=collate
        )
        train_multi(loader, cpus(2), 3, model=model, run_dir=run_dir)
        return bits(kit.weights(model))

    calls = []
    with pytest.raises(KeyboardInterrupt):
        run(0, "run")
    assert run(1, "run") == run(0, None)


def test_prefetch_leaves_a_shuffling_dataloaders_order_to_the_runs_seed():
    def losses(loader):
        return train_multi(loader, cpus(1), 2, model=kit.net(), seed=3).loss

    plain = DataLoader(TensorDataset(*map(torch.tensor, samples(14))), 4, shuffle=True)
    with prefetch(plain) as ahead:
        assert losses(ahead) == losses(plain)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_computes_in_half_and_learns(precision, tmp_path):
    def check_type(module, inputs, output):
        assert output.dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]

    model = kit.net(dtype="float32")
    model[0].register_forward_hook(check_type)
    options = {"optimizer": kit.adam(model, 0.05), "precision": precision, "run_dir": "run"}
    history = train_multi(batches(*[32] * 10), cpus(2), 3, model=model, **options)
    assert history.loss[-1] < 0.3 and model[0].weight.dtype == torch.float32


def test_an_overflow_in_fp16_skips_the_update_and_lowers_the_scale(tmp_path):
    model = kit.net(dtype="float32")
    before = bits(kit.weights(model))
    options = {"loss": lambda *pair: 1e4 * F.cross_entropy(*pair), "precision": "fp16", "run_dir": "run"}
    train_multi(batches(4, 4), cpus(2), 1, model=model, **options)
    assert bits(kit.weights(model)) == before
    assert read_checkpoint(tmp_path / "run/last.npz").state["replica"]["loss_scale"][0] == 2**14


WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, label_smoothing=0.1), lambda x, y: y),
        (lambda output, y: F.nll_loss(output.log_softmax(1), y, WEIGHTS), lambda x, y: y),
        (nn.CrossEntropyLoss(WEIGHTS), lambda x, y: np.eye(3)[y] * 0.7 + 0.1),
        (nn.CrossEntropyLoss(reduction="sum"), lambda x, y: y),
        (lambda output, y: F.mse_loss(output, y, reduction="sum"), lambda x, y: x[:, :3]),
        (lambda output, y: F.cross_entropy(output, y) + output.pow(2).mean(), lambda x, y: y),
        (lambda output, y: F.cross_entropy(output, y).__iadd__(output.pow(2).mean()), lambda x, y: y),
        (lambda output, y: F.cross_entropy(output, y, WEIGHTS).__imul__(3), lambda x, y: y),
        (lambda output, y: F.cross_entropy(output, y, reduction="sum").__itruediv__(len(y)), lambda x, y: y),
    ],
)
def test_losses_in_any_spelling_equal_one_process(loss, target):
    """One worker's uneven pieces are weighted just as those of several."""
    compare(kit.net(), [(x, target(x, y)) for x, y in batches(7, 7)], kit.sgd, loss, devices=1, microbatch=4)


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "RMSprop", "NAdam", "Adagrad"])
def test_groups_and_frozen_tied_and_channels_last_parameters_equal_one_process(kind):
    def make_optimizer(model):
        groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[1:].parameters()}]
        return getattr(torch.optim, kind)(groups, 0.01, weight_decay=0.1)

    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 3, 3), nn.Conv2d(3, 3, 1), nn.Tanh(), nn.Conv2d(3, 3, 1)]
    model = nn.Sequential(*layers).double().to(memory_format=torch.channels_last)
    model[3].weight, model[1].bias.requires_grad = model[1].weight, False
    rng = np.random.default_rng(0)
    data = [(rng.standard_normal((5, 2, 6, 6)), rng.integers(0, 3, (5, 4, 4))) for _ in range(3)]
    compare(model, data, make_optimizer)


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[2], self[1](self[0](x)), use_reentrant=True)


def test_gradient_hooks_parametrizations_and_recomputed_layers_equal_one_process():
    def build():
        model = Recomputed(*kit.net())
        model[0].weight.register_hook(lambda gradient: gradient.tril())
        nn.utils.parametrizations.weight_norm(model[2])
        return model

    compare(build(), batches(7, 7), kit.sgd, plain=build())


def test_a_parametrized_model_runs_with_its_trained_weights():
    model, fresh = (nn.utils.parametrizations.weight_norm(nn.Conv2d(1, 1, 1)) for _ in range(2))
    x = np.random.default_rng(0).random((2, 1, 4, 4), np.float32)
    train_multi([x], cpus(1), 1, model=model, loss=F.mse_loss, run_dir="run")
    result = infer(x[0, 0], Model(fresh, weights="run"), cpus(1), tiling=Windows(4))
    np.testing.assert_allclose(result, kit.predict(model, x)[0, 0], atol=1e-6)


def test_integer_inputs_and_sparse_gradients_equal_one_process():
    model = nn.Sequential(nn.Embedding(9, 3, sparse=True)).double()
    compare(model, [(np.arange(7), np.arange(7) % 3)] * 2, kit.sgd)


def test_a_batch_norm_that_was_frozen_stays_frozen():
    model = kit.net(batch_norm=True)
    model[1].eval()
    compare(model, batches(8, 8), kit.sgd)
    assert not model[1].running_mean.any()


def wide():
    torch.manual_seed(0)
    layers = [nn.Linear(5, 1024), nn.Tanh(), nn.Linear(1024, 1030), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(1030, 600, bias=False))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
def test_rerouted_dense_layers_give_the_same_outputs_and_first_and_second_derivatives():
    def results(model):
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        (output.pow(2).mean() + slope.pow(2).mean()).backward()
        return [output, slope, torch.vmap(model)(x[None]), *(p.grad for p in model.parameters())]

    x, model = torch.randn(2, 9, 5, requires_grad=True), wide()
    cpu_linear.reroute(model)
    assert "_Product" in model[:3](x).grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(results(model), results(wide()), rtol=1e-4, atol=1e-4)


class OnAnyProcessor:
    """A worker that unpickles this takes its processor for one on which oneDNN's dense layers pay."""

    def __reduce__(self):
        return setattr, (cpu_linear, "pays_here", lambda: True)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
def test_wide_layers_have_the_same_bits_on_any_number_of_devices():
    def loss(output, target):
        rerouted = "_Product" in str(output.grad_fn.next_functions[0][0])
        assert rerouted == (len(output) == 16)  # the last piece has too few rows for it
        return F.cross_entropy(output, target)

    models = [wide(), wide()]
    for devices, model in zip((1, 3), models, strict=True):
        model.anywhere = OnAnyProcessor()
        train_multi(batches(50, 50), cpus(devices), 1, model=model, loss=loss, microbatch=16)
    assert bits(kit.weights(models[0])) == bits(kit.weights(models[1]))
    assert "forward" not in vars(models[0][2])
