import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpujobs import InputError, map_batches
from gpujobs.inference.rows.kept_work import SAMPLE_ROWS
from tests.support import command, eventually, wait_until

SCRIPT = """
import os, sys, time, gpujobs, numpy as np
def f(batch):
    with open("seen", "a") as file:
        print(*batch, file=file)
    while 600 in batch and not os.access("go".upper(), os.F_OK):
        time.sleep(0.01)
    return np.array(batch) / sum(batch)
rows = range(1, 1000)
rows = iter(rows) if sys.argv[1] == "stream" else rows
options = {"batch_size": 4, "sort_by": lambda n: n % 7}
gpujobs.map_batches(f, rows, sys.argv[2:], out="x.npy", run_dir="log/run", **options)
"""


def seen():
    """The rows that the function has had since the last look, but for the sample."""
    words = Path("seen").read_text().split()
    Path("seen").write_text("")
    return max(0, len(words) - SAMPLE_ROWS)


def scaled(batch):
    with open("seen", "a") as file:
        print(*range(len(batch)), file=file)
    # No fingerprint sees this.
    return np.array(batch, float) * float(
        subprocess.check_output("cat fac* || echo 1", shell=True, stderr=subprocess.DEVNULL)
    )


def run(rows=range(100), f=scaled, **options):
    return map_batches(f, rows, ["cpu"], **{"out": "x.npy", "run_dir": "run", **options})


@pytest.mark.parametrize("kind", ["list", "stream"])
def test_a_killed_run_continues_on_other_devices_to_the_same_bytes(kind):
    Path("s.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, "s.py", kind, "cpu"]) as process:
        wait_until(lambda: Path("seen").exists() and "600" in Path("seen").read_text().split(), process)
        wait_until(lambda: Path("log/run/rows.bin").stat().st_size, process)
        process.kill()
    assert eventually(lambda: sorted(os.listdir()) == ["log", "s.py", "seen"])
    Path("GO").touch()
    Path("seen").write_text("")
    subprocess.run([sys.executable, "s.py", kind, "cpu", "cpu"], check=True)
    assert len(Path("seen").read_text().split()) < 999
    expected = map_batches(
        lambda b: np.array(b) / sum(b), range(1, 1000), ["cpu"], batch_size=4, sort_by=lambda n: n % 7
    )
    assert_array_equal(np.load("x.npy"), expected)
    assert "rows" in command("status").stdout and command("report").returncode == 0


def test_a_finished_result_is_reused_only_while_it_is_there_and_untouched():
    assert_array_equal(run(), range(100))
    assert seen() == 100 and not Path("run/rows.bin").stat().st_size
    assert_array_equal(run(), range(100))
    assert seen() == 0
    for spoil in (os.remove, lambda path: np.save(path, np.zeros(100))):
        spoil("x.npy")
        assert_array_equal(run(), range(100))
        assert seen() == 100
    run(fresh=True)
    assert seen() == 100


def test_a_result_in_memory_is_kept_and_may_go_to_a_file_later():
    run(out=None)
    seen()
    assert_array_equal(run(out=None), run())
    assert seen() == SAMPLE_ROWS  # the second call's sample


@pytest.mark.parametrize("change", ["row", "code", "hidden", "batch size", "prepare", "threads"])
def test_after_a_change_it_starts_afresh(change, capsys):
    run()
    seen()
    rows, factor = [*range(99), -1] if change == "row" else range(100), 1 + (change in ("code", "hidden"))
    if change == "hidden":
        Path("factor").write_text("2")
    others = {
        "code": {"f": lambda batch: 2 * scaled(batch)},
        "batch size": {"batch_size": 50},
        "prepare": {"prepare": list},
        "threads": {"threads": 7},
    }
    assert_array_equal(run(rows, **others.get(change, {})), factor * np.array(rows))
    assert seen() == 100 and "starting afresh" in capsys.readouterr().err


@pytest.mark.parametrize("given_as", ["folder", "list", "stream", "data set", "p.txt"])
def test_a_file_that_a_late_row_names_counts(given_as):
    class Files:
        root = "d"

        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            return f"{self.root}/{index:02}"

    def sizes():
        rows = {"folder": "d", "list": paths, "stream": iter(paths), "data set": Files()}.get(
            given_as, given_as
        )
        return run(rows, lambda batch: [os.path.getsize(path) for path in batch]).tolist()

    os.mkdir("d")
    for path in (paths := [f"d/{n:02}" for n in range(80)]):
        Path(path).touch()
    Path("p.txt").write_text("\n".join(paths))
    assert sizes() == [0] * 80
    Path(paths[70]).write_text("a")
    assert sizes() == [n == 70 for n in range(80)]


def test_files_that_the_function_writes_and_words_that_name_the_runs_folder_restart_nothing(capsys):
    Path("t.csv").write_text("from,to\n" + "".join(f"t.csv,{n}.out\n" for n in range(40)))
    Path("0.out").touch()
    for _ in range(2):
        run("t.csv", lambda batch: [Path(row["to"]).write_text("a") for row in batch], run_dir="log/a")
        run(["log", "book"], list, out="y.npy", run_dir="log/b")
    assert capsys.readouterr().err.count("finished already") == 2


def test_rows_that_failed_are_tried_again_once_the_run_has_ended():
    def f(batch):
        return scaled([1 / (n != 950 or os.access("up".upper(), os.F_OK)) for n in batch])

    assert np.isnan(run(range(1000), f, on_error="collect")).sum() == 1
    Path("UP").touch()
    seen()
    assert run(range(1000), f, on_error="collect").sum() == 1000 and seen() < 500
    assert not os.path.exists("x.npy.errors.jsonl")


def test_a_stream_that_has_grown_or_shrunk():
    for count in (70, 100, 64, 10):
        assert_array_equal(run(iter(range(count))), range(count))


def test_work_before_a_bad_row_is_kept_for_a_run_that_goes_on():
    def f(batch):
        return scaled([1 / (n - 950) for n in batch])

    with pytest.raises(ZeroDivisionError):
        run(range(1000), f)
    seen()
    assert np.isnan(run(range(1000), f, on_error="collect")).nonzero()[0].tolist() == [950] and seen() < 500
    with pytest.raises(ZeroDivisionError):
        run(range(1000), f)


def test_a_damaged_part_is_computed_again():
    run(out=None)
    data = bytearray(Path("run/rows.bin").read_bytes())
    data[100] ^= 1
    Path("run/rows.bin").write_bytes(data[:-5])
    assert_array_equal(run(out=None), range(100))


def test_a_newer_format_is_refused():
    run()
    manifest = json.loads(Path("run/manifest.json").read_text())
    Path("run/manifest.json").write_text(json.dumps({**manifest, "rows_format": 2}))
    with pytest.raises(InputError, match="newer"):
        run()
