import os
from pathlib import Path

import numpy as np
import pytest

from gpujobs import Model, Windows, infer
from gpujobs.cli import main
from tests.inference.models import blobs_by_scipy, by_place, noise
from tests.support import command

FACTORIES = """
import numpy as np

def double():
    print("loaded", file=open("loads", "a"))
    return lambda x: 2 * x

def triple():
    return lambda x: 3 * x

def centre():
    return lambda x: x[:, 0, 1, 1, 1]

def fragile():
    return lambda x: x if x.max() < 100 else 1 / 0

def pair():
    return lambda x: {"a": x, "b": -x}

def rgb():
    return lambda x: x[:, [0, 1, 2]]

def forward(x):
    return x
"""


@pytest.fixture
def volume():
    np.save("volume.npy", values := noise(20, 24, 28))
    Path("models.py").write_text(FACTORIES)
    return values


@pytest.fixture
def run(capfd):
    def run(line):
        code = main(["infer", *line.split()])
        out, err = capfd.readouterr()
        return code, out.splitlines(), err

    return run


def test_the_last_line_is_the_result_and_stderr_has_progress_and_each_devices_share(volume):
    done = command("infer", "volume.npy", "--devices", 1, 2, 3, "--tile", 10)
    result = Path(done.stdout.splitlines()[-1])
    assert done.returncode == 0 and result.parts[0] == "log" and (result.parent / "preview.png").exists()
    np.testing.assert_allclose(np.load(result), blobs_by_scipy(volume), atol=1e-5)
    for words in ("using 3 CPU workers", "18/18 blocks", "/s", "worker 2 (cpu)"):
        assert words in done.stderr


def test_the_library_is_quiet(volume, capfd):
    infer(volume, device_list=["cpu"])
    assert capfd.readouterr() == ("", "")


def test_options_reach_the_model_and_the_tiling(volume, run):
    Path("place.py").write_text("from tests.inference.models import by_place\n\nmake = lambda: by_place\n")
    options = "--window 8 6 10 --overlap 0.25 --blend Constant --normalize -1 2 --activation softmax --tta"
    code, lines, _ = run(
        f"volume.npy --model place.py:make {options} --roi 2:9,:,-5: --dtype float16 -o out.npy"
    )
    model = Model(by_place, normalize=(-1, 2), activation="softmax", tta=True)
    expected = infer(volume, model, ["cpu"], tiling=Windows((8, 6, 10), 0.25, "constant"))
    assert (code, lines) == (0, ["out.npy"])
    assert np.array_equal(np.load("out.npy"), expected[:, 2:9, :, -5:].astype(np.float16))


def test_repeating_model_makes_an_ensemble_and_an_edited_file_starts_afresh(volume, run):
    line = "volume.npy --model models.py:double --model models.py:triple -o out.npy"
    run(line)
    np.testing.assert_allclose(np.load("out.npy"), 2.5 * volume, rtol=1e-6)
    Path("models.py").write_text(FACTORIES.replace("3 * x", "4 * x"))
    assert "starting afresh" in run(line)[2]
    np.testing.assert_allclose(np.load("out.npy"), 3 * volume, rtol=1e-6)


def test_positions_give_a_table(volume, run):
    Path("spots.csv").write_text("z,y,x\n1,2,3\n19,0,27\n")
    assert run("volume.npy --model models.py:centre --positions spots.csv --patch 3 -o out.csv")[0] == 0
    table = np.loadtxt("out.csv", np.float32, delimiter=",", skiprows=1)
    assert table.tolist() == [[1, 2, 3, volume[1, 2, 3]], [19, 0, 27, volume[19, 0, 27]]]


def test_many_volumes_load_the_model_once_and_a_bad_one_stops_no_other(volume, run):
    import nibabel
    import tifffile

    os.mkdir("scans")
    np.save("scans/a.npy", volume)
    Path("scans/cut.npy").write_bytes(Path("volume.npy").read_bytes()[:999])
    tifffile.imwrite("scans/b.tif", volume[0])
    nibabel.save(nibabel.Nifti1Image(volume, affine := np.diag([2.0, 3, 4, 1])), "scans/c.nii.gz")
    code, lines, err = run("scans --model models.py:double --devices cpu cpu -o results")
    assert (
        code == 1
        and lines[-1] == "results"
        and "cut.npy is cut short" in err
        and "1 of 4 volumes failed" in err
    )
    assert sorted(os.listdir("results")) == ["a.npy", "b.tif", "c.nii.gz"]
    assert len(Path("loads").read_text().split()) <= 2
    assert np.array_equal(np.load("results/a.npy"), 2 * volume)
    assert np.array_equal(tifffile.imread("results/b.tif"), 2 * volume[0])
    scan = nibabel.load("results/c.nii.gz")
    assert np.array_equal(scan.dataobj, 2 * volume) and np.array_equal(scan.affine, affine)
    assert run("scans --model models.py:double -o results")[2].count("finished already") == 3


