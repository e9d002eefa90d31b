import pytest

from tests.comm.transports import HOST, REAL, SIMULATED
from tests.gpus import need_gpus


@pytest.fixture(params=[*HOST, *SIMULATED, *(pytest.param(name, marks=pytest.mark.gpu) for name in REAL)])
def transport(request):
    chosen = (HOST | SIMULATED | REAL)[request.param]
    if chosen.gpus == "simulated":
        request.getfixturevalue("simulated_gpus")
    elif chosen.gpus:
        need_gpus(max(chosen.devices) + 1)
    return chosen
