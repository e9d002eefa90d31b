import copy
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from gpujobs import InputError, Model, Points, Tiles, Windows, infer
from gpujobs.devices import Device
from gpujobs.kernels.frameworks.predictor import PredictorOptions
from gpujobs.kernels.frameworks.pytorch.predictor import TorchPredictor
from gpujobs.kernels.sources.resolve import resolve
from tests.inference.models import CPUS, noise, patches_by_loop
from tests.kernels.nets import ResidualUNet, loaded, meshnet, one_pass, small_net


def layout():
    return json.loads(Path("run/manifest.json").read_text())["layout"]


def test_a_module_runs_in_evaluation_mode_and_is_left_as_it_was():
    net, volume = small_net(channels=2), noise(2, 20, 25, 30)
    before = copy.deepcopy(net.state_dict())
    one, three = (infer(volume, net, ["cpu"] * n, tiling=Tiles(size=12), threads=1) for n in (1, 3))
    assert net.training and all(torch.equal(value, before[key]) for key, value in net.state_dict().items())
    assert one.tobytes() == three.tobytes()
    np.testing.assert_allclose(one, one_pass(net, volume), atol=1e-5)


def test_a_2d_network_goes_slice_by_slice():
    net, volume = small_net(rank=2), noise(5, 20, 24)
    expected = np.stack([one_pass(net, each[None]) for each in volume], axis=1)
    np.testing.assert_allclose(infer(volume, net, CPUS), expected, atol=1e-5)


def test_a_unets_halo_and_stride_are_found():
    torch.manual_seed(0)
    net, image = ResidualUNet(), noise(90, 131)
    result = infer(image, net, ["cpu"], tiling=Tiles(size=30), run_dir="run")
    assert layout()["align"] == [4, 4]
    np.testing.assert_allclose(
        result, one_pass(net, np.pad(image, [(0, 2), (0, 1)])[None])[:, :90, :131], atol=1e-5
    )


def test_dilated_convolutions_reach_46_voxels():
    torch.manual_seed(0)
    net, image = meshnet(layer=nn.Conv2d), noise(120, 130)
    result = infer(image, net, ["cpu"], tiling=Tiles(size=64), run_dir="run")
    assert (layout()["halo"], layout()["align"]) == ([46] * 2, [1] * 2)
    np.testing.assert_allclose(result, one_pass(net, image[None]), atol=1e-5)


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (
            nn.Sequential(nn.Flatten(), nn.Linear(400, 400), nn.Unflatten(1, (1, 20, 20))),
            "fixed input.*--window",
        ),
        (small_net(rank=2, channels=3), "with 1 channel.*to have 3 channels"),
        (small_net(rank=3), "takes 3-D input and the volume is 2-D"),
    ],
)
def test_a_network_that_does_not_suit_is_refused(net, cause):
    with pytest.raises(InputError, match=cause):
        infer(noise(40, 40), net, ["cpu"])


def test_instance_norm_runs_on_a_volume_that_fits_one_tile_and_is_refused_in_several():
    net, image = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.InstanceNorm2d(2)), noise(40, 40)
    np.testing.assert_allclose(infer(image, net, ["cpu"]), one_pass(net, image[None]), atol=1e-5)
    with pytest.raises(InputError, match=r"instance norm.*--window"):
        infer(image, net, ["cpu"], tiling=Tiles(size=16))


def test_a_classifier_that_flattens_with_view_equals_a_plain_loop():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.linear = nn.Conv2d(1, 4, 3, stride=2), nn.Linear(64, 3)

        def forward(self, x):
            return self.linear(self.conv(x).relu().view(len(x), -1))

    net, image, positions = Classifier(), noise(30, 40), np.random.default_rng(0).integers(0, 30, (200, 2))
    expected = net(torch.from_numpy(patches_by_loop(image[None], positions, (9, 9)))).detach()
    np.testing.assert_allclose(infer(image, net, CPUS, tiling=Points(positions, 9)), expected, atol=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 5e-2), ("fp16", 5e-3)])
def test_half_precision_is_close_to_full_and_not_the_same(precision, tolerance):
    net, volume = small_net(), noise(1, 12, 14, 16)
    assert (
        1e-5 < abs(loaded(Model(net, precision=precision), volume) - one_pass(net, volume)).max() < tolerance
    )

    net, image = small_net(rank=2), noise(1, 20, 24)  # in tiles, whose halo is found despite the rounding
    result = infer(image[0], Model(net, precision=precision), ["cpu"], tiling=Tiles(size=12))
    assert 1e-5 < abs(result - one_pass(net, image)).max() < tolerance


