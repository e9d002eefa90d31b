"""Against `nnUNetPredictor`, from file to file. `ARGS=-s` shows each share of equal voxels."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
import torch
from PIL import Image

import gpujobs
from gpujobs.cli import main
from tests.nnunet_folders import architecture, body, edit_plans, save_scan, write_folder
from tests.support import DATA, needs_data

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Detected old nnU-Net plans")
TARGET = 0.998
SHAPE, ISOTROPIC, THICK = (44, 40, 36), (0.9, 0.9, 0.9), (0.8, 0.8, 4.0)
FLAT = {"name": "2d", "patch": (16, 24), "spacing": (1.0, 1.2), "mirror": (0, 1)}
REGIONS = {
    "labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "centre": 3},
    "classes": 3,
    "dataset": {"regions_class_order": [1, 3, 2]},
}


@pytest.fixture(autouse=True)
def without_timm(monkeypatch):
    """nnU-Net imports all trainers and networks to find one, and these need timm."""
    for name, classes in {"primus": ("", "V2B", "V2L", "V2M", "V2S"), "dinov2_eva": ()}.items():
        module = Mock(spec=[f"Primus{ending}" for ending in classes])
        monkeypatch.setitem(sys.modules, f"dynamic_network_architectures.architectures.{name}", module)


def theirs(folder, files, folds=None, probabilities=False, **options):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(
        device=torch.device("cpu"), perform_everything_on_device=False, allow_tqdm=False, **options
    )
    predictor.initialize_from_trained_model_folder(str(folder), folds)
    predictor.predict_from_files_sequential([list(map(str, files))], ["./theirs"], probabilities)
    return Path("theirs" + predictor.dataset_json["file_ending"])


def read(path):
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path)))


def compare(folder, files, *flags, varied=0.05, **options):
    expected = theirs(folder, files, **options)
    out = expected.with_name(expected.name.replace("theirs", "ours"))
    given = [*map(str, files), "--model", str(folder), "--devices", "0", "1", "-o", str(out)]
    assert main(["infer", *given, *flags]) == 0
    found, expected = read(out), read(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    shares = np.unique(expected, return_counts=True)[1] / expected.size
    equal = (found == expected).mean()
    print(f"\nEQUAL {equal:.5f} with shares {np.sort(shares)[::-1][:4].round(2)}", end=" ")
    print(os.environ["PYTEST_CURRENT_TEST"].partition("::")[2])
    assert np.sort(shares)[:-1].sum() > varied, "the labels are too uniform to show anything"
    assert equal >= TARGET


def both(**changes):
    """Entries for both directions of resampling."""
    return {f"resampling_fn_{of}{end}": v for of in ("data", "probabilities") for end, v in changes.items()}


CASES = {
    "plain": {},
    "residual": {"residual": True, "widths": (4, 8, 8)},
    "2d": FLAT,
    "2d transposed": FLAT | {"plans": {"transpose_forward": [2, 0, 1]}},
    "transposed": {"plans": {"transpose_forward": [1, 2, 0]}},
    "thick plans": {"spacing": (3.5, 0.7, 0.7)},
    "two coarse axes": {"spacing": (2.0, 2.0, 0.6)},
    "larger window": {"patch": (48, 20, 40)},
    "folds": {"folds": (0, 1, 3), "mirror": (0, 1)},
    "no mirroring": {"mirror": None, "trainer": "nnUNetTrainerNoMirroring"},
    "masked": {"masked": True},
    "ct": {"schemes": ["CTNormalization"], "masked": True},
    "rescaled": {"schemes": ["RescaleTo01Normalization"]},
    "not normalised": {"schemes": ["NoNormalization"]},
    "regions": REGIONS,
    "ignore": {"labels": {"background": 0, "a": 1, "b": 2, "ignore": 3}, "classes": 3},
    "300 labels": {"labels": 300, "widths": (8, 8), "mirror": None},
    "nibabel": {"plans": {"image_reader_writer": "NibabelIO"}},
    "torch": {"configuration": both(**{"": "resample_torch_fornnunet", "_kwargs": {"is_seg": False}})},
    "linear z": {"configuration": both(_kwargs={"order": 1, "order_z": 1, "force_separate_z": True})},
    "never separate": {"configuration": both(_kwargs={"order": 1})},
}


@pytest.mark.parametrize("spacing", [ISOTROPIC, THICK], ids=["isotropic", "thick"])
@pytest.mark.parametrize("case", CASES)
def test_labels_equal_the_predictors(case, spacing):
    shape = SHAPE if spacing == ISOTROPIC else (52, 46, 11)
    compare(write_folder(**CASES[case]), [save_scan(body(shape), spacing)])


@pytest.mark.parametrize("flat", [False, True])
def test_thick_slices_along_another_axis_than_the_training_scans(flat):
    compare(write_folder(**FLAT if flat else {}), [save_scan(body((10, 44, 40)), (5, 0.8, 0.8))])


@pytest.mark.parametrize("orientation", ["LPS", "PIL"])
@pytest.mark.parametrize(
    "reader", ["SimpleITKIO", "NibabelIO", "SimpleITKIOWithReorient", "NibabelIOWithReorient"]
)
def test_readers(reader, orientation):
    folder = write_folder(plans={"image_reader_writer": reader, "transpose_forward": [2, 0, 1]})
    compare(folder, [save_scan(body(SHAPE), (0.8, 1.1, 1.4), orientation=orientation)])


def test_a_file_for_each_channel_with_its_own_scheme():
    folder = write_folder(schemes=["ZScoreNormalization", "CTNormalization"], masked=True)
    parts = [np.roll(body(SHAPE, seed), 2 * seed, 0) for seed in range(2)]
    compare(folder, [save_scan(part, THICK, f"scan_000{i}.nii.gz") for i, part in enumerate(parts)])


def test_options():
    folder, files = write_folder(folds=(0, 1, "all")), [save_scan(body(SHAPE), ISOTROPIC)]
    compare(folder, files, "--no-tta", "--overlap", "0.2", use_mirroring=False, tile_step_size=0.8)
    compare(folder, files, "--folds", "1", "all", "--blend", "constant", folds=(1, "all"), use_gaussian=False)


@pytest.mark.parametrize(("case", "activation"), [("plain", "softmax"), ("regions", "sigmoid")])
def test_probabilities(case, activation):
    folder, scan = write_folder(**CASES[case]), save_scan(body(SHAPE), THICK)
    theirs(folder, [scan], probabilities=True)
    gpujobs.infer(scan, gpujobs.Model(folder, activation=activation), [0], out="ours.nii")
    errors = abs(nibabel.load("ours.nii").get_fdata().T - np.load("theirs.npz")["probabilities"])
    assert errors.mean() < 2e-4 and np.percentile(errors, 99.9) < 5e-3


def test_inherited_and_older_plans():
    def older(own, configurations):
        sizes = own.pop("architecture")["arch_kwargs"]
        configurations["3d_fullres"] = own | {
            "spacing": [1, 1, 1],
            "UNet_class_name": "ResidualEncoderUNet",
            "UNet_base_num_features": 4,
            "unet_max_num_features": 10,
            "n_conv_per_stage_encoder": sizes["n_blocks_per_stage"],
            "n_conv_per_stage_decoder": sizes["n_conv_per_stage_decoder"],
            "num_pool_per_axis": [2, 2, 2],
            "pool_op_kernel_sizes": sizes["strides"],
            "conv_kernel_sizes": sizes["kernel_sizes"],
        }
        configurations["3d_lowres"] = {"inherits_from": "3d_fullres", "spacing": [2, 1.7, 1.7]}

    folder = write_folder(name="3d_lowres", widths=(4, 8, 10), residual=True)
    edit_plans(folder, older, "3d_lowres")
    compare(folder, [save_scan(body(SHAPE), ISOTROPIC)])


def test_the_trainer_with_batch_norm():
    described = architecture((8, 12, 16), (4, 8))
    described["arch_kwargs"]["norm_op"] = "torch.nn.BatchNorm3d"
    folder = write_folder(trainer="nnUNetTrainerBN", configuration={"architecture": described})
    edit_plans(folder, lambda own, _: own.update(architecture=architecture((8, 12, 16), (4, 8))))
    for saved in folder.glob("*/*.pth"):  # without statistics of its own it would give one label
        checkpoint = torch.load(saved, weights_only=False)
        for name, value in checkpoint["network_weights"].items():
            if name.endswith("running_var"):
                value.fill_(0.1)
        torch.save(checkpoint, saved)
    compare(folder, [save_scan(body(SHAPE), ISOTROPIC)])


def test_every_trainer_of_nnunets_is_known_or_refused(capsys):
    import re

    import nnunetv2

    from gpujobs.kernels.sources.nnunet.network import network_of

    code = "".join(path.read_text() for path in Path(nnunetv2.__file__).parent.glob("training/**/*.py"))
    trainers = re.findall(r"^class (nnUNet_?Trainer\w*)", code, re.M)
    for trainer in trainers:
        network_of({"patch_size": [8, 8], "architecture": architecture((8, 8), (4, 8))}, trainer, 1, 2, False)
    assert len(trainers) > 50 and not capsys.readouterr().err


@pytest.mark.parametrize("colour", [False, True])
def test_photographs(colour):
    schemes = ["RGBTo01Normalization"] * 3 if colour else ["ZScoreNormalization"]
    plans = {"image_reader_writer": "NaturalImage2DIO", "original_median_shape_after_transp": [1, 70, 90]}
    options = FLAT | {"spacing": (1, 1), "dataset": {"file_ending": ".png"}}
    pixels = np.stack([body((70, 90), seed) // 4 for seed in range(len(schemes))], -1).astype(np.uint8)
    Image.fromarray(pixels.squeeze()).save("scan_0000.png")
    compare(write_folder(schemes=schemes, masked=True, plans=plans, **options), ["scan_0000.png"])


@pytest.mark.parametrize("spacing", [None, (4, 0.7, 0.9)])
def test_tiff_stacks(spacing):
    tifffile.imwrite("scan_0000.tif", body((14, 40, 36)), resolution=(5, 5))
    if spacing:
        Path("scan.json").write_text(json.dumps({"spacing": spacing}))
    folder = write_folder(plans={"image_reader_writer": "Tiff3DIO"}, dataset={"file_ending": ".tif"})
    compare(folder, ["scan_0000.tif"])


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".nii.gz"])
def test_files_that_itk_wrote(suffix, rank):
    image = SimpleITK.GetImageFromArray(body((20, 60, 50)[-rank:]))
    image.SetSpacing((0.7, 0.9, 3.0)[:rank])
    SimpleITK.WriteImage(image, f"scan_0000{suffix}")
    compare(write_folder(**FLAT, dataset={"file_ending": suffix}), [f"scan_0000{suffix}"])


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIO"])
def test_a_scan_in_micrometres(reader):
    size = 800 if reader == "SimpleITKIO" else 0.8  # which alone heeds the unit
    image = nibabel.Nifti1Image(body(SHAPE), np.diag([size, size, size, 1]))
    image.header.set_xyzt_units("micron")
    nibabel.save(image, "scan_0000.nii.gz")
    compare(write_folder(plans={"image_reader_writer": reader}), ["scan_0000.nii.gz"])


@needs_data
def test_a_real_ct():
    folder = write_folder(schemes=["CTNormalization"], patch=(32, 48, 48), spacing=(5, 4, 4), mirror=(0,))
    plans = json.loads((folder / "plans.json").read_text())
    plans["foreground_intensity_properties_per_channel"]["0"]["percentile_00_5"] = -500
    (folder / "plans.json").write_text(json.dumps(plans))
    Path("scan_0000.nii.gz").symlink_to(DATA / "ct" / "abdomen.nii.gz")
    compare(folder, ["scan_0000.nii.gz"])


_TRAIN = """
import os
import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api as api
from nnunetv2.run.run_training import get_trainer_from_args

