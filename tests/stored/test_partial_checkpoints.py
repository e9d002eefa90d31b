"""A checkpoint of version 2 leaves out frozen weights, and holds their digests."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from gpujobs import InputError, load_weights, train_multi


def network(shift=0.0):
    """Its numbers come from no generator, which another version of PyTorch might change."""
    net = torch.nn.Sequential(torch.nn.Linear(40, 30), torch.nn.Linear(30, 2)).double()
    for p in net.parameters():
        p.data = (torch.arange(p.numel()).double().reshape(p.shape) % 7 - 3) / 64 + shift
    net[0].requires_grad_(False)
    return net


def train(steps, run_dir):
    data, net = [(np.eye(40)[:4], np.arange(4) % 2)] * 5, network()
    optimizer = torch.optim.SGD(net.parameters(), 0.5, momentum=0.5)
    options = {"steps": steps, "validate_every": 2, "run_dir": run_dir, "save_frozen": False}
    train_multi(data, ["cpu"], model=net, optimizer=optimizer, **options)
    return net


def test_it_loads_and_continues_on_its_base_only(capfd):
    """The sample is the `last.npz` and the manifest of `train(2, ...)`."""
    shutil.copytree(Path(__file__).with_name("checkpoint-2"), "run")
    torch.testing.assert_close(load_weights(network(), "run").state_dict(), train(2, None).state_dict())
    with pytest.raises(InputError, match="other frozen ones"):
        load_weights(network(shift=1e-3), "run")
    torch.testing.assert_close(train(4, "run").state_dict(), train(4, None).state_dict())
    assert "after 2 steps" in capfd.readouterr().err


def test_with_the_frozen_weights_beside_it_it_loads_into_any_such_model():
    for sample in ("checkpoint-2", "frozen-1"):
        shutil.copytree(Path(__file__).with_name(sample), "run", dirs_exist_ok=True)
    whole = load_weights(network(shift=1.0), "run")
    torch.testing.assert_close(whole.state_dict(), train(2, None).state_dict())
