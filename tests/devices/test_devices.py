import os
import pickle
import subprocess
import sys

import numpy as np
import pynvml
import pytest

from gpujobs import Device, InputError, current_device, devices
from gpujobs.cli import main
from gpujobs.devices import place
from gpujobs.devices.limits import usable_cores
from tests.fake_nvml import FakeGpu, install


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(devices.limits, "CGROUP_ROOT", tmp_path)
    for name in ("OMP_NUM_THREADS", "GPUJOBS_CORES", "GPUJOBS_REQUIRE_GPU"):
        monkeypatch.delenv(name, raising=False)


def gpus(placements):
    return [placement.gpu for placement in placements]


@pytest.mark.parametrize(
    ("mask", "device_list", "expected"),
    [
        ("4,6,7", [1, 2], ["6", "7"]),
        ("4, 6,7", None, ["4", "6", "7"]),
        ("4,6,7", "2,2 CPU", ["7", "7", ""]),
        ("4,-1,7", None, ["4"]),
        ("GPU-8932f937,MIG-41b3359c", np.arange(2), ["GPU-8932f937", "MIG-41b3359c"]),
        (None, 5, ["GPU-5"]),
    ],
)
def test_entries_index_the_visible_gpus_whose_ids_pass_unchanged(
    monkeypatch, capsys, mask, device_list, expected
):
    install(monkeypatch, [FakeGpu()] * 8, mask)
    assert gpus(place(device_list)) == expected
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("mask", ["", "-1", "NoDevFiles"])
def test_masks_that_hide_every_gpu_give_cpu_workers_and_one_line(monkeypatch, capsys, mask):
    install(monkeypatch, [FakeGpu()] * 2, mask)
    assert [(each.device, each.device.id, each.gpu) for each in place([1, 3])] == [
        ("cpu", 1, ""),
        ("cpu", 3, ""),
    ]
    assert capsys.readouterr().err == "gpujobs: no GPU is visible; using 2 CPU workers\n"
    assert len(place(None)) == len(place("free")) == 8
    monkeypatch.setenv("GPUJOBS_REQUIRE_GPU", "1")
    with pytest.raises(InputError, match="required"):
        place([1])


@pytest.mark.parametrize(
    ("device_list", "options", "words"),
    [
        ([3], {}, "visible ones are 0 1 2 .*4,6,7"),
        ([], {}, "empty"),
        ([-1], {}, "not a device"),
        ([1.5], {}, "not a device"),
        ([0], {"threads": 0}, "threads"),
        ([0], {"per_device": 10**12}, "too many"),
        ([0, 0], {"gpus_per_job": 2}, "different GPUs"),
        ([0, "cpu"], {"gpus_per_job": 2}, "different GPUs"),
        ("free", {"gpus_per_job": 4}, "needs 4 GPUs"),
        ("free:0", {}, "free:2 alone"),
        (["free", 1], {}, "free:2 alone"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(monkeypatch, device_list, options, words):
    install(monkeypatch, [FakeGpu()] * 8, "4,6,7")
    with pytest.raises(InputError, match=words):
        place(device_list, **options)


def test_the_devices_command_lists_gpus_or_the_fallback(monkeypatch, capsys):
    assert main(["devices"]) == 0
    assert "No GPU is visible" in capsys.readouterr().out
    install(monkeypatch, [FakeGpu(), FakeGpu(used=9 * 10**9, load=75, processes=[1])], "1,MIG-x")
    assert main(["devices"]) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert rows[1:3] == ["0 Fake H100 9 GB of 80 GB 75% 1 in use GPU-1", "1 ? ? ? ? in use MIG-x"]


def test_threads_are_shared_evenly_unless_the_user_says_otherwise(monkeypatch):
    assert [place(["cpu"] * count)[0].threads for count in (1, 3, 20)] == [8, 2, 1]
    assert place(["cpu"], per_device=4)[0].threads == 2
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert (place(["cpu"] * 4)[0].threads, place(["cpu"], threads=3)[0].threads) == (5, 3)


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_a_cgroup_quota_limits_the_cores(monkeypatch, tmp_path, own, files, expected):
    for name, text in {**files, "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(devices.limits, "OWN_CGROUPS", tmp_path / "own")
    assert usable_cores() == place(["cpu"])[0].threads == expected


def test_a_device_is_the_text_that_frameworks_take():
    gpu, cpu = pickle.loads(pickle.dumps([Device(3, is_gpu=True), Device()]))
    assert (gpu, gpu.id, gpu.is_gpu, int(gpu)) == ("cuda:0", 3, True, 0)
    assert (cpu, cpu.xp, int(cpu)) == ("cpu", np, -1)
    with pytest.raises(InputError, match="outside"):
        current_device()


def test_importing_the_package_and_the_pool_loads_no_array_library():
    script = "import gpujobs, sys; gpujobs.task_parallel, gpujobs.DevicePool; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "torch", "cupy", "chainer", "pynvml", "distributed"} & set(loaded)


def test_a_gpu_that_the_driver_has_lost_is_named_once_and_the_others_are_used(monkeypatch, capsys):
    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return index

    install(monkeypatch, [FakeGpu()] * 3)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    assert gpus(place(None)) == ["GPU-0", "GPU-2"] and main(["devices"]) == 0
    assert capsys.readouterr().err.count("GPU 1 is left out") == 1
