"""Dask workers on hosts of their own. Only `make test-hosts` collects these."""

import os
import shutil
import subprocess

import pytest

from tests.hosts.network import UNSHARE, Network

collect_ignore_glob = [] if os.getenv("GPUJOBS_TEST_HOSTS") else ["*"]
_TRIAL = "mount -t tmpfs own /tmp && ip link add name a0 type veth && ip link add name b0 type bridge"


@pytest.fixture(scope="session")
def _network(tmp_path_factory):
    pytest.importorskip("distributed")
    if missing := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
        pytest.skip(f"there is no {missing[0]}")
    if (trial := subprocess.run([*UNSHARE, "sh", "-c", _TRIAL], capture_output=True, text=True)).returncode:
        pytest.skip(f"this machine allows no namespaces with a network: {trial.stderr.strip()}")
    with Network(tmp_path_factory.mktemp("shared")) as network:
        network.open()
        yield network


@pytest.fixture
def network(_network, tmp_path, monkeypatch):
    """The test runs in a folder that all hosts share."""
    (folder := _network.shared / tmp_path.name).mkdir()
    monkeypatch.chdir(folder)
    return _network
