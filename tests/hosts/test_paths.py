"""Paths that are a host's own."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from gpujobs import InputError, map_batches, task_parallel
from tests.hosts.network import SCHEDULER
from tests.hosts.test_results import noise, widen


@pytest.fixture
def own(network, tmp_path):
    """A folder in the caller's /tmp, as the caller names it."""
    network.caller.path(path := f"/tmp/own-{tmp_path.name}").mkdir()
    for folder in (Path(), network.caller.path(path)):
        np.save(folder / "v.npy", noise(20, 20, 20))
        zarr.save_array(folder / "v.zarr", noise(20, 20, 20))
    Path("net.py").write_text("import torch\nbuild = torch.nn.Identity\n")
    return path


def copy_to_workers(network, own):
    """With the same names, sizes and times, as `rsync -a` or an image leaves them."""
    for host in network.hosts:
        shutil.copytree(network.caller.path(own), host.path(own))


CASES = {
    "input": ("infer {}/v.npy -o r.npy", "v.npy"),
    "store": ("infer {}/v.zarr -o r.npy", "v.zarr"),
    "result": ("infer v.npy -o {}/r.zarr", ""),
    "results": ("infer v.npy w.npy -o {}/all/", "all"),
    "run": ("infer v.npy -o r.npy --log-dir {}", ""),
    "objects": ("objects {}/v.npy --threshold 0.5 -o r.npy", "v.npy"),
    "labels": ("objects v.npy --threshold 0.5 -o {}/r.zarr", ""),
    "rows": ("map {}/v.npy --model net.py:build -o r.npy", "v.npy"),
    "model": ("map v.npy --model {}/net.py:build -o r.npy", "net.py"),
    "factory": ("infer v.npy --model {}/net.py:build -o r.npy", "net.py"),
    "commands": ("run --log-dir {} -- touch r.npy", ""),
}


@pytest.mark.parametrize("has_namesake", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_path_that_is_not_the_callers_is_refused_before_any_work(network, own, case, has_namesake):
    words, name = CASES[case]
    shutil.copy("v.npy", "w.npy")
    shutil.copy("net.py", network.caller.path(own))
    if has_namesake:
        network.caller.path(f"{own}/all").mkdir()
        copy_to_workers(network, own)
        for host in network.hosts:
            np.save(host.path(own) / "v.npy", 1 - noise(20, 20, 20))
            (host.path(own) / "net.py").write_text("import torch\nbuild = torch.nn.ReLU\n")
    code, said = network.caller.gpujobs(*words.format(own).split())
    assert code == 2 and "use a file system that all workers share" in said, said
    assert f"has another {own}" in said or f"can't see {own}" in said
    assert f"{own}/{name}".rstrip("/") in said
    assert not [
        *Path().glob("r.*"),
        *network.caller.path(own).glob("r.*"),
        *network.caller.path(own).glob("all/*"),
    ]
    assert not [*network.caller.path(own).glob(".*")]


def test_a_true_copy_of_an_input_file_will_do(network, own):
    copy_to_workers(network, own)
    found = network.caller.call(lambda: map_batches(np.negative, f"{own}/v.npy", cluster=SCHEDULER))
    assert_array_equal(found, -noise(20, 20, 20))


def test_rows_that_are_files_in_another_folder_of_that_name_are_refused(network, own):
    def sizes():
        with pytest.raises(InputError) as caught:
            map_batches(lambda paths: [*map(os.path.getsize, paths)], f"{own}/v.zarr", cluster=SCHEDULER)
        return str(caught.value)

    copy_to_workers(network, own)
    assert f"has another {own}/v.zarr" in network.caller.call(sizes)


@pytest.mark.parametrize("run_dir", [None, "run"])
def test_rows_reach_a_result_that_only_the_caller_sees(network, own, run_dir):
    copy_to_workers(network, own)
    options = {"out": f"{own}/r.npy", "run_dir": run_dir, "cluster": SCHEDULER}
    found = network.caller.call(lambda: np.array(map_batches(widen, noise(999, 4), **options)))
    assert_array_equal(found, widen(noise(999, 4)))


@pytest.mark.parametrize(("has_namesake", "words"), [(False, "can't see"), (True, "has another")])
def test_jobs_hear_that_their_directory_is_another(network, own, capfd, has_namesake, words):
    if has_namesake:
        copy_to_workers(network, own)
    assert network.caller.call(lambda: task_parallel(abs, [-1], cluster=SCHEDULER), cwd=own) == [1]
    said = capfd.readouterr().err
    assert f"{words} {own}" in said and said.count("relative paths mean its own files") == 1


def test_a_host_that_lacks_the_input_is_left_out(network, own):
    shutil.copytree(network.caller.path(own), network.hosts[0].path(own))
    code, said = network.caller.gpujobs("objects", f"{own}/v.npy", "--threshold", "2", "-o", "r.npy")
    assert code == 0 and said.count("it is left out") == 2 and not np.load("r.npy").any()
