import json
from pathlib import Path

import numpy as np
import pytest

from gpujobs import Model, Tiles, infer
from tests.inference.models import CPUS, blobs_by_scipy
from tests.support import DATA, command, needs_data

pytestmark = needs_data


def test_the_main_command_on_a_ct_equals_scipy_on_any_number_of_workers():
    volume = np.load(DATA / "ct/stent.npz")["arr_0"]
    np.save("volume.npy", volume)
    result = command("infer", "volume.npy", "--devices", 1, 2, 3, "--threads", 1).stdout.splitlines()[-1]
    expected = blobs_by_scipy(volume)
    assert abs(np.load(result) - expected).max() < 1e-4 * np.ptp(expected)
    infer("volume.npy", device_list=["cpu"], threads=1, out="one.npy")
    assert Path("one.npy").read_bytes() == Path(result).read_bytes()


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


def test_meshnet_in_probed_tiles_scores_as_one_whole_pass_does_and_takes_thick_slices():
    import nibabel

    from tests.kernels.nets import meshnet
    from tests.loaders.volumes.test_resampling import stored_as

    images = {
        name: stored_as(nibabel.load(DATA / f"mni152/{name}.nii.gz"), "LPS") for name in ("t1", "wm", "gm")
    }
    images["t1"].to_filename("thin.nii")
    images["t1"].slicer[:, :, ::2].to_filename("thick.nii")
    network = meshnet(np.load(DATA / "models/meshnet/weights.npz"))
    model = Model(network, orientation="LIA", spacing=1, normalize="minmax", activation="argmax")
    labels = infer("thin.nii", model, CPUS, tiling=Tiles(size=(200, 200, 120)), run_dir="run")
    assert json.loads(Path("run/manifest.json").read_text())["layout"]["halo"] == [46] * 3
    thick = infer("thick.nii", model, ["cpu"], tiling=Tiles(46, 240, 1))
    for label, name, expected in ((1, "wm", 0.869), (2, "gm", 0.821)):
        assert dice(labels == label, np.asarray(images[name].dataobj) > 127) == pytest.approx(
            expected, abs=1e-3
        )
        assert dice(labels[:, :, ::2] == label, thick == label) > 0.95


@pytest.mark.parametrize("tiling", [None, Tiles(halo=32)])
def test_the_nuclei_model_gives_its_makers_output(tiling):
    folder = DATA / "models/nuclei"
    model = Model(next(folder.glob("*.onnx")), normalize="zscore", activation="sigmoid")
    result = infer(np.load(folder / "test_input.npy")[0, 0], model, ["cpu"], tiling=tiling)
    np.testing.assert_allclose(result, np.load(folder / "test_output.npy")[0, 0], atol=1e-5)
