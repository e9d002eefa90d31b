import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from gpujobs import InputError, infer
from gpujobs.inference import output_locks
from gpujobs.inference.output_locks import OutputLocks
from tests.inference.models import noise


@pytest.fixture(params=[True, False], ids=["one host", "shared"])
def file_system(request, monkeypatch):
    monkeypatch.setattr(output_locks, "on_one_host", lambda folder: request.param)


def test_a_name_has_one_holder_under_any_spelling_and_nothing_is_left(file_system):
    os.symlink("a.npy", "link.npy")
    with OutputLocks() as first, OutputLocks() as second:
        first.take(Path("a.npy"), Path("link.npy"))
        second.take(Path("b.npy"))
        with pytest.raises(InputError, match=r"another gpujobs run is writing .*a\.npy"):
            second.take(Path("link.npy"))
    with OutputLocks() as later:
        later.take(Path("a.npy"))
    assert os.listdir() == ["link.npy"]


def test_of_runs_that_start_together_one_wins(file_system):
    together = Barrier(3)

    def wins(_):
        with OutputLocks() as locks:
            together.wait()
            try:
                locks.take(Path("a.npy"))
            except InputError:
                return False
            finally:
                together.wait()
            return True

    with ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(wins, range(3))) == 1


@pytest.mark.parametrize(("held", "run_dir"), [("o.npy", None), ("o_b.npy", "run")])
def test_a_run_is_refused_while_any_of_its_results_is_being_written(held, run_dir):
    with OutputLocks() as other, pytest.raises(InputError, match=f"is writing .*{held}"):
        other.take(Path(held))
        infer(noise(9, 9), lambda x: {"a": x, "b": x}, ["cpu"], out="o.npy", run_dir=run_dir)
    assert set(os.listdir()) <= {run_dir}
