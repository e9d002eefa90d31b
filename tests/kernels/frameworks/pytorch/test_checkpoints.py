import argparse
import collections
import copy
import datetime
import enum
import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.optim.swa_utils import AveragedModel

from gpujobs import InputError, Model
from gpujobs.cli import main
from gpujobs.kernels.frameworks.pytorch.checkpoints import load_weights, read_weights
from tests.inference.models import noise
from tests.kernels.nets import loaded, one_pass, small_net

VALUES = noise(1, 4, 4, 4)


class Options(dict):
    """As Lightning's AttributeDict."""


class Stage(enum.Enum):
    FIT = 1


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def run(saved, net=None, key=None, **options):
    torch.save(saved, "last.ckpt", **options)
    return loaded(Model(net or small_net(), weights="last.ckpt", weights_key=key), VALUES)


def assert_is(result, net):
    np.testing.assert_allclose(result, one_pass(net, VALUES), atol=1e-5)


def wrapped(net, name):
    """It has the names that DDP or torch.compile would give, without their seconds of setting up."""
    return nn.Sequential(collections.OrderedDict({name: net}))


WRAPPINGS = [
    lambda net: net,
    lambda net: wrapped(wrapped(net, "module"), "_orig_mod"),
    lambda net: nn.Sequential(wrapped(net[0], "_orig_mod"), nn.DataParallel(net[1]), *net[2:]),
    AveragedModel,
]


@pytest.mark.parametrize("saved", WRAPPINGS)
@pytest.mark.parametrize("given", WRAPPINGS)
def test_wrappers_may_stand_anywhere_in_the_names_on_either_side(saved, given):
    trained = small_net(seed=1)
    assert_is(run({"state_dict": wrapped(saved(trained), "net").state_dict()}, given(small_net())), trained)


def test_a_layer_that_is_really_called_module_keeps_its_own_weights():
    def build(seed):
        net = small_net(seed=seed)
        net[0].module = nn.Conv3d(1, 4, 3)
        return net

    assert_is(run(build(1).state_dict(), build(0)), build(1))


@pytest.mark.parametrize("zipped", [True, False])
def test_whatever_lies_beside_the_weights_is_passed_over(zipped):
    trained = small_net(seed=1)
    beside = {
        "best_dice": np.mean([0.8, 0.9]),
        "logging": {"losses": [np.float32(1)], "random": np.random.RandomState(0).get_state()},
        "args": argparse.Namespace(out=Path("run"), when=datetime.datetime.now(), stage=Stage.FIT),
        "hyper_parameters": Options(rate=0.1, optimizer=functools.partial(torch.optim.SGD, lr=1)),
        "history": collections.defaultdict(list, loss=collections.deque([1, 2])),
        "optimizer": torch.optim.Adam(trained.parameters()).state_dict(),
        "more": (torch.__version__, frozenset([1]), range(3), Calls(open, "ran", "w")),
    }
    saved = Options(beside, network_weights=trained.state_dict())
    assert_is(run(saved, _use_new_zipfile_serialization=zipped), trained)
    assert not Path("ran").exists()


