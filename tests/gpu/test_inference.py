"""Inference's GPU path gives what CPU workers give."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpujobs import Device, InputError, JobError, Model, Points, Tiles, Windows, infer
from gpujobs.devices.gpus import visible_gpus
from gpujobs.kernels.device_arrays import GpuArrays
from gpujobs.scheduler.jobs.job_queue import RETIRE_AFTER
from tests.inference.test_geometry import saved, scan, use_order
from tests.support import wait_until

VOLUME = np.random.default_rng(0).integers(0, 1000, (21, 40, 37)).astype(">u2")
POSITIONS = np.random.default_rng(1).integers(0, VOLUME.shape, (300, 3))
MASK = np.random.default_rng(2).random(VOLUME.shape) < 0.5
MASK[:, :20] = False


def _three_classes(batch):
    """For NumPy and CuPy alike. It looks at its left neighbour, so tiles need a halo."""
    out = batch.repeat(3, axis=1)
    out[:, 1] = 1 - out[:, 1]
    out[:, 2, ..., 1:] = batch[:, 0, ..., :-1] * 0.75
    return out


def _centre_and_sum(batch):
    return batch[:, 0, 2, 2, 1:4] + batch.sum(axis=(1, 2, 3, 4))[:, None]


def _on_device(source=_three_classes, **options):
    return Model(source, on_device=True, **options)


CASES = {
    "blobs": ("blobs", {"tiling": Tiles(size=20)}),
    "gaussian windows": (_on_device(normalize="zscore", activation="softmax"), {"tiling": Windows(16)}),
    "labels within a mask": (
        _on_device(normalize=(100, 900), activation="argmax"),
        {"tiling": Windows(16, 0.25, "constant"), "mask": MASK},
    ),
    "padded slices, mirrored": (
        _on_device(tta=True),
        {"tiling": Windows((48, 24)), "roi": np.s_[3:9, :, 5:]},
    ),
    "probed tiles as integers": (_on_device(), {"tiling": Tiles(size=16), "dtype": "int16"}),
    "dense points": (_on_device(_centre_and_sum), {"tiling": Points(POSITIONS, 5)}),
    "sparse points": (
        _on_device(_centre_and_sum, activation="argmax"),
        {"tiling": Points(POSITIONS[:40], 5)},
    ),
    "several outputs": (_on_device(lambda x: {"a": x + 1, "b": x.repeat(2, 1)}), {"tiling": Windows(16)}),
    "a function of host arrays": (lambda x: np.sqrt(np.asarray(x)), {"tiling": Windows(16)}),
    "an ensemble on both sides": ([lambda x: np.asarray(x) * 2, "blobs"], {"tiling": Windows(24)}),
}


def _as_list(result):
    return list(result.values()) if isinstance(result, dict) else [result]


@pytest.mark.parametrize("case", CASES)
def test_a_gpu_gives_the_cpu_s_result(cupy, case):
    model, options = CASES[case]
    found, expected = (_as_list(infer(VOLUME, model, [device], **options)) for device in (0, "cpu"))
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max(), strict=True)


def test_the_bytes_do_not_depend_on_the_gpus(cupy):
    last = len(visible_gpus()) - 1
    one, three = (infer(VOLUME, _on_device(), each, tiling=Windows(12)) for each in ([0], [last, 0, last]))
    assert one.tobytes() == three.tobytes()


def _module(function):
    import torch

    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return Module()


def _three_tensor_classes(x):
    import torch

    return torch.cat([x, 1 - x, 0.75 * x.roll(1, -1)], 1)


TORCH_CASES = {
    "softmax": ({"normalize": "zscore", "activation": "softmax"}, {"tiling": Windows(16)}),
    "labels": ({"normalize": (100, 900), "activation": "argmax"}, {"tiling": Windows(16), "mask": MASK}),
    "mirrored slices": ({"tta": True}, {"tiling": Windows((48, 24)), "dtype": "uint16"}),
    "sigmoid": ({"normalize": "minmax", "activation": "sigmoid"}, {"tiling": Windows(24), "dtype": "f2"}),
    "dense points": ({}, {"tiling": Points(POSITIONS, 5), "dtype": "int32"}),
    "sparse points": ({"activation": "argmax"}, {"tiling": Points(POSITIONS[:40], 5)}),
}


def _resampled_labels_are_the_cpus(source, gpu_counts):
    options = {"orientation": "SPL", "spacing": 1.4, "normalize": "minmax", "activation": "argmax"}
    model, name = _on_device(source, **options), saved(scan((40, 44, 30)))
    found, expected = (infer(name, model, [device], tiling=Windows(16)) for device in (0, "cpu"))
    assert len(np.unique(expected)) > 1 and (found != expected).mean() < 1e-3
    assert not gpu_counts or gpu_counts().downloaded < 4 * found.size  # no scores come back


@pytest.mark.parametrize("order", [1, 3])
def test_a_scan_is_resampled_by_cupy(cupy, gpu_counts, order, monkeypatch):
    use_order(monkeypatch, order)
    _resampled_labels_are_the_cpus(_three_classes, gpu_counts)


@pytest.mark.parametrize("order", [1, 3])
def test_a_scan_is_resampled_by_pytorch(gpus, gpu_counts, order, monkeypatch):
    use_order(monkeypatch, order)
    _resampled_labels_are_the_cpus(_module(_three_tensor_classes), gpu_counts)


def test_pytorch_needs_no_cupy(gpus, gpu_counts):
    torch = pytest.importorskip("torch")
    for name, (model, options) in TORCH_CASES.items():
        net = Model(_module(_three_tensor_classes), **model)
        found, expected = (infer(VOLUME, net, [device], **options) for device in (0, "cpu"))
        rounding = {None: 1e-5, "f2": 1e-3}.get(options.get("dtype"), 1)
        assert_allclose(found, expected, atol=rounding, strict=True, err_msg=name)
        assert not gpu_counts or gpu_counts().uploaded >= VOLUME.nbytes // 4
    labels = _module(lambda x: {"a": x.long() // 7, "b": x > 500})
    found = infer(VOLUME, Model(labels, channels_last=True), gpus[:2], tiling=Windows(16))
    assert_array_equal(found["a"], VOLUME // 7), assert_array_equal(found["b"], VOLUME > 500)
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv3d(1, 2, 3, padding=1), torch.nn.BatchNorm3d(2)).eval()
    expected = net(torch.tensor(VOLUME.astype("f4"))[None, None])[0].detach().numpy()
    assert_allclose(infer(VOLUME, net, [0], tiling=Tiles(size=16)), expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("order", [1, -1])
def test_an_ensemble_may_mix_tensors_cupy_and_the_host(cupy, order):
    pytest.importorskip("torch")
    members = [_module(lambda x: x * 2), "blobs", lambda x: np.asarray(x) + 1][::order]
    found, expected = (infer(VOLUME, members, [device], tiling=Windows(24)) for device in (0, "cpu"))
    assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_only_labels_and_shared_seams_leave_a_gpu_and_no_batch_waits(simulated_gpus, gpu_counts, library):
    pytest.importorskip(library)
    source = _three_classes if library == "cupy" else _module(_three_tensor_classes)
    model, volume = _on_device(source, activation="argmax"), np.tile(VOLUME, (2, 2, 1))

    def counts(devices, batch):
        infer(volume, model, devices, tiling=Windows(8), batch_size=batch)
        return gpu_counts()

    few, many, shared = counts([0], 256), counts([0], 8), counts([0, 1], 256)
    assert many.waits < 1.2 * few.waits and few.unpinned < few.uploaded / 50
    assert volume.size <= few.downloaded < 1.5 * volume.size
    assert few.downloaded < shared.downloaded  # by how much depends on who is quicker: see `test_next_work`


def test_whole_numbers_that_a_gpu_cannot_keep_are_refused_though_nothing_waits_for_them(cupy):
    volume = np.ones((8, 600), "f4")
    volume[0, -1] = 2**60
    with pytest.raises(InputError, match=r"beyond 2\*\*53"):
        infer(volume, _on_device(lambda x: x.astype("i8")), [0], tiling=Windows(8))


def test_sums_that_do_not_fit_beside_a_colleague_s_wait_on_the_host(simulated_gpus, monkeypatch, capsys):
    def crowded(batch, colleague=[]):  # noqa: B006
        import cupy

        if batch.max() > 1000 and not colleague:  # which spares the trial's sample
            colleague.append(cupy.empty(cupy.cuda.runtime.memGetInfo()[0] - 900_000, "u1"))
        return _three_classes(batch)

    volume, options = np.tile(VOLUME, (1, 3, 3)), {"tiling": Windows(16), "batch_size": 1}
    volume[0, 0, 0] = 2000
    monkeypatch.setenv("SIMULATED_GPU_BYTES", str(8 << 20))
    expected = infer(volume, _on_device(), [0], **options)
    assert infer(volume, _on_device(crowded), [0], **options).tobytes() == expected.tobytes()
    assert "sums now wait on the host" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tiling", "remedy"),
    [(Windows(16), "batch size is now 1"), (Tiles(halo=1, size=32), "tiles are being split")],
)
def test_running_out_of_memory_backs_off(cupy, capsys, tiling, remedy):
    def model(batch):
        import cupy

        if batch.size > 6000 and batch.max() > 1000:  # which spares the trial's sample
            cupy.empty(1 << 35, "f8")
        return batch

    volume = np.tile(VOLUME, (2, 4, 4))
    volume[:4, :4] += 2000
    assert_allclose(infer(volume, _on_device(model), [0], tiling=tiling, batch_size=2), volume, rtol=1e-5)
    assert remedy in capsys.readouterr().err


def test_what_finds_no_memory_beside_the_model_is_done_between_its_calls(simulated_gpus, capsys):
    def crowding(batch):
        import threading

        from cuda_on_host import _memory

        def make_room(size):
            if threading.current_thread().name.startswith(("gpujobs-read", "gpujobs-write")):
                raise _memory.OutOfMemoryError("Out of memory")

        _memory.make_room = make_room
        return batch / batch

    volume = np.ones((40, 64, 64), "f4")
    assert_allclose(infer(volume, _on_device(crowding), [0, 1], tiling=Windows(16)), volume, rtol=1e-5)
    assert not capsys.readouterr().err
    volume[1, 2, 3] = 0
    with pytest.raises(JobError, match=r"\(1, 2, 3\)"):
        infer(volume, _on_device(crowding), [0, 1], tiling=Windows(16))


def test_a_gpu_on_which_the_model_always_fails_is_retired(simulated_gpus, capsys):
    def model(batch):
        if len(batch) > 2:  # which spares the trial
            if os.environ["CUDA_VISIBLE_DEVICES"] == bad:
                Path(f"failed-{os.getpid()}").touch()
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            # The good GPU lets one failure pass for each share of its work, or it might finish too soon.
            calls.append(None)
            wait_until(lambda: len([*Path().glob("failed-*")]) >= min(RETIRE_AFTER, len(calls) // 60))
        return _three_classes(batch)

    def result(model, devices):
        volume = np.tile(VOLUME, (2, 1, 1))
        return infer(volume, _on_device(model), devices, tiling=Windows(8), batch_size=3).tobytes()

    def retires():
        assert result(model, [0, 1]) == expected
        for mark in Path().glob("failed-*"):
            mark.unlink()
        return "(gpu 1) is retired" in capsys.readouterr().err

    bad, calls = visible_gpus()[1], []
    expected = result(_three_classes, [0])
    # One job may fail there twice, which counts once, and so a run can end before the third has failed.
    assert any(retires() for _ in range(20))


def test_nan_from_the_model_is_found_on_the_gpu_and_placed(cupy):
    volume = np.ones((40, 64, 64), "f4")
    volume[1, 2, 3] = 0
    with pytest.raises(JobError, match=r"\(1, 2, 3\)"):
        infer(volume, _on_device(lambda x: x / x), [0], tiling=Windows(16))


def test_copies_from_ever_new_threads_stay_on_the_same_streams(simulated_gpus):
    """CuPy keeps freed blocks for the stream that allocated them, so each new stream would strand some."""
    gpu, streams = GpuArrays(Device(0, is_gpu=True)), set()
    for _ in range(3):
        with ThreadPoolExecutor(1) as thread:
            block = thread.submit(gpu.upload, VOLUME).result()
            assert_array_equal(thread.submit(gpu.download, block).result(), VOLUME)
        streams.add(block.data.mem._stream)
    assert len(streams) == 1
