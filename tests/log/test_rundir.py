import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from gpujobs.errors import InputError
from gpujobs.log.files import atomic
from gpujobs.log.rundir import is_in_use, open_run

RUN = Path("run")


def test_a_run_finds_the_manifest_of_the_last_and_its_pending_result_but_no_torn_file():
    with open_run("a/b", "jobs") as run:
        assert run.manifest() is None
        run.write_manifest(seed=3)
        (run.path / ".result.zarr.1f.partial").mkdir()
        torn = (interrupted := atomic(run.path / "file")).__enter__()
        torn.touch()
    with open_run("a/b", "jobs") as run:
        assert run.manifest() == {"format": 1, "kind": "jobs", "seed": 3}
        assert [path.name for path in run.path.glob("*.partial")] == [".result.zarr.1f.partial"]
    interrupted.gen.close()


@pytest.mark.parametrize("path", [None, 3])
def test_the_directory_must_be_a_path(path):
    with pytest.raises(InputError, match="must be a path"), open_run(path, "jobs"):
        pass


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (json.dumps({"format": 1, "kind": "training"}), "holds a training run"),
        (json.dumps({"format": 2, "kind": "jobs"}), "newer gpujobs"),
        (json.dumps({"name": "a web app"}), "not written by gpujobs"),
        ("{", "not written by gpujobs"),
    ],
)
def test_a_directory_that_holds_something_else_is_refused_and_left_alone(manifest, message):
    RUN.mkdir()
    (RUN / "manifest.json").write_text(manifest)
    with pytest.raises(InputError, match=message), open_run(RUN, "jobs"):
        pass
    assert (RUN / "manifest.json").read_text() == manifest
    assert not is_in_use(RUN)


def test_a_file_is_no_run_directory():
    RUN.touch()
    with pytest.raises(InputError, match="can't use"), open_run(RUN, "jobs"):
        pass


def test_a_second_run_in_the_same_process_is_refused_and_the_first_keeps_its_lock():
    with open_run(RUN, "jobs"):
        with pytest.raises(InputError, match="another gpujobs run is using"), open_run(RUN, "jobs"):
            pass
        assert is_in_use(RUN)
        assert is_in_use(RUN)
    assert not is_in_use(RUN)


def test_the_lock_dies_with_its_holder_even_if_a_forked_child_lives_on():
    script = """
import os, sys
from gpujobs.log.files import atomic
from gpujobs.log.rundir import open_run
with open_run("run", "jobs"):
    if not os.fork():
        print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match="another gpujobs run"), open_run(RUN, "jobs"):
            pass
        holder.kill()
        holder.wait()
        with open_run(RUN, "jobs") as run:
            assert os.path.samefile(run.path, RUN)


def test_looking_at_the_lock_never_keeps_a_run_from_starting():
    over, seen = threading.Event(), set()

    def look():
        while not over.is_set():
            seen.add(is_in_use(RUN))

    (looker := threading.Thread(target=look)).start()
    try:
        starts = 0
        while starts < 100 or len(seen) < 2:
            with open_run(RUN, "jobs"):
                starts += 1
    finally:
        over.set()
        looker.join()
    assert seen == {False, True}
