import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from gpujobs import InputError, JobError, Model, Points, Windows, infer
from tests.inference.models import CPUS, by_place, identity, logged, noise, take_calls


def marked():
    volume = noise(40, 80)
    volume[17, 43] = 1000
    return volume


def raising(x):
    if x.max() > 100:
        raise ZeroDivisionError("too bright")
    return x


def test_the_window_on_which_the_model_raises_is_named_and_an_older_result_stays(tmp_path):
    np.save("result.npy", [1, 2, 3])
    with pytest.raises(JobError, match=r"worker \d.*window \[16:24, 40:48\].*too bright") as caught:
        infer(marked(), raising, CPUS, tiling=Windows(8, 0), out="result.npy")
    assert isinstance(caught.value.__cause__, ZeroDivisionError) and "in raising" in caught.value.traceback
    assert os.listdir(tmp_path) == ["result.npy"] and np.load("result.npy").tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("tiling", "place"),
    [(Windows(8), r"voxel \(17, 43\), in the window"), (Points([[0, 0], [18, 43]], 3), r"\(18, 43\)")],
)
def test_nan_from_finite_input_fails_naming_the_place(tiling, place, tmp_path):
    with pytest.raises(JobError, match=f"{place}.*finite input into NaN"):
        infer(marked(), lambda x: np.where(x > 100, np.nan, x), CPUS, tiling=tiling, out="result.npy")
    assert not os.listdir(tmp_path)


def test_infinity_fails_only_where_softmax_would_make_it_nan():
    def overflowing(x):
        return np.concatenate([np.where(x > 100, np.inf, x), np.where(x < 0, -np.inf, x)], axis=1)

    assert infer(marked(), overflowing, ["cpu"], tiling=Windows(8))[0, 17, 43] == np.inf
    with pytest.raises(JobError, match=r"voxel \(17, 43\).*infinity"):
        infer(marked(), Model(overflowing, activation="softmax"), ["cpu"], tiling=Windows(8))


def test_nan_in_the_input_passes_through(capfd):
    volume = noise(20, 20)
    volume[3, 4] = np.nan
    np.testing.assert_allclose(infer(volume, identity, CPUS, tiling=Windows(8)), volume, atol=1e-6)
    infer(volume, identity, ["cpu"], tiling=Points([[9, 9], [0, 0]], 3))
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("model", "tiling"),
    [
        (lambda x: x - x.mean(axis=(2, 3), keepdims=True), Windows(8)),
        (Model(by_place, activation="argmax"), Windows(8)),
        (lambda x: x > 0, None),
        (lambda x: x.mean(axis=(2, 3)), Points([[9, 9], [3, 3]], 3)),
    ],
)
def test_missing_values_that_spread_or_turn_into_labels_get_one_note(model, tiling, capfd):
    volume = noise(20, 20)
    volume[3, 4] = np.nan
    infer(volume, model, CPUS, tiling=tiling)
    assert capfd.readouterr().err.count("has missing values (NaN") == 1


def test_a_killed_worker_changes_nothing():
    def dying(x):
        if len(x) > 1 and not os.path.exists("died"):
            Path("died").touch()
            os.kill(os.getpid(), 9)
        return by_place(x)

    first, second = (infer(noise(40, 80), dying, CPUS, tiling=Windows(8)) for _ in range(2))
    assert os.path.exists("died") and first.tobytes() == second.tobytes()


def test_running_out_of_memory_halves_the_batch_and_says_so(capfd):
    def greedy(x):
        if len(x) > 2:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return x

    volume = noise(100, 100)
    np.testing.assert_allclose(
        infer(volume, greedy, ["cpu"], tiling=Windows(8), batch_size=8), volume, atol=1e-5
    )
    assert "memory ran out, so the batch size is now 2; the result's last bits" in capfd.readouterr().err


@pytest.mark.parametrize("devices", [["cpu"], ["cpu"] * 3])
def test_no_seam_goes_through_a_file_and_no_window_is_computed_twice(devices):
    def watching(x):
        assert not list(Path("run").glob("*/shards/*"))
        return logged(x)

    infer(noise(44, 40, 36), watching, devices, tiling=Windows(8), run_dir="run", batch_size=1)
    with_trials = take_calls()
    infer(noise(8, 8, 8), watching, ["cpu"], tiling=Windows(8))
    assert with_trials - take_calls() == 10 * 9 * 8 - 1 and not list(Path("run").glob("scratch*"))


@pytest.mark.parametrize("devices", [["cpu"], ["cpu"] * 3])
def test_sums_that_die_with_their_worker_are_made_again(devices):
    def dying(x):
        with suppress(FileNotFoundError):
            os.unlink(f"death-{min(os.path.getsize('calls') // 200, 3)}")
            os.kill(os.getpid(), 9)
        return logged(x)

    for name in ("death-1", "death-2", "death-3"):
        Path(name).touch()
    volume = noise(44, 40, 36)
    result = infer(volume, dying, devices, tiling=Windows(8))
    assert result.tobytes() == infer(volume, by_place, ["cpu"], tiling=Windows(8)).tobytes()
    assert not list(Path().glob("death-*"))


@pytest.mark.parametrize("devices", [["cpu"], ["cpu"] * 3])
def test_a_run_ends_though_no_worker_lives_for_a_whole_layer(devices, capfd):
    def leaking(x, seen=[]):  # noqa: B006
        seen.extend(x)
        if len(seen) > 30:
            os.kill(os.getpid(), 9)
        return by_place(x)

    volume = noise(16, 32, 32)
    result = infer(volume, leaking, devices, tiling=Windows(8))
    assert result.tobytes() == infer(volume, by_place, ["cpu"], tiling=Windows(8)).tobytes()
    assert capfd.readouterr().err.count("a worker was lost") == 1


def test_a_write_that_kills_every_worker_ends_the_run():
    with pytest.raises(JobError, match=r"block \d+ of .*(keep dying|was killed)"):
        infer(noise(16, 16), "tests.inference.models:make_unable_to_write", CPUS, tiling=Windows(8))


def test_a_result_too_large_for_the_disk_or_the_memory_is_refused_with_the_figures(tmp_path):
    side = int((shutil.disk_usage(tmp_path).total / 100) ** 0.5)
    np.lib.format.open_memmap("sparse.npy", "w+", np.uint8, (side, side))
    model = Model(lambda x: x.repeat(1000, axis=1), normalize="zscore")
    with pytest.raises(InputError, match=r"needs .*B of disk .*B for the result.* is free"):
        infer("sparse.npy", model, ["cpu"], tiling=Windows(8), out="result.npy")
    with pytest.raises(InputError, match=r"B of memory .*write it to a file"):
        infer("sparse.npy", model, ["cpu"], tiling=Windows(8))
    assert os.listdir(tmp_path) == ["sparse.npy"]
