import os

import pytest

from gpujobs.devices import visible_cards


def pytest_collection_modifyitems(items):
    if not visible_cards():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU is visible"))


@pytest.fixture(autouse=True)
def own_folder_and_devices(request, tmp_path, monkeypatch):
    """Each test runs in its own folder, and sees the machine's cards only if it is marked `gpu`."""
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
