"""A result that is a folder is reused only while all that is in it stays as it was."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import zarr

from gpujobs import infer
from gpujobs.log.stored import folder_stamp
from tests.inference.models import identity


@pytest.mark.parametrize("first_release", [False, True])
def test_a_store_is_reused_until_a_chunk_is_edited(first_release, capfd):
    def run():
        return infer(np.ones((4, 4, 70), "f4"), identity, ["cpu"], out="y.zarr", run_dir="run")[...]

    run()
    if first_release:
        manifest = json.loads(Path("run/manifest.json").read_text())
        del manifest["contents"]
        Path("run/manifest.json").write_text(json.dumps(manifest))
    assert run().all() and "finished already" in capfd.readouterr().err
    zarr.open_array("y.zarr")[0, 0, 69] = 0
    assert run().all()


def test_every_kind_of_edit_changes_a_folders_stamp_and_renaming_it_does_not():
    os.makedirs("old/c/0")
    Path("old/c/0/0").write_text("a")
    seen = [folder_stamp(Path("old"))[0]]
    os.rename("old", "new")
    assert folder_stamp(Path("new"))[0] == seen[0]
    for edit in (
        lambda: os.utime("new/c/0/0", (1, 1)),
        lambda: os.rename("new/c/0", "new/c/1"),
        lambda: Path("new/c/1/1").touch(),
        lambda: os.remove("new/c/1/0"),
    ):
        edit()
        seen.append(folder_stamp(Path("new"))[0])
    assert len(set(seen)) == len(seen)
