"""What only MPI has: ranks that a launcher started, and which take their devices themselves."""

import threading
from contextlib import closing

import pytest

from gpujobs.comm.mpi_device import check_launcher, node_entries
from gpujobs.errors import DeviceError
from tests.comm.transports import MpiRanks


def test_each_rank_takes_the_gpu_of_its_number_on_the_node(simulated_gpus):
    def gpu(comm):
        from cupy import _devices

        return comm.device.is_gpu and _devices.visible()

    with closing(MpiRanks(2)) as ranks:
        assert ranks.launch(gpu) == [[0], [1]]
    assert ranks.process.returncode == 0


@pytest.mark.parametrize("setup", ["mpi"], indirect=True)
def test_a_device_list_that_does_not_fit_is_refused_on_every_rank(launch):
    with pytest.raises(DeviceError, match="has 2 entries, but MPI started 3"):
        launch(print, devices=["cpu"] * 2)


def test_a_failure_aborts_ranks_that_never_come_to_a_collective():
    def fail_while_another_computes(comm):
        from gpujobs.comm import mpi

        mpi.GRACE = 0.1
        if comm.rank:
            raise KeyError("lost")
        threading.Event().wait()

    ranks = MpiRanks(2)
    with pytest.raises(EOFError):
        ranks.launch(fail_while_another_computes, ["cpu"] * 2)
    code, errors = ranks.close()
    assert code != 0
    assert "in fail_while_another_computes" in errors
    assert "rank 1 failed: KeyError: 'lost'" in errors


@pytest.mark.parametrize(
    ("given", "ranks", "gpus", "expected"),
    [(None, 2, 4, [0, 1]), (None, 3, 1, [0, 0, 0]), (None, 2, 0, [0, 1]), ([3, 3], 2, 4, [3, 3])],
)
def test_a_node_s_devices(given, ranks, gpus, expected):
    assert node_entries(given, ranks, gpus, "node") == expected


def test_more_ranks_than_gpus_are_refused():
    with pytest.raises(DeviceError, match="3 ranks on node, which has 2 GPUs"):
        node_entries(None, 3, 2, "node")


def test_a_launcher_of_another_mpi_library_is_noticed(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    check_launcher(4)
    with pytest.raises(DeviceError, match="4 ranks were started"):
        check_launcher(1)
