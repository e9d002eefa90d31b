import pytest

from tests.comm.transports import HOST, REAL, SIMULATED
from tests.gpus import need_cards


@pytest.fixture(params=[*HOST, *SIMULATED, *(pytest.param(name, marks=pytest.mark.gpu) for name in REAL)])
def transport(request):
    chosen = (HOST | SIMULATED | REAL)[request.param]
    if chosen.cards == "simulated":
        request.getfixturevalue("simulated_cards")
    elif chosen.cards:
        need_cards(max(chosen.devices) + 1)
    return chosen
