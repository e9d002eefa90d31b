import numpy as np
import pytest
import torch
from torch import nn

from gpujobs import InputError, infer
from tests.inference.models import noise
from tests.kernels.nets import on_worker, one_pass, small_net

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Converting"
)
BATCH = noise(2, 1, 4, 4, 4)


def traced(net):
    return torch.jit.trace(net, torch.from_numpy(BATCH), check_trace=False)


def exported(net):
    return torch.export.export(net, (torch.from_numpy(BATCH),))


def assert_one_by_one(worker, net):
    expected = [one_pass(net, values) for values in BATCH]
    np.testing.assert_allclose(worker(BATCH.copy())[None], expected, atol=1e-5)


@pytest.mark.parametrize("save", [traced, exported])
@pytest.mark.parametrize("share", [0.0, 0.5])
def test_dropout_that_was_saved_on_is_turned_off(save, share):
    inner = nn.Sequential(nn.Dropout3d(share), nn.InstanceNorm3d(4), nn.Dropout(share, inplace=True))
    net = nn.Sequential(nn.Conv3d(1, 4, 1), inner, nn.AlphaDropout(share))
    worker = on_worker(save(net))
    assert_one_by_one(worker, net)
    assert len(worker.notes) == bool(share)


@pytest.mark.parametrize("save", [traced, exported])
def test_batch_statistics_in_place_of_learnt_ones_are_refused(save):
    with pytest.raises(InputError, match=r"training mode.*eval\(\)"):
        on_worker(save(small_net()))
    worker = on_worker(save(net := small_net().eval()))
    assert_one_by_one(worker, net)
    assert not worker.notes


@pytest.mark.parametrize("save", [lambda net: net, traced, torch.jit.script])
def test_batch_norm_without_learnt_statistics_sees_one_input_at_a_time(save):
    net = nn.Sequential(nn.Conv3d(1, 4, 1), nn.BatchNorm3d(4, track_running_stats=False))
    assert_one_by_one(on_worker(save(net)), net)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_frozen_network_runs_in_its_own_type(dtype):
    frozen = torch.jit.freeze(torch.jit.script(small_net().eval().to(dtype)))
    assert_one_by_one(on_worker(frozen), small_net())


def test_a_layer_that_was_left_in_training_on_purpose_gets_a_note(capfd):
    net = small_net().eval()
    net[1].train()
    infer(BATCH[0, 0], net, ["cpu"])
    assert capfd.readouterr().err.count("its layer 1 is not") == 1
