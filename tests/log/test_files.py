import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpujobs.log.files import atomic, read_json, temporary_folder, write_json
from tests.support import wait_until


@pytest.mark.parametrize("durable", [False, True])
def test_a_file_keeps_its_old_content_until_the_new_one_is_whole(durable):
    path = Path("a" * 255)
    path.write_text("old")
    with atomic(path, durable=durable) as partial:
        partial.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert os.listdir() == [path.name]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(error):
    write_json(Path("a"), {"old": 1})
    with pytest.raises(error), atomic(Path("a")) as partial:
        partial.write_text("{")
        raise error
    assert read_json(Path("a")) == {"old": 1}
    assert os.listdir() == ["a"]
    assert read_json(Path("b")) is None


def test_a_scratch_folder_goes_with_its_content_whatever_its_path_spells(tmp_path):
    (parent := tmp_path / "a b; $(c) '*").mkdir()
    (parent / "kept").touch()
    with pytest.raises(ZeroDivisionError), temporary_folder(parent) as folder:
        (folder / "file").touch()
        raise ZeroDivisionError
    assert os.listdir(parent) == ["kept"]


def test_a_scratch_folder_goes_when_its_owner_is_killed():
    script = """
import pathlib, signal
from gpujobs.log.files import temporary_folder
with temporary_folder(pathlib.Path()) as folder:
    (folder / "file").touch()
    print(folder, flush=True)
    signal.pause()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as owner:
        existed = (Path(owner.stdout.readline().strip()) / "file").exists()
        owner.kill()
    assert existed
    wait_until(lambda: not os.listdir())
