import pytest

import gpujobs
from tests.comm.transports import HOST, REAL, SIMULATED, MpiRanks
from tests.gpus import need_gpus


@pytest.fixture(params=[*HOST, *SIMULATED, *(pytest.param(name, marks=pytest.mark.gpu) for name in REAL)])
def setup(request):
    chosen = (HOST | SIMULATED | REAL)[request.param]
    if chosen.gpus == "real":
        pytest.importorskip("cupy")
        need_gpus(max(chosen.devices) + 1)
    return chosen


@pytest.fixture(scope="session")
def _mpi_ranks():
    """The running MPI jobs by setup. Starting one takes a new interpreter for each rank."""
    yield (running := {})
    for code, errors in [ranks.close() for ranks in running.values()]:
        assert code == 0, errors


@pytest.fixture
def launch(setup, _mpi_ranks, request):
    """`launch(f, *args)` on the ranks of `setup`."""

    def launch(f, *args, devices=setup.devices):
        if setup.gpus == "simulated":
            request.getfixturevalue("simulated_gpus")
        if not setup.mpi:
            return gpujobs.launch(f, devices, args)
        if id(setup) not in _mpi_ranks or _mpi_ranks[id(setup)].process.poll() is not None:
            _mpi_ranks[id(setup)] = MpiRanks(len(setup.devices))
        return _mpi_ranks[id(setup)].launch(f, devices, args)

    return launch
