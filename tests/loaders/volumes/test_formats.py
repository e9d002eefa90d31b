"""What follows from the table of formats."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gpujobs import InputError
from gpujobs.loaders.volumes import ResultSpec, formats, open_volume, plan_result
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.loaders.volumes.source import Header
from gpujobs.loaders.volumes.writer import FileWriter


class SquareWriter(FileWriter):
    def _lay_out(self, path):
        path.write_bytes(bytes(self.nbytes))

    def _locate(self, path):
        return RawArray.checked(path, 0, (4, 4), "u1")


def test_a_new_format_needs_only_its_module_and_its_row(monkeypatch):
    module = SimpleNamespace(
        read_header=lambda path, dataset: (RawArray.checked(path, 0, (4, 4), "u1"), Header()),
        SquareWriter=SquareWriter,
    )
    monkeypatch.setitem(sys.modules, "gpujobs.loaders.volumes.square", module)
    monkeypatch.setitem(formats._BY_SUFFIX, ".sq", formats.Format("square", ".sq", "square.SquareWriter"))
    Path("in.sq").write_bytes(bytes(range(16)))
    volume, box = open_volume(*formats.volumes_in(Path())), np.s_[:, :]
    writer = plan_result(Path("out.sq"), ResultSpec((4, 4), "u1"), volume, "token")
    writer.create()
    writer.write(box, volume.read(box) + 1)
    writer.finish()
    assert Path("out.sq").read_bytes() == bytes(range(1, 17))


def test_a_folder_lists_its_volumes_by_number_and_a_store_is_one_volume():
    Path("scans/store").mkdir(parents=True)
    with pytest.raises(InputError, match=r"no volume in the folder scans: .*\.nii\.gz"):
        formats.volumes_in(Path("scans"))
    for name in ("s10.npy", "s2.NII.gz", "._s1.npy", "notes.txt", "store/zarr.json", "store/s3.npy"):
        Path("scans", name).touch()
    assert [path.name for path in formats.volumes_in(Path("scans"))] == ["s2.NII.gz", "s10.npy", "store"]
    assert formats.volumes_in(Path("scans/store")) == [Path("scans/store")]
