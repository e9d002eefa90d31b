import os
import signal
import sys

import pytest

from gpujobs.devices.gpus import visible_gpus
from gpujobs.scheduler.workers import forkserver
from tests.dask_cluster import DaskCluster
from tests.support import ROOT

pytest_plugins = ["tests.gpus"]

# What the workers of many tests import, if only because a test's own function lives in its module.
_WARM_IMPORTS = {
    "scheduler/jobs": ("pytest", "psutil", "numpy.random"),
    "inference": ("pytest", "psutil", "numpy.random", "scipy.ndimage"),
    "inference/test_command.py": ("nibabel", "scipy.spatial.transform", "zarr"),
    "inference/test_lazy_arrays.py": ("dask.array", "h5py", "zarr"),
    "storage/test_xarray.py": ("dask.array", "xarray", "zarr"),
    "inference/rows": ("pyarrow.parquet",),
    "cli/test_infer.py": ("scipy.ndimage", "h5py", "nibabel", "tifffile", "zarr"),
    "gpu": ("pytest", "psutil", "numpy.random", "scipy.ndimage"),
    "loaders/volumes": ("pytest", "h5py", "nibabel", "tifffile", "zarr"),
}


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every process that a test sends it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Tests run side by side on few cores, where an idle thread that spins takes the time of one that works.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_modifyitems(items):
    if not visible_gpus():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU is visible"))


@pytest.fixture(autouse=True)
def own_folder_and_devices(request, tmp_path, monkeypatch):
    """Each test runs in its own folder, and sees the machine's GPUs only if it is marked `gpu`."""
    monkeypatch.chdir(tmp_path)
    for name, folder in (("GPUJOBS_HOME", "home"), ("GPUJOBS_LOCKS", "locks")):
        monkeypatch.setenv(name, f"{tmp_path}-{folder}")
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if torch := sys.modules.get("torch"):
        # A predictor sets this for its worker, and some tests make one in this process.
        torch.backends.cudnn.deterministic = False
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(autouse=True)
def warm_imports(request, monkeypatch):
    """The forkserver imports these once, and not each worker. Commands in a new interpreter still do."""
    folder, fork = ROOT / "tests", forkserver._Server.fork
    wanted = [names for part, names in _WARM_IMPORTS.items() if request.path.is_relative_to(folder / part)]
    if wanted:
        monkeypatch.setattr(
            forkserver._Server, "fork", lambda server, fds, modules: fork(server, fds, sum(wanted, modules))
        )


@pytest.fixture(scope="session")
def _dask_processes(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster


@pytest.fixture
def dask_cluster(_dask_processes):
    """A `DaskCluster` with two workers. A test may kill and add workers; the next finds two again."""
    _dask_processes.reset(2)
    return _dask_processes
