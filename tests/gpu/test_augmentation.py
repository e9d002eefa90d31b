"""Replicas on GPUs finish the loaders' augmentation, and learn what CPU workers learn."""

import numpy as np
import pytest

from gpujobs import train_multi
from gpujobs.loaders import Loader, prefetch
from tests.loaders.test_unfinished import crops

torch = pytest.importorskip("torch")


def _train(loader, devices, epochs=1, **options):
    torch.manual_seed(0)
    net = torch.nn.Conv2d(2, 8, 1).double()
    optimizer = torch.optim.SGD(net.parameters(), 1.0)
    train_multi(loader, devices, epochs, model=net, optimizer=optimizer, microbatch=2, **options)
    return net.weight.detach().numpy()


def test_gpus_augment_as_the_host_does_and_continue_its_run(gpus, monkeypatch, tmp_path, capsys):
    loader = crops((365, 367))
    expected = _train(loader, ["cpu"], 2)
    _train(loader, ["cpu"], run_dir=tmp_path / "run")
    with prefetch(loader) as ahead:
        found = _train(ahead, [0, 0], 2, run_dir=tmp_path / "run")
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert "another batch" not in capsys.readouterr().err
    monkeypatch.delattr(Loader, "_augmented")
    np.testing.assert_allclose(_train(loader, [0], 2), expected, atol=1e-5)


@pytest.mark.parametrize("centred", [False, True], ids=["gathered outputs", "one piece"])
def test_a_loss_on_the_whole_batch_gets_every_piece_s_augmented_labels(gpus, centred):
    def overlap(output, target):
        found, true = output[:, 0].sigmoid(), target > 0
        return -((found * true).sum() / (found.square().sum() + true.sum())).log()

    def trained(devices):
        net = torch.nn.Conv2d(2, 1, 1).double()
        torch.nn.init.constant_(net.weight, 0.1), torch.nn.init.zeros_(net.bias)
        if centred:
            net.register_forward_pre_hook(lambda _, inputs: inputs[0] - inputs[0].mean(0))
        optimizer = torch.optim.SGD(net.parameters(), 1.0)
        train_multi(crops((365, 367)), devices, 1, model=net, optimizer=optimizer, loss=overlap)
        return net.weight.detach().numpy()

    np.testing.assert_allclose(trained([0, 0]), trained(["cpu"]), atol=1e-5)


def test_augmenting_adds_no_wait_and_no_copy(simulated_gpus, gpu_counts):
    def counts(**options):
        _train(crops((365, 367), **options), [0])
        found = gpu_counts()
        return found.waits, found.uploaded, found.downloaded

    assert counts() == counts(augment=None)
