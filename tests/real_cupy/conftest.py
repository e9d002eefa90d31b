"""The package's GPU paths on the real CuPy, over `site/stub_driver`. Only `make test-cupy` collects these."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("stub_driver") else ["*"]


@pytest.fixture(autouse=True)
def two_gpus(own_folder_and_devices, gpu_counts, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
