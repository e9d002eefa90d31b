"""A run over rows of version 1, with a bad row among its parts."""

import shutil
from pathlib import Path

from gpujobs import map_batches


def run(folder):
    Path("rows.txt").write_bytes(b"\n".join(b"\xff" if n == 40 else b"%d" % n for n in range(70)))
    return map_batches(list, "rows.txt", ["cpu"], batch_size=8, threads=1, on_error="collect", run_dir=folder)


def test_its_rows_are_reused(capsys):
    found = run(shutil.copytree(Path(__file__).with_name("rows-1"), "run"))
    assert found == [None if n == 40 else str(n) for n in range(70)]
    assert "reusing 70 of 70 rows" in capsys.readouterr().err
