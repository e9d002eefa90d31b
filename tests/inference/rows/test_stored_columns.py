import fcntl
from pathlib import Path

import numpy as np

from gpujobs.inference.rows import stored_columns
from gpujobs.inference.rows.stored_columns import Hole, Stored, copy_into
from gpujobs.log.files import lock_request
from gpujobs.scheduler.shared_memory import write_all


def test_rows_are_copied_under_a_lock_of_their_own_bytes_as_nfs_needs(monkeypatch):
    def write(fd, data, offset):
        with open("result", "rb") as other:
            kinds = [lock_request(other.fileno(), fcntl.F_OFD_GETLK, fcntl.F_RDLCK, n, 1) for n in range(12)]
        held.extend(n for n, kind in enumerate(kinds) if kind == fcntl.F_WRLCK)
        write_all(fd, data, offset)

    held = []
    monkeypatch.setattr(stored_columns, "write_all", write)
    Path("part").write_bytes(b"abcd")
    Path("result").write_bytes(b"." * 12)
    assert copy_into("result", 3, np.dtype("u1"), Hole(1, Stored(Path("part"), 0, (2, 2), np.dtype("u1"))))
    assert held == [5, 6, 7, 8] and Path("result").read_bytes() == b".....abcd..."
