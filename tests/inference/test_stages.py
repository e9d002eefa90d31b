"""A run continues after the last stage that is done, wherever it was stopped."""

from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from gpujobs import Model, Points, Tiles, infer
from gpujobs.inference.manifest import Manifest
from gpujobs.inference.stages.compute_blocks import ComputeBlocks
from gpujobs.inference.volume_run import STAGES
from tests.inference.models import noise


def shifted(x):
    return np.concatenate([x[..., :1], x[..., :-1]], axis=-1) + x


def run():
    model = Model(shifted, normalize="zscore")
    return infer(noise(24, 24), model, ["cpu"], tiling=Tiles(size=12), out="result.npy", run_dir="run")


def test_every_record_has_a_name_of_its_own():
    names = [each.name for kind in (Manifest, *STAGES) for each in fields(kind)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("stopped", STAGES, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("moment", ["before", "after"])
def test_stopped_at_any_stage_it_repeats_none_that_was_recorded(stopped, moment, monkeypatch):
    ran = []

    def watched(original):
        def stage_run(stage, volume_run):
            stops = type(stage) is stopped and "stopped" not in ran
            if not (stops and moment == "before"):
                original(stage, volume_run)
            ran.append("stopped" if stops else type(stage).__name__)
            if stops:
                raise KeyboardInterrupt

        return stage_run

    for kind in STAGES:
        monkeypatch.setattr(kind, "run", watched(kind.run))
    with pytest.raises(KeyboardInterrupt):
        run()
    result, stop, volume = run(), ran.index("stopped"), noise(24, 24)
    np.testing.assert_allclose(result, shifted((volume - volume.mean()) / volume.std()), atol=1e-5)
    # Blocks are recorded one by one, and the background and a preview not at all.
    assert set(ran[:stop]) & set(ran[stop:]) <= {
        "ComputeBlocks",
        "FillBackground",
        "AssembleChunks",
        "BuildPyramid",
        "DrawPreview",
    }
    assert sorted(path.name for path in Path().iterdir()) == ["result.npy", "run"]


def test_a_grid_run_removes_the_files_of_a_points_run_that_it_supersedes(monkeypatch):
    def stopped(stage, volume_run):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ComputeBlocks, "run", stopped)
        infer(noise(24, 24), shifted, ["cpu"], tiling=Points([[5, 5]], 4), out="result.npy", run_dir="run")
    run()
    assert sorted(path.name for path in Path().iterdir()) == ["result.npy", "run"]
