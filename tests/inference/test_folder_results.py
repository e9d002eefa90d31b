"""A result that is a folder is reused only while all that is in it stays as it was."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import zarr

from gpujobs import InputError, JobError, Windows, infer
from gpujobs.log.stored import folder_stamp
from tests.inference.models import by_place, identity, logged, noise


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


def test_an_input_that_is_edited_during_the_run_gives_no_result():
    def editing(x):
        zarr.open_array("x.zarr")[0, 0] = 2
        return x

    zarr.create_array("x.zarr", data=np.ones((8, 8), "f4"), chunks=(4, 4))
    with pytest.raises(InputError, match="changed while it was being read"):
        infer("x.zarr", editing, ["cpu"], tiling=Windows(8), out="y.npy")
    assert not Path("y.npy").exists()


@pytest.mark.parametrize("purged", [False, True])
def test_a_stopped_run_starts_afresh_only_if_its_chunks_were_touched(purged, capfd):
    volume, tiling = noise(20, 20, 200), Windows(10, overlap=0)
    Path("trap").write_text("60 raise")
    with pytest.raises(JobError, match="tripped"):
        infer(volume, logged, ["cpu"], tiling=tiling, out="y.zarr", run_dir="run")
    Path("trap").unlink()
    for chunk in Path().glob(".y.zarr*/store/c/*/0/0/0") if purged else ():
        chunk.unlink()
    result = infer(volume, logged, ["cpu"], tiling=tiling, out="y.zarr", run_dir="run")
    np.testing.assert_array_equal(result, infer(volume, by_place, ["cpu"], tiling=tiling))
    assert ("blocks are reused" in capfd.readouterr().err) != purged