@pytest.mark.parametrize("form", ["state", "file", "wrapped", "nested", "safetensors", "npz"])
def test_weights_come_in_every_usual_form(form):
    trained, values = small_net(seed=1), noise(1, 6, 6, 6)
    weights = state = trained.state_dict()
    if form == "file":
        torch.save(state, weights := "weights.pth")
    elif form == "wrapped":
        torch.save(
            {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, weights := "w.ckpt"
        )
    elif form == "nested":  # as a Lightning module saves it
        weights = {"loss.weight": torch.ones(3)} | {f"net.{k}": v for k, v in state.items()}
    elif form == "safetensors":
        from safetensors.torch import save_file

        save_file(state, weights := "weights.safetensors")
    elif form == "npz":
        np.savez(weights := "weights.npz", **state)
    np.testing.assert_allclose(
        loaded(Model(small_net(), weights=weights), values), one_pass(trained, values), atol=1e-5
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_plain_function_may_return_a_tensor_with_its_graph(dtype):
    def doubled(batch):
        return 2 * torch.from_numpy(batch).to(dtype).requires_grad_()

    assert loaded(doubled, np.ones((1, 2, 2), np.float32)).tolist() == [[[2, 2], [2, 2]]]


def test_a_float64_network_computes_in_float64():
    net, values = nn.Sequential(nn.Conv3d(1, 1, 1), nn.Conv3d(1, 1, 1)).double(), noise(1, 4, 4, 4)
    for layer, offset in zip(net, (1e9, -1e9), strict=True):
        layer.weight.data.fill_(1), layer.bias.data.fill_(offset)
    np.testing.assert_allclose(loaded(net, values), values, atol=1e-6)


def test_a_half_network_computes_in_float32_unless_its_code_needs_half():
    class Casting(nn.Sequential):
        def forward(self, x):
            return super().forward(x.half())

    net, values = small_net().half(), noise(1, 4, 4, 8)
    expected = one_pass(copy.deepcopy(net).float(), values)
    np.testing.assert_allclose(loaded(net, values), expected, atol=1e-5)
    np.testing.assert_allclose(loaded(Casting(*net), values), expected, atol=1e-2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.int64])
def test_an_exported_network_gets_the_type_that_it_states(dtype):
    net = small_net().eval().to(dtype) if dtype.is_floating_point else nn.Embedding(9, 1)
    x = torch.arange(8).reshape(1, 1, 2, 2, 2).to(dtype)
    result = loaded(torch.export.export(net, (x,)), x[0].float().numpy())
    np.testing.assert_allclose(result, net(x)[0].detach().float(), atol=1e-3)


@pytest.mark.parametrize("value", [2**24 + 1, True])
def test_whole_numbers_keep_their_type(value):
    class Constant(nn.Module):
        def forward(self, x):
            return torch.full(x.shape, value)

    result = TorchPredictor(Constant(), PredictorOptions(Device(), 1))(noise(1, 1, 2, 2))
    assert result.dtype == np.asarray(value).dtype and (result == value).all()


def test_a_list_of_weights_is_an_ensemble():
    nets, values = [small_net(seed=seed) for seed in (1, 2)], noise(1, 6, 6, 6)
    result = loaded(Model(small_net(), weights=[net.state_dict() for net in nets]), values)
    np.testing.assert_allclose(result, np.mean([one_pass(net, values) for net in nets], axis=0), atol=1e-5)


def test_weights_that_are_foreign_or_hold_code_are_refused():
    with pytest.raises(InputError, match=r"don't fit.*0\.weight has shape \(4, 2, 3, 3, 3\)"):
        loaded(Model(small_net(), weights=small_net(channels=2).state_dict()), noise(1, 6, 6, 6))
    torch.save(small_net(), "whole.pt")
    with pytest.raises(InputError, match="holds more than weights"):
        loaded(Model(small_net(), weights="whole.pt"), noise(1, 6, 6, 6))
    with pytest.raises(InputError, match=r"no TorchScript.*--weights"):
        loaded("whole.pt", noise(1, 6, 6, 6))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripted_and_exported_networks_run_from_objects_and_files():
    # Not 2-D: scripting a layer changes its class, and tests/stored holds a fingerprint of Conv2d's.
    net, values = small_net().eval(), noise(1, 6, 6, 6)
    script, program = torch.jit.script(net), torch.export.export(net, (torch.zeros(2, 1, 6, 6, 6),))
    script.save("net.pt")
    torch.export.save(program, "net.pt2")
    for model in (script, program, "net.pt", "net.pt2"):
        np.testing.assert_allclose(loaded(model, values), one_pass(net, values), atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [lambda net: net, torch.jit.script])
def test_a_fingerprint_follows_the_weights(wrap):
    first, same, other = (
        resolve(wrap(small_net(seed=seed)), fingerprint=True).fingerprint for seed in (0, 0, 1)
    )
    assert first == same != other


def test_a_factory_that_draws_its_weights_gives_every_worker_the_same():
    Path("model.py").write_text("import torch\n\ndef make():\n    return torch.nn.Conv2d(1, 1, 1)\n")
    result = infer(np.ones((40, 40)), "model.py:make", CPUS, tiling=Windows(8, 0, "constant"))
    assert np.ptp(result) == 0


@pytest.mark.parametrize("seed", range(40))
def test_packed_convolutions_equal_pytorchs_own(seed, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    random = np.random.default_rng(seed)
    kernel, stride, padding = (
        tuple(random.integers(low, high, 3).tolist()) for low, high in ((1, 5), (1, 4), (0, 3))
    )
    channels = random.integers(1, 7, 2).tolist()
    if seed % 2:
        extra = tuple(int(random.integers(step)) for step in stride)
        layer = nn.ConvTranspose3d(*channels, kernel, stride, padding, extra, bias=seed % 3 > 0)
    else:
        layer = nn.Conv3d(*channels, (*kernel[:2], 3), (*stride[:2], 1), (*padding[:2], 1), bias=seed % 3 > 0)
    values = noise(channels[0], 6, 7, 16 - seed % 5 // 4)
    np.testing.assert_allclose(loaded(layer, values), one_pass(layer, values), atol=1e-5)
    values[0, 3, 3, 5] = np.nan
    np.testing.assert_allclose(loaded(layer, values), one_pass(layer, values), atol=1e-5)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv3d(1, 1, 5, padding=2), (16, 16, 16)),
        (nn.Conv3d(1, 2, 3, padding=1), (5, 16, 8)),
        (nn.Conv3d(1, 8, 3, padding=1), (8, 8, 2)),
        (nn.Conv3d(1, 16, 3, (1, 1, 4), 1), (8, 8, 4)),
        (nn.Conv3d(1, 16, 3, (1, 1, 4), 1, padding_mode="replicate"), (8, 8, 4)),
        (nn.Conv2d(1, 16, 5, (1, 4), 2), (32, 4)),
    ],
)
def test_one_channel_convolves_rightly_to_a_single_strided_column(layer, shape, traced):
    values = noise(1, *shape)
    net = torch.jit.trace(layer, torch.from_numpy(values[None])) if traced else layer
    np.testing.assert_allclose(loaded(net, values), one_pass(layer, values), atol=1e-5)


