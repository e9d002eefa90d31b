import os
import signal

import pytest

from gpujobs.devices.gpus import visible_gpus
from tests.dask_cluster import DaskCluster

pytest_plugins = ["tests.gpus"]


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every process that a test sends it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if not visible_gpus():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU is visible"))


@pytest.fixture(autouse=True)
def own_folder_and_devices(request, tmp_path, monkeypatch):
    """Each test runs in its own folder, and sees the machine's GPUs only if it is marked `gpu`."""
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def _dask_processes(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster


@pytest.fixture
def dask_cluster(_dask_processes):
    """A `DaskCluster` with two workers. A test may kill and add workers; the next finds two again."""
    _dask_processes.reset(2)
    return _dask_processes
