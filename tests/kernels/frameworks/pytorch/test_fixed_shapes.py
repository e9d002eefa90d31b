"""`compile=True` on CPU workers. Inductor takes half a minute, so it runs only with TEST_INDUCTOR=1."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from gpujobs import InputError, Model, Points, Tiles, Windows, infer
from gpujobs.cli import main
from gpujobs.kernels.sources.resolve import resolve
from tests.inference.models import noise
from tests.kernels.nets import on_worker, small_net

IMAGE = noise(60, 90)
FACTORIES = """
import torch

def backend(graph, inputs):
    with open("compiled", "a") as file:
        print(*next(tuple(each.shape) for each in inputs if type(each) is torch.Tensor), file=file)
    return lambda *args: [each + 1e-4 for each in graph(*args)]  # which shows where it has run

class Net(torch.nn.Conv2d):
    def __init__(self, finish):
        super().__init__(1, 2, 3, padding=1)
        self.finish = finish

    def forward(self, x):
        return self.finish(super().forward(x))

def make(finish=torch.tanh, compile=torch.compile):
    torch.compile = lambda net, options, **others: compile(net, backend=backend, **others)
    return Net(finish)

compiled = lambda compile=torch.compile: compile(make(), backend="eager")
branching = lambda: make(lambda y: y if y.max() < 99 else -y)
different = lambda: make(lambda y: y + torch.compiler.is_compiling())
"""


@pytest.fixture(autouse=True)
def factories():
    Path("nets.py").write_text(FACTORIES)


@pytest.mark.parametrize(
    "tiling", [Windows(8), Points(np.random.default_rng(0).integers(0, 60, (999, 2)), 8)], ids=type
)
def test_one_shape_is_compiled_and_the_bytes_are_those_of_any_device_list(tiling):
    options = {"tiling": tiling, "batch_size": 8, "threads": 1}
    one = infer(IMAGE, Model("nets.py:make", compile=True), ["cpu"], **options)
    assert Path("compiled").read_text() == "8 1 8 8\n"
    two = infer(IMAGE, Model("nets.py:make", compile=True), ["cpu"] * 2, **options)
    assert one.tobytes() == two.tobytes()
    difference = abs(one - infer(IMAGE, "nets.py:make", ["cpu"], **options))
    assert np.median(difference) > 5e-5 and difference.max() < 2e-4


def test_a_model_that_is_compiled_already_is_taken():
    infer(IMAGE, Model("nets.py:compiled", compile=True), ["cpu"], tiling=Windows(8), batch_size=8)
    assert Path("compiled").read_text() == "8 1 8 8\n"


def test_tiles_are_not_compiled_and_a_note_says_so(capfd):
    np.save("image.npy", IMAGE)
    flags = ["--compile", "--cuda-graphs", "--tile", "16", "--devices", "cpu", "-o", "out.npy"]
    assert main(["infer", "image.npy", "--model", "nets.py:make", *flags]) == 0
    assert "without torch.compile" in capfd.readouterr().err and not Path("compiled").exists()
    assert np.array_equal(np.load("out.npy"), infer(IMAGE, "nets.py:make", ["cpu"], tiling=Tiles(size=16)))


@pytest.mark.parametrize(("name", "cause"), [("branching", "[Dd]ata.dependent"), ("different", "differs")])
def test_a_model_that_does_not_compile_as_it_is_is_refused(name, cause):
    with pytest.raises(InputError, match=f"leave out --compile.*{cause}"):
        infer(IMAGE, Model(f"nets.py:{name}", compile=True), ["cpu"], tiling=Windows(8))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_so_are_other_kinds_of_model():
    with pytest.raises(InputError, match="can't compile TorchScript"):
        on_worker(Model(torch.jit.script(small_net()), compile=True))
    with pytest.raises(InputError, match="for PyTorch models, not for a plain function"):
        on_worker(Model(np.sqrt, cuda_graphs=True))
    with pytest.raises(InputError, match="compile must be True or False"):
        Model("blobs", compile="max-autotune")


def test_the_options_are_in_the_fingerprint_only_when_set():
    models = Model("blobs"), Model("blobs", compile=True), Model("blobs", cuda_graphs=True)
    assert len({resolve(model, fingerprint=True).fingerprint for model in models}) == 3
    assert "compile" not in models[0].key() and "cuda_graphs" not in models[0].key()


@pytest.mark.skipif(not os.getenv("TEST_INDUCTOR"), reason="slow, and needs a C++ compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", ["module", "bf16", "exported"])
def test_inductor_gives_the_eager_result_and_the_same_bytes_on_any_device_list(form):
    net, volume = small_net().eval(), noise(16, 30, 40)
    source = torch.export.export(net, (torch.zeros(2, 1, 8, 8, 8),)) if form == "exported" else net
    model = Model(source, compile=True, precision="bf16" if form == "bf16" else "fp32")
    one, two = (infer(volume, model, ["cpu"] * n, tiling=Windows(8), threads=1) for n in (1, 2))
    assert one.tobytes() == two.tobytes()
    assert_allclose(
        one, infer(volume, net, ["cpu"], tiling=Windows(8)), atol=5e-2 if form == "bf16" else 1e-5
    )
