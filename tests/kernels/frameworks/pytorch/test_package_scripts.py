"""What a package calls TorchScript runs no code and touches no file, unless it is trusted."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from gpujobs import InputError, Model, infer
from gpujobs.kernels.frameworks.pytorch.package_scripts import read_script
from tests.bioimageio_packages import write_package
from tests.monai_bundles import write_bundle

pytestmark = pytest.mark.filterwarnings("ignore")


class Saving(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.path = str(Path("ran").absolute())

    def forward(self, x):
        torch.save(x, self.path)
        return torch.cat([x, -x], 1)


class Mapping(torch.nn.Module):
    def forward(self, x):
        return torch.from_file("ran", True, 1) * x


class Doubling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.save = 2

    def forward(self, x):
        return self.save * x


class Opening:
    def __reduce__(self):
        return open, (str(Path("ran").absolute()), "w")


def exported_with_a_pickle():
    clean, changed, pickled = io.BytesIO(), io.BytesIO(), io.BytesIO()
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), clean)
    torch.save(Opening(), pickled)
    with zipfile.ZipFile(clean) as source, zipfile.ZipFile(changed, "w") as target:
        for name in source.namelist():
            target.writestr(name, pickled.getvalue() if "sample_inputs" in name else source.read(name))
    return changed.getvalue()


def scripted(net):
    return torch.jit.script(net).save_to_buffer()


def as_bytecode():
    torch.jit.save_jit_module_to_flatbuffer(torch.jit.script(Doubling()), file := io.BytesIO())
    return file.getvalue() + scripted(Doubling())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (exported_with_a_pickle, "is no TorchScript"),
        (as_bytecode, "is no TorchScript"),
        (lambda: scripted(torch.nn.Sequential(Saving())), "calls save"),
        (lambda: scripted(Mapping()), "calls from_file"),
    ],
)
def test_more_than_a_network_is_refused(content, message):
    with pytest.raises(InputError, match=f"{message}.*--trust-code"):
        read_script(Path("weights.pt"), io.BytesIO(content()), trust_code=False)
    assert not Path("ran").exists()


def test_an_attribute_may_have_an_operations_name():
    net = read_script(Path("weights.pt"), io.BytesIO(scripted(Doubling())), trust_code=False)
    assert net(torch.ones(1)) == 2


@pytest.mark.parametrize("kind", ["bioimageio", "bundle"])
def test_both_kinds_of_package_need_trust_for_it(kind):
    if kind == "bundle":
        package = write_bundle(before=[], after=[], network="$torch.jit.load('weights.pt')", initialize=[])
    else:
        package = write_package(axes="bczyx", halo=0)
    (package / "weights.pt").write_bytes(scripted(Saving()))
    values = np.random.default_rng(0).random((16, 16, 16), "f4")
    with pytest.raises(InputError, match="calls save"):
        infer(values, package, ["cpu"])
    assert not Path("ran").exists()
    assert np.array_equal(infer(values, Model(package, trust_code=True), ["cpu"]), [values, -values])