if __name__ == "__main__":
    api.extract_fingerprints([4], num_processes=1)
    api.plan_experiments([4])
    api.preprocess([4], configurations=["2d"], num_processes=[1])
    os.environ["nnUNet_n_proc_DA"] = "0"
    torch.manual_seed(0)
    trainer = get_trainer_from_args("4", "2d", 0, device=torch.device("cpu"))
    trainer.configuration_manager.configuration["batch_size"] = 8
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 1, 500, 1
    trainer.run_training()
"""


@needs_data
@pytest.mark.timeout(1200)
def test_a_folder_from_its_own_planner_and_trainer():
    raw, scans = Path("raw/Dataset004_Hippocampus"), sorted((DATA / "hippocampus" / "images").iterdir())
    for part, source, ending in (("imagesTr", "images", "_0000.nii.gz"), ("labelsTr", "labels", ".nii.gz")):
        (raw / part).mkdir(parents=True)
        for scan in scans[:10]:
            (raw / part / scan.name.replace(".nii.gz", ending)).symlink_to(
                scan.parents[1] / source / scan.name
            )
    labels = {"background": 0, "anterior": 1, "posterior": 2}
    dataset = {"channel_names": {"0": "MRI"}, "labels": labels, "numTraining": 10, "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(dataset))
    Path("train.py").write_text(_TRAIN)
    places = {f"nnUNet_{name}": os.path.abspath(name) for name in ("raw", "preprocessed", "results")}
    subprocess.run([sys.executable, "train.py"], env=os.environ | places, check=True)
    (folder,) = Path("results").glob("*/*__2d")
    values = np.asarray(nibabel.load(scans[-1]).dataobj, np.float32)
    compare(folder, [save_scan(values)], varied=0.01)
    compare(folder, [save_scan(values[:, :, ::4], (1.1, 0.9, 4))], varied=0.01)
