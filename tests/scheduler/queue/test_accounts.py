"""Two real accounts on one machine."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.gpus import STAND_INS
from tests.support import ROOT, wait_until

FIRST, SECOND = 1, 65534  # daemon and nobody, which every Linux has

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")


@pytest.fixture(scope="module")
def python():
    """A copy that anybody can run, since root's Python may lie in root's own home."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        library = Path(sysconfig.get_path("stdlib"))
        unused = shutil.ignore_patterns("site-packages", "test", "config-*", "idlelib", "*.opt-?.pyc")
        shutil.copytree(library, Path(folder, "lib", library.name), ignore=unused)
        for shared in library.parent.glob("libpython*.so.*"):
            shutil.copy(shared, Path(folder, "lib"))
        Path(folder, "bin").mkdir()
        yield Path(shutil.copy(sys.executable, Path(folder, "bin/python")))


@pytest.fixture
def run_as(python, simulated_gpus, monkeypatch):
    def run(user, *words, code=0, program=(python, "-m", "gpujobs")):
        options = {"user": user, "group": user, "extra_groups": [], "umask": 0o077}
        done = subprocess.run([*program, *map(str, words)], capture_output=True, text=True, **options)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o1777)
        monkeypatch.chdir(folder)
        for name, value in (
            ("GPUJOBS_LOCKS", f"{folder}/locks"),
            ("GPUJOBS_HOME", folder),
            ("SIMULATED_GPUS", "1"),
        ):
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("SIMULATED_PROCESSES")
        monkeypatch.setenv(
            "PYTHONPATH", os.pathsep.join(map(str, (STAND_INS, ROOT, sysconfig.get_path("purelib"))))
        )
        monkeypatch.setenv("LD_LIBRARY_PATH", str(python.parent.parent / "lib"))
        try:
            run(FIRST, "-c", "import gpujobs, pynvml", program=[python])
        except (PermissionError, AssertionError):
            pytest.skip("other users can't read this checkout")
        yield run
        Path("go").touch()


def test_they_take_turns_see_each_other_and_cannot_read_each_others_queue(run_as):
    run_as(FIRST, "submit", "--", "sh", "-c", "touch began; until test -e go; do sleep 0.01; done")
    wait_until(Path("began").exists)
    run_as(SECOND, "submit", "--", "sh", "-c", "test -e go && id -u")
    (job,) = json.loads(run_as(SECOND, "queue", "--json"))
    assert job["reason"] == "needs 1 GPU: 0 reserved by daemon"
    assert "daemon" in (shown := run_as(SECOND, "devices")) and "touch began" in shown
    assert "GPU 0 is reserved by daemon" in run_as(SECOND, "run", "--devices", 0, "--", "true")
    assert "denied" in run_as(SECOND, *Path().glob(f"queue-*-{FIRST}/queue.sqlite"), code=1, program=["cat"])
    Path("go").touch()
    run_as(SECOND, "wait")
    assert run_as(SECOND, "logs", 1) == f"{SECOND}\n"
    run_as(FIRST, "wait")


def test_one_cannot_make_the_other_write_anywhere_or_run_anything(run_as):
    run_as(FIRST, "-c", "mkdir own; echo kept > own/file", program=["sh"])
    run_as(SECOND, "-s", "own", "locks", program=["ln"])
    assert "can't keep reservations" in run_as(FIRST, "run", "--devices", "free", "--", "true", code=2)
    plant = f"rm locks; mkdir -m 777 locks; ln -s ../own/file locks/{'0' * 24}.claim"
    run_as(SECOND, "-c", plant, program=["sh"])
    run_as(FIRST, "run", "--devices", "free", "--", "true")
    assert os.listdir("own") == ["file"] and Path("own/file").read_text() == "kept\n"
    run_as(SECOND, "queue")
    (theirs,) = Path().glob("queue-*")
    theirs.rename(theirs.name.removesuffix(str(SECOND)) + str(FIRST))
    assert "belongs to another user" in run_as(FIRST, "queue", code=2)
