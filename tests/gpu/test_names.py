"""Code for a GPU names only what the installed libraries have, and so does their stand-in."""

import inspect
import re
from importlib import import_module

import pytest

from gpujobs.comm.nccl import SUMMED_TYPES
from gpujobs.comm.transport import UFUNCS
from tests.gpu.uses import LIBRARIES, Uses, parameters
from tests.support import ROOT

SOURCES = {str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / "gpujobs").rglob("*.py")}
_FOR_A_GPU = re.compile("|".join([r"xp\b", "nccl", *LIBRARIES]))


@pytest.fixture(scope="module")
def real():
    """CuPy's modules by name, fetched before the stand-in takes their place."""
    for library in LIBRARIES:
        pytest.importorskip(library)
    names = (
        "cupy",
        "cupyx",
        "cupy.cuda",
        "cupy.cuda.runtime",
        "cupy.cuda.nccl",
        "cupy.cuda.memory",
        "pynvml",
    )
    return {name: import_module(name) for name in names}


def test_every_name_and_keyword_that_the_package_uses_exists(real, monkeypatch):
    dist = import_module("torch.distributed")
    if not dist.is_nccl_available():  # a build for CPUs has only the group with the same base
        monkeypatch.setattr(dist, "ProcessGroupNCCL", dist.ProcessGroupGloo, raising=False)
    uses = {path: Uses(source) for path, source in SOURCES.items() if _FOR_A_GPU.search(source)}
    assert {path: sorted(found.problems) for path, found in uses.items() if found.problems} == {}
    checked = {name.rpartition(".")[2] for found in uses.values() for name in found.names}
    assert {
        "allReduce",
        "groupStart",
        "memcpyAsync",
        "gaussian_laplace",
        "empty_cache",
        "bind_input",
    } <= checked


@pytest.mark.parametrize(
    "source",
    [
        "self.xp.errstate()",
        "device.xp.cuda.Stream(nonblocking=True)",
        "xp.maximum(a, b, where=c)",
        "runtime = _cupy().cuda.runtime\nruntime.hostRegister(a, b, c, d)",
        "self._ring = self._nccl.NcclCommunicator(a, b, c)\nself._ring.allreduce()",
        "with cupy.cuda.Device(0) as gpu: gpu.sync()",
        "cupy.cuda.get_current_stream().wait()",
        "from cupyx.scipy import ndimage\nndimage.gaussian_laplacian(a)",
        "import torch\ntorch.cuda.empty_caches()",
    ],
)
def test_a_wrong_name_or_keyword_is_found(real, source):
    assert len(Uses(source).problems) == 1


def test_the_names_that_are_looked_up_at_run_time_exist(real):
    assert all(isinstance(getattr(real["cupy"], name), real["cupy"].ufunc) for name in UFUNCS.values())
    assert real["cupy.cuda.nccl"].available
    assert all(hasattr(real["cupy.cuda.nccl"], name) for name in SUMMED_TYPES.values())
    used = {name for source in SOURCES.values() for name in re.findall(r"\.(nvml[A-Z]\w+)", source)}
    assert used
    assert used <= set(dir(real["pynvml"]))


def _own_members(owner):
    for name, value in vars(owner).items():
        home = getattr(value, "__module__", None) or "cupy"
        if not (name.startswith("_") or inspect.ismodule(value)) and home.startswith(
            ("cuda_on_host", "cupy", "pynvml")
        ):
            yield name, value


def _surplus(ours, theirs):
    for name, value in _own_members(ours):
        if not hasattr(theirs, name):
            yield name
        elif isinstance(value, int):
            yield from [f"the value of {name}"] * (value != getattr(theirs, name))
        elif inspect.isclass(value) and inspect.isclass(getattr(theirs, name)):
            yield from _surplus(value, getattr(theirs, name))
        elif inspect.isfunction(value) and (allowed := parameters(getattr(theirs, name))) is not None:
            keywords = [
                p.name for p in inspect.signature(value).parameters.values() if p.default is not p.empty
            ]
            yield from (f"{name}({keyword}=)" for keyword in keywords if keyword not in allowed)


def test_the_stand_in_offers_nothing_that_the_real_libraries_lack(real, simulated_gpus):
    assert {name: list(_surplus(import_module(name), module)) for name, module in real.items()} == {
        name: [] for name in real
    }
