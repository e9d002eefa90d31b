import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from joblib import Parallel, delayed, parallel_config

from gpujobs.devices.claims import read_claims
from tests.support import gone, wait_until


def gpu_after_meeting(count):
    Path(f"on-{os.getpid()}").touch()
    wait_until(lambda: len([*Path().glob("on-*")]) >= count)
    return os.environ["CUDA_VISIBLE_DEVICES"][-1]


@pytest.mark.parametrize("imports", ["gpujobs, joblib", "joblib, gpujobs"])
def test_importing_gpujobs_registers_it(imports):
    work = "joblib.Parallel(backend='gpujobs')(joblib.delayed(gpujobs.current_device)() for _ in 'ab')"
    script = f"import {imports}; assert {work} == ['cpu', 'cpu']"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "0123"),
        ({"n_jobs": 2}, "01"),
        ({"device_list": [3]}, "3"),
        ({"device_list": "free", "n_jobs": -2}, "012"),
    ],
)
def test_each_worker_has_its_own_gpu(simulated_gpus, options, expected):
    with parallel_config(backend="gpujobs", **options):
        found = Parallel()(delayed(gpu_after_meeting)(len(expected)) for _ in range(20))
    assert set(found) == set(expected) and not read_claims()


def test_a_search_gives_what_it_gives_alone():
    from sklearn.datasets import make_classification
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    def scores():
        search = GridSearchCV(LogisticRegression(), {"C": [0.001, 0.1, 10]}, cv=3)
        return search.fit(*make_classification(random_state=0)).cv_results_["mean_test_score"]

    with parallel_config(backend="gpujobs", device_list=["cpu", "cpu"]):
        found = scores()
    np.testing.assert_array_equal(found, scores())


def test_an_error_keeps_its_type_and_stops_the_other_tasks():
    def task(fails):
        Path(f"both-{os.getpid()}").touch()
        wait_until(lambda: fails and len([*Path().glob("both-*")]) == 2)
        raise KeyError("x")

    with Parallel(backend="gpujobs", device_list=["cpu", "cpu"], return_as="generator") as parallel:
        with pytest.raises(KeyError):
            list(parallel(delayed(task)(fails) for fails in (True, False)))
        assert all(gone(int(path.name[5:])) for path in Path().glob("both-*"))
        assert list(parallel(delayed(abs)(-n) for n in range(50))) == list(range(50))


def test_every_task_has_the_callers_settings():
    with np.errstate(divide="raise"):
        found = Parallel(backend="gpujobs")(delayed(np.geterr)() for _ in range(30))
    assert {each["divide"] for each in found} == {"raise"}