def test_a_score_may_be_a_monai_tensor(monkeypatch):
    score = pytest.importorskip("monai.data").MetaTensor([0.9])
    monkeypatch.setattr(torch._weights_only_unpickler, "_marked_safe_globals_set", set())  # as on a worker
    assert_is(run({"net": small_net(seed=1).state_dict(), "best": score}), small_net(seed=1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_entry_that_is_in_the_way_is_named():
    state = small_net().state_dict()
    with pytest.raises(InputError, match=r"more than weights.*posix\.mkdir"):
        run({"model": state, "hook": Calls(os.mkdir, "ran")})
    with pytest.raises(InputError, match=r"0\.bias is a <numpy.*not a tensor"):
        run(state | {"0.bias": np.zeros(4, object)})
    with pytest.raises(InputError, match=r"pickle_protocol.*save it without"):
        run(state, pickle_protocol=5)
    torch.jit.script(small_net()).save("script.pt")
    with pytest.raises(InputError, match="give it as the model"):
        read_weights(Path("script.pt"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda array: array.astype(">f8")])
def test_weights_may_be_numpy_arrays(form):
    trained = small_net(seed=1)
    arrays = {name: form(v.numpy()) if v.ndim else v.numpy() for name, v in trained.state_dict().items()}
    assert_is(run(argparse.Namespace(weights=arrays, best=np.float32(0.5))), trained)
    assert read_weights(Path("last.ckpt"))["best"] == 0.5


def averaged(net):
    """Other parameters, and the same buffers."""
    average = copy.deepcopy(net)
    for parameter in average.parameters():
        parameter.data *= 0.5
    return average


@pytest.mark.parametrize(
    ("save", "label"),
    [
        (lambda net: net.state_dict(), "'ema'"),
        (lambda net: net, "'ema'"),
        (lambda net: dict(net.named_parameters()), "'ema'"),
        (lambda net: {"decay": 0.9, "shadow_params": list(net.parameters())}, "'ema/shadow_params'"),
        (lambda net: argparse.Namespace(module=net), "'ema/module'"),
    ],
)
def test_the_trainers_own_set_is_used_and_an_average_beside_it_is_named(save, label):
    net = small_net(seed=1)
    saved = {"state_dict": wrapped(net, "net").state_dict(), "ema": save(averaged(net))}
    assert_is(run(saved), net)
    (note,) = load_weights(small_net(), read_weights(Path("last.ckpt")), None)
    assert label in note and "'state_dict/net.' is used" in note
    assert_is(run(saved, key="ema"), averaged(net))
    assert not load_weights(small_net(), read_weights(Path("last.ckpt")), "state_dict")


@pytest.mark.parametrize(
    ("save", "keys"),
    [
        (lambda a, b: {"net": a.state_dict(), "net_ema": b.state_dict()}, ("net", "net_ema")),
        (
            lambda a, b: {"state_dict": nn.ModuleDict({"net": a, "ema": b}).state_dict()},
            ("state_dict/net.", "ema"),
        ),
        (lambda a, b: {"net": a.state_dict(), "swa": AveragedModel(b).state_dict()}, ("net", "swa")),
        (lambda a, b: a.state_dict() | wrapped(b, "ema").state_dict(), ("/", "ema.")),
        (lambda a, b: [a.state_dict(), b.state_dict()], ("0", "1")),
    ],
)
def test_of_two_sets_that_fit_the_user_chooses(save, keys):
    nets = small_net(seed=1), small_net(seed=2)
    with pytest.raises(InputError, match=r"2 sets that fit.*--weights-key") as refusal:
        run(save(*nets))
    for key, net in zip(keys, nets, strict=True):
        assert key in str(refusal.value)
        assert_is(run(save(*nets), key=key), net)
    with pytest.raises(InputError, match=r"no set 'teacher'.*those that fit"):
        run(save(*nets), key="teacher")


def test_the_command_line_chooses_too():
    Path("net.py").write_text("import torch\nbuild = lambda: torch.nn.Conv2d(1, 1, 1, bias=False)")
    torch.save({name: {"weight": torch.full((1, 1, 1, 1), len(name))} for name in ("model", "ema")}, "w.pt")
    np.save("ones.npy", np.ones((4, 4)))
    command = "infer ones.npy --model net.py:build --weights w.pt --weights-key ema -o out.npy --devices cpu"
    assert main(command.split()) == 0 and (np.load("out.npy") == 3).all()


def test_there_is_no_choice_where_the_other_set_is_equal_or_does_not_fit():
    trained = small_net(seed=1)
    others = {"copy": small_net(seed=1).state_dict(), "teacher": small_net(channels=2).state_dict()}
    assert_is(run(others | {"net": trained.state_dict()}), trained)


def test_a_part_of_a_larger_network_is_not_taken_for_the_whole():
    with pytest.raises(InputError, match="one layer of a larger network"):
        run(small_net().state_dict(), small_net()[0])
    assert_is(run(small_net(seed=1).state_dict(), small_net()[0], key="0"), small_net(seed=1)[0])
    with pytest.raises(InputError, match=r"4\.weight is not in the model"):
        run(small_net().state_dict(), small_net()[:2])


def test_safetensors_keeps_one_name_of_tied_weights():
    def build(seed):
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Conv3d(1, 1, 3), nn.ConvTranspose3d(1, 1, 3))
        net[1].weight = net[0].weight
        return net

    save_model(build(1), "tied.safetensors")
    assert_is(loaded(Model(build(0), weights="tied.safetensors"), VALUES), build(1))
