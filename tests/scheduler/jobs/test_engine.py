import os
import signal
import time
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import pytest

import gpujobs
from gpujobs.scheduler.jobs.engine import open_engine
from gpujobs.scheduler.shared_memory import Segment
from tests.support import wait_until


@pytest.fixture(scope="module")
def engine():
    with open_engine(["cpu", "cpu"], threads=1) as engine:
        yield engine


def test_a_unit_tells_its_value_worker_and_times(engine):
    before = time.time()
    done = engine.submit_unit(lambda a, b: (a + b, gpujobs.current_device()), 1, 2).result()
    assert done.value == (3, "cpu")
    assert done.worker in [worker.label for worker in engine.workers]
    assert before <= done.start <= done.end <= time.time()


def test_a_unit_may_hold_a_segment_or_a_large_array(engine):
    def total(segment, array):
        segment.array(1, "f8")[0] = array.sum()
        return array[::2]

    segment, array = Segment(8), np.arange(1e6)
    half = engine.submit_unit(total, segment, array).result().value
    assert segment.array(1, "f8")[0] == array.sum()
    assert half.flags.writeable and np.array_equal(half, array[::2])


def test_a_failure_has_its_bare_reason_and_cause(engine):
    error = engine.submit_unit(lambda: 1 / 0).exception()
    assert error.reason == "ZeroDivisionError: division by zero"
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert "1 / 0" in error.traceback and error.device.endswith("(cpu)")


def test_a_unit_whose_worker_dies_runs_three_times(engine, tmp_path):
    def die(path):
        with open(path, "a") as file:
            file.write("x")
        os.kill(os.getpid(), signal.SIGKILL)

    assert "SIGKILL" in engine.submit_unit(die, tmp_path / "runs").exception().reason
    assert (tmp_path / "runs").read_text() == "xxx"


def test_leaving_with_an_exception_ends_busy_workers_and_settles_every_future():
    with pytest.raises(KeyError), open_engine(["cpu"]) as engine:
        futures = [engine.submit_unit(lambda: (Path("busy").touch(), time.sleep(1000))) for _ in range(3)]
        wait_until(Path("busy").exists)
        raise KeyError
    assert not wait(futures, timeout=0).not_done
    assert [future.cancelled() for future in futures] == [False, True, True]
