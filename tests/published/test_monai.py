"""Against `monai.bundle.run`, from file to file."""

import nibabel
import numpy as np
import pytest
from monai.bundle import run
from scipy.spatial.transform import Rotation

from gpujobs.cli import main
from tests.monai_bundles import ARGMAX, RESAMPLE, SOFTMAX, TURN, WINDOW, back, image, pred, write_bundle
from tests.nnunet_folders import body, save_scan
from tests.support import DATA, needs_data

pytestmark = pytest.mark.filterwarnings("ignore")
CROP = image("CropForegroundd", source_key="image", allow_smaller=True)
SIGMOID, HALF = pred("Activationsd", sigmoid=True), pred("AsDiscreted", threshold=0.5)


def normalised(name, **arguments):
    return {"before": [TURN, RESAMPLE, image(name, **arguments)]}


CASES = {
    "scores come back": {"inferer": {"overlap": 0.5}},
    "labels come back": {
        "before": [
            TURN,
            RESAMPLE,
            image("NormalizeIntensityd", nonzero=True),
            image("ScaleIntensityd", minv=-1),
        ],
        "after": [SOFTMAX, ARGMAX, back(nearest=True)],
        "inferer": {"mode": "gaussian", "padding_mode": "replicate", "roi_size": [16, 16, 32]},
    },
    "probabilities": {"after": [SOFTMAX, back()]},
    "regions": {"after": [SIGMOID, back(), HALF]},
    "regions come back": {"after": [SIGMOID, HALF, back(nearest=True)]},
    "one hot": {"after": [back(), pred("AsDiscreted", argmax=True, to_onehot=3)]},
    "turned last": {"before": [WINDOW, RESAMPLE, image("Orientationd", axcodes="SPL")]},
    "only turned": {"before": [TURN, WINDOW]},
    "as stored": {"before": [image("NormalizeIntensityd")], "after": [ARGMAX]},
    "nearest": {"before": [TURN, image("Spacingd", pixdim=[1.6, 0.45, 3], mode="nearest"), WINDOW]},
    "zeros": {"before": [TURN, image("Spacingd", pixdim=[1.3, 1.1, 1.7], padding_mode="zeros"), WINDOW]},
    "cropped first": {"before": [WINDOW, CROP, TURN, RESAMPLE]},
    "cropped last": {"before": [TURN, RESAMPLE, WINDOW, CROP | {"margin": 2}]},
    "percentiles": normalised(
        "ScaleIntensityRangePercentilesd", lower=1, upper=99, b_min=0, b_max=2, clip=True
    ),
    "clipped": normalised("ClipIntensityPercentilesd", lower=60, upper=95),
    "fixed": normalised("NormalizeIntensityd", subtrahend=200, divisor=90, nonzero=True),
    "fixed, on voxels": {
        "before": [
            TURN,
            image("Spacingd", pixdim=[0.4, 0.45, 1.5]),
            image("NormalizeIntensityd", nonzero=True),
        ]
    },
    "threshold": normalised("ThresholdIntensityd", threshold=300, cval=250),
    "reflected": {"inferer": {"roi_size": [32, 16, 32], "padding_mode": "reflect"}},
    "slices": {
        "net": {"spatial_dims": 2},
        "inferer": {"_target_": "SliceInferer", "roi_size": [16, 16], "spatial_dim": 1},
    },
}


def compare(bundle):
    run(config_file=str(bundle / "configs/inference.json"), bundle_root=str(bundle))
    assert (
        main(["infer", "scan.nii.gz", "--model", str(bundle), "--devices", "0", "1", "-o", "ours.nii"]) == 0
    )
    ours, theirs = nibabel.load("ours.nii"), nibabel.load("theirs/scan.nii.gz")
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-3)
    found, expected = ours.get_fdata(), theirs.get_fdata()
    if (
        "NormalizeIntensityd" in (bundle / "configs/inference.json").read_text()
        and ours.get_data_dtype() == "u1"
    ):
        expected = np.unique(expected, return_inverse=True)[1]  # MONAI 1.6 undoes it on labels too
    assert found.shape == expected.shape and expected.std() > 0.1
    equal = (abs(found - expected) < 1e-3).mean()
    print(f"\nEQUAL {equal:.5f}")
    assert equal >= 0.999


@pytest.mark.parametrize(("orientation", "spacing"), [("RAS", (0.9, 0.9, 0.9)), ("PIL", (0.8, 0.9, 3.0))])
@pytest.mark.parametrize("case", CASES)
def test_results_equal_the_bundles_own(case, orientation, spacing):
    save_scan(body((40, 36, round(34 / spacing[2]))), spacing, "scan.nii.gz", orientation)
    compare(write_bundle(**CASES[case]))


@pytest.mark.parametrize("seed", range(3))
def test_an_oblique_scan(seed):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec(np.random.default_rng(seed).normal(0, 0.2, 3)).as_matrix() * (
        -0.8,
        0.9,
        2,
    )
    nibabel.save(nibabel.Nifti1Image(body((40, 36, 20)), affine), "scan.nii.gz")
    compare(write_bundle())


def test_channels_each_by_itself():
    save_scan(np.stack([body((30, 32, 20), seed) * (1 + seed) for seed in range(2)], -1), path="scan.nii.gz")
    before = [image("NormalizeIntensityd", nonzero=True, channel_wise=True)]
    compare(write_bundle(before=before, after=[SIGMOID, HALF], net={"in_channels": 2}))


@needs_data
def test_a_real_ct():
    nibabel.save(nibabel.load(DATA / "ct" / "abdomen.nii.gz"), "scan.nii.gz")
    before = [TURN, image("Spacingd", pixdim=[4, 4, 5]), WINDOW | {"a_min": -57, "a_max": 164}]
    compare(write_bundle(before=before, inferer={"roi_size": 32}))
