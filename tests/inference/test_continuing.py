import errno
import functools
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest

from gpujobs import InputError, JobError, Model, Windows, infer
from gpujobs.log.rundir import open_run
from tests.inference.models import CPUS, by_place, logged, noise, take_calls
from tests.support import GPUJOBS, ROOT, command, gone, wait_until

SHAPE, WINDOWS = (44, 40, 36), 10 * 9 * 8
SEAMS = 2 * 9 * 8
"""A run that stops loses at most so many windows: a layer, and the blocks that are in progress."""
OPTIONS = {"tiling": Windows(8), "run_dir": "run", "out": "result.npy"}


@pytest.fixture
def expected():
    np.save("volume.npy", noise(*SHAPE))
    return unbroken()


@functools.cache
def unbroken():
    return infer("volume.npy", by_place, CPUS, tiling=Windows(8))


def fail_midway(**options):
    Path("trap").write_text(f"{WINDOWS // 2} raise")
    with pytest.raises(JobError, match="tripped"):
        infer("volume.npy", logged, ["cpu"], **OPTIONS | options)
    Path("trap").unlink()
    take_calls()


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)]
)
def test_a_stopped_command_continues_on_other_devices_to_the_same_bytes(number, code, expected, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    words = [
        "infer",
        "volume.npy",
        "--model",
        "tests.inference.models:make_logged",
        "--window",
        "8",
        "-o",
        "out.npy",
    ]
    Path("trap").write_text(f"{WINDOWS * 4 // 10} {number}")
    stopped = subprocess.run(
        ["sh", "-c", 'echo $$ > victim; exec "$@"', "sh", *GPUJOBS, *words, "--devices", "0"]
    )
    assert stopped.returncode == code and not os.path.exists("out.npy")
    Path("trap").unlink()
    take_calls()
    again = command(*words, "--devices", 1, 2, 3)
    assert again.returncode == 0 and "blocks are reused; --fresh" in again.stderr
    assert take_calls() <= WINDOWS * 0.6 + SEAMS + 1
    assert np.load("out.npy").tobytes() == expected.tobytes()
    assert sorted(os.listdir()) == ["log", "out.npy", "victim", "volume.npy"]


def test_without_a_run_directory_a_killed_caller_leaves_nothing(expected, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("trap").write_text(f"{WINDOWS // 2} {signal.SIGSTOP}")
    script = (
        "import os, gpujobs; from tests.inference.models import logged;"
        "open('victim', 'w').write(str(os.getpid()));"
        "gpujobs.infer('volume.npy', logged, ['cpu'], tiling=gpujobs.Windows(8), out='result.npy')"
    )
    with subprocess.Popen([GPUJOBS[0], "-c", script]) as caller:
        wait_until(lambda: psutil.Process(caller.pid).status() == psutil.STATUS_STOPPED)
        family = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    wait_until(lambda: all(gone(process.pid) for process in family))
    assert sorted(os.listdir()) == ["calls", "trap", "victim", "volume.npy"]


def test_a_full_disk_says_so_and_the_run_continues(expected):
    def filling(x):
        import resource

        if os.path.exists("full") and os.path.getsize("calls") > WINDOWS // 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))
        return logged(x)

    Path("full").touch()
    Path("calls").touch()
    with pytest.raises(JobError, match="free some space, and run it again") as caught:
        infer("volume.npy", filling, ["cpu"], **OPTIONS | {"out": "result.zarr"})
    assert caught.value.__cause__.errno == errno.EFBIG and not os.path.exists("result.zarr")
    Path("full").unlink()
    take_calls()
    assert np.array_equal(infer("volume.npy", filling, CPUS, **OPTIONS | {"out": "result.zarr"}), expected)
    assert take_calls() <= WINDOWS * 0.5 + SEAMS + 1


@pytest.mark.parametrize("loss", ["power", "pending"])
def test_whatever_is_lost_of_an_attempt_is_made_again(loss, expected):
    fail_midway()
    if loss == "power":  # what was not synced has turned to zeros, under its name
        manifest = json.loads(Path("run/manifest.json").read_text())
        Path("run/manifest.json").write_text(json.dumps(manifest | {"synced": 5, "synced_beyond": [7]}))
        Path("run/progress.json").write_bytes(bytes(Path("run/progress.json").stat().st_size))
    else:
        next(Path().glob(".result*")).unlink()
    assert np.array_equal(infer("volume.npy", logged, CPUS, **OPTIONS), expected)


@pytest.mark.parametrize("change", ["input", "model", "options", "batch"])
def test_a_change_never_mixes_with_old_work(change, expected):
    fail_midway()
    model, options = logged, {}
    if change == "input":
        np.save("volume.npy", noise(*SHAPE, seed=1))
    elif change == "model":
        model = Model(logged, normalize="minmax")
    else:
        options = {"tiling": Windows(8, blend="constant")} if change == "options" else {"batch_size": 3}
    result = infer("volume.npy", model, CPUS, **OPTIONS | options)
    assert take_calls() >= WINDOWS
    assert np.array_equal(result, infer("volume.npy", model, CPUS, **{"tiling": Windows(8)} | options))
    assert not list(Path().glob(".result*")) and not list(Path("run").glob("scratch*"))


def test_a_continued_run_keeps_its_automatic_choices(expected):
    fail_midway(threads=3, batch_size=5)
    infer("volume.npy", logged, CPUS, **OPTIONS)
    layout = json.loads(Path("run/manifest.json").read_text())["layout"]
    assert (layout["threads"], layout["batch"]) == (3, 5) and take_calls() <= WINDOWS * 0.5 + SEAMS + 1


@pytest.mark.parametrize("out", ["result.npy", None])
def test_a_finished_run_is_reused_until_its_result_is_touched(out, expected, capfd):
    options = OPTIONS | {"out": out}
    infer("volume.npy", logged, CPUS, **options)
    take_calls()
    assert np.array_equal(infer("volume.npy", logged, CPUS, **options), expected)
    assert take_calls() == 1 and "finished already" in capfd.readouterr().err
    infer("volume.npy", logged, CPUS, fresh=True, **options)
    assert take_calls() >= WINDOWS
    (stored,) = Path().glob(out or "run/result*")
    np.save(stored, [0])
    assert np.array_equal(infer("volume.npy", logged, CPUS, **options), expected)


def test_a_run_directory_in_use_is_refused(expected):
    with open_run("run", "volume"), pytest.raises(InputError, match="another gpujobs run is using"):
        infer("volume.npy", logged, CPUS, **OPTIONS)


def test_a_cluster_continues_a_local_run_and_survives_killed_workers(expected, dask_cluster):
    def dying(x):
        """Every worker stops here: one that went on would lose more, the later it is killed."""
        if os.path.exists("doomed") and os.path.getsize("calls") > 40:
            Path("dying").touch()
            signal.pause()
        return logged(x)

    Path("trap").write_text(f"{WINDOWS // 3} raise")
    with pytest.raises(JobError):
        infer("volume.npy", dying, ["cpu"], **OPTIONS)
    Path("trap").unlink()
    Path("calls").write_bytes(b"")
    Path("doomed").touch()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(infer, "volume.npy", dying, cluster=dask_cluster.client, **OPTIONS)
        wait_until(lambda: os.path.exists("dying") or running.done())
        for name in [worker["name"] for worker in dask_cluster.client.scheduler_info()["workers"].values()]:
            dask_cluster.kill_worker(name)
        Path("doomed").unlink()
        dask_cluster.add_worker()
        assert running.result().tobytes() == expected.tobytes()
    assert take_calls() <= WINDOWS * 2 / 3 + 2 * SEAMS + 1
    in_memory = infer(np.load("volume.npy"), by_place, tiling=Windows(8), cluster=dask_cluster.address)
    assert in_memory.tobytes() == expected.tobytes()


def test_bad_input_in_mid_run_loses_no_finished_work(expected):
    def unlucky(x):
        if os.path.exists("away") and os.path.getsize("calls") > WINDOWS // 2:
            raise InputError("the file server is away")
        return logged(x)

    Path("away").touch()
    Path("calls").touch()
    with pytest.raises(InputError, match="away"):
        infer("volume.npy", unlucky, ["cpu"], **OPTIONS)
    Path("away").unlink()
    take_calls()
    assert np.array_equal(infer("volume.npy", unlucky, CPUS, **OPTIONS), expected)
    assert take_calls() <= WINDOWS * 0.5 + SEAMS + 1


def gained(x):
    """No fingerprint can see the file that it reads."""
    gain, limit = np.loadtxt("settings.txt")
    assert x.max() < limit
    return x * gain


@pytest.mark.parametrize("limit", [100, 9999], ids=["stopped", "finished"])
def test_work_is_reused_only_while_the_model_gives_the_same_on_a_fixed_sample(limit, capfd):
    def run(gain, limit):
        np.savetxt("settings.txt", [gain, limit])
        return infer(volume, gained, ["cpu"], tiling=Windows(8, 0), run_dir="run")

    volume = noise(8, 700)
    volume[0, -1] = 1000  # beyond the trial's sample
    with pytest.raises(JobError) if limit < 1000 else nullcontext():
        run(2, limit)
    np.testing.assert_allclose(run(2.001, 9999), volume * 2.001, rtol=1e-6)
    assert "the model's output is not what it was" in capfd.readouterr().err
    run(2.001, 9998)
    assert "finished already" in capfd.readouterr().err