@pytest.mark.parametrize(
    "name", ["out.zarr", "out.ome.zarr", "out.h5", "out.npz", "out.ome.tif", "out.nii.gz"]
)
def test_every_format_holds_the_same_result_and_is_read_again(name, volume):
    expected = infer(volume, by_place, ["cpu"], tiling=Windows(10))
    assert np.array_equal(infer(volume, by_place, ["cpu"] * 4, tiling=Windows(10), out=name), expected)
    axes = None if "nii" in name or "ome" in name else "CZYX"
    assert np.array_equal(infer(name, lambda x: x, ["cpu"], axes=axes), expected)


def test_one_of_several_outputs_overwrites_no_other_input(volume, run):
    np.save("volume_a.npy", volume + 1)
    os.mkdir("elsewhere")
    os.rename("volume.npy", "elsewhere/volume.npy")
    code, _, err = run("elsewhere/volume.npy volume_a.npy --model models.py:pair --devices cpu -o .")
    assert code == 2 and "volume_a.npy would overwrite an input" in err
    assert np.array_equal(np.load("volume_a.npy"), volume + 1)


def test_a_dry_run_prints_the_plan_and_writes_nothing(volume, run):
    code, lines, _ = run("volume.npy --window 8 --dry-run -o out.npy")
    assert code == 0 and sorted(os.listdir()) == ["models.py", "volume.npy"]
    for words in ("windows of 8×8×8, step 4×4×4", "120 in", "53.8 kB for the result", "memory"):
        assert words in "\n".join(lines)


def test_a_failing_model_gives_code_1_and_the_place(volume, run):
    volume[9, 9, 9] = 1000
    np.save("volume.npy", volume)
    code, lines, err = run("volume.npy --model models.py:fragile --window 4 --overlap 0 -o out.npy")
    assert (code, lines) == (1, []) and "[8:12, 8:12, 8:12]" in err and not os.path.exists("out.npy")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.npy", "absent.npy doesn't exist"),
        ("line.npy", "line.npy"),
        ("volume.npy --model blob", "the model blob doesn't exist. Give blobs"),
        ("volume.npy --model absent.py:make", "absent.py doesn't exist"),
        ("volume.npy --model models.py:absent", "there is no absent"),
        ("volume.npy --model models.py:forward", "function without arguments"),
        ("volume.npy --model script.py:make", "its code exits"),
        ("volume.npy --model models.py:rgb", "axis 1 with size 1 (models.py, line 21)"),
        ("volume.npy --crop -1", "crop must be"),
        ("volume.npy --out=", "empty name"),
        ("volume.npy --mask two.npz", "the mask can't be used: two.npz holds several arrays; save the mask"),
        ("volume.npy --weights absent.pt", "absent.pt don't exist"),
        ("volume.npy --precision bf16", "sets its own precision"),
        ("volume.npy --window 8 --overlap 1", "overlap must be"),
        ("volume.npy --window 0", "window size must be"),
        ("volume.npy --window 8 --halo 2", "--window and --halo are different ways"),
        ("volume.npy --overlap 0.2", "an overlap or a blend needs --window"),
        ("volume.npy --positions far.csv --patch 3", "far.csv, row 2"),
        ("volume.npy --positions far.csv --patch 3 -o far.csv", "far.csv"),
        ("volume.npy --roi 5", "START:STOP"),
        ("volume.npy --normalize 5 1", "low below high"),
        ("volume.npy -o volume.npy", "overwrite"),
        ("volume.npy -o absent/out.npy", "folder"),
        ("volume.npy line.npy -o out.npy", "-o is a folder"),
        ("volume.npy --require-gpu", "no GPU is visible"),
    ],
)
def test_bad_input_gets_code_2_and_a_line_with_the_cause(line, cause, volume, run):
    np.save("line.npy", np.zeros(5))
    np.savez("two.npz", volume, volume)
    Path("script.py").write_text("raise SystemExit(2)")
    Path("far.csv").write_text("z,y,x\n20,0,0\n")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    code, lines, err = run(line if "gpu" in line else f"{line} --devices cpu")
    assert (code, lines) == (2, []) and cause in err and len(err.splitlines()) == 1
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_the_demo_finds_its_spots(capfd):
    assert main(["demo"]) == 0
    volume, result = np.load("log/demo-volume.npy"), np.load(capfd.readouterr().out.splitlines()[-1])
    assert result[volume > 700].mean() > 10 * abs(result[volume < 260].mean())
