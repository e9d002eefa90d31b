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


def test_meshnet_in_probed_tiles_scores_as_one_whole_pass_does():
    import nibabel

    from tests.kernels.nets import meshnet

    def read(name):
        image = nibabel.load(DATA / f"mni152/{name}.nii.gz")
        turn = nibabel.orientations.ornt_transform(
            nibabel.io_orientation(image.affine), nibabel.orientations.axcodes2ornt("LIA")
        )
        return nibabel.orientations.apply_orientation(np.asarray(image.dataobj), turn)

    model = Model(
        meshnet(np.load(DATA / "models/meshnet/weights.npz")), normalize="minmax", activation="argmax"
    )
    labels = infer(read("t1"), model, CPUS, tiling=Tiles(size=(200, 200, 120)), run_dir="run")
    assert json.loads(Path("run/manifest.json").read_text())["layout"]["halo"] == [46] * 3
    for label, name, dice in ((1, "wm", 0.869), (2, "gm", 0.821)):
        found, truth = labels == label, read(name) > 127
        assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) == pytest.approx(dice, abs=1e-3)


@pytest.mark.parametrize("tiling", [None, Tiles(halo=32)])
def test_the_nuclei_model_gives_its_makers_output(tiling):
    folder = DATA / "models/nuclei"
    model = Model(next(folder.glob("*.onnx")), normalize="zscore", activation="sigmoid")
    result = infer(np.load(folder / "test_input.npy")[0, 0], model, ["cpu"], tiling=tiling)
    np.testing.assert_allclose(result, np.load(folder / "test_output.npy")[0, 0], atol=1e-5)
