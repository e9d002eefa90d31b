import asyncio
import os

import pytest

from gpujobs.scheduler.dask import shared_paths


@pytest.mark.parametrize(("disk", "is_marked"), [(None, False), (("another boot", "8:1"), True)])
def test_only_two_disks_put_a_folder_that_looks_the_same_in_doubt(tmp_path, monkeypatch, disk, is_marked):
    """The client has the folder on a disk. A worker that mounts it has none, and a clone has its own."""
    real, asked = shared_paths._look, []
    monkeypatch.setattr(shared_paths, "_look", lambda path: real(path)._replace(disk=("boot", "8:1")))

    async def ask(method, paths):
        asked.extend(paths)
        return [real(path)._replace(disk=disk) if os.path.isdir(path) else None for path in paths]

    assert bool(asyncio.run(shared_paths.problem_with([str(tmp_path)], ask))) == is_marked
    assert len(asked) == 1 + is_marked