def test_tensors_beside_half_weights_follow_them_to_float32():
    class Filtered(nn.Sequential):
        def forward(self, x):
            return super().forward(nn.functional.conv3d(x, self.kernels[0]))

    net, values = Filtered(*small_net()).half(), noise(1, 4, 4, 8)
    net.kernels = [torch.full((1, 1, 1, 1, 1), 2, dtype=torch.float16)]
    expected = one_pass(small_net().half().float(), 2 * values)
    np.testing.assert_allclose(loaded(net, values), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_that_names_a_gpu_runs_on_a_cpu():
    class Shifted(nn.Module):
        def forward(self, x):
            shift = torch.ones(x.shape, device=torch.device("cuda:1"))
            return x - shift if x.device == torch.device("cuda:1") else x + shift

    values = noise(1, 4, 4)
    np.testing.assert_allclose(loaded(torch.jit.script(Shifted()), values), values + 1)


@pytest.mark.parametrize("kind", ["module", "function", "channels last"])
def test_a_dataclass_is_taken_like_a_dict(kind):
    @dataclasses.dataclass(frozen=True)
    class Output:
        logits: object
        doubled: object
        loss: object = None

    class Net(nn.Module):
        def forward(self, x):
            return Output(x + 1, 2 * x)

    image, source = noise(20, 24), (lambda x: Net()(torch.from_numpy(x))) if kind == "function" else Net()
    result = infer(image, Model(source, channels_last=kind == "channels last"), ["cpu"])
    assert list(result) == ["logits", "doubled"] and np.array_equal(result["doubled"], 2 * image)
