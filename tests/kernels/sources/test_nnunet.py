"""nnU-Net folders, as far as that needs no nnunetv2. tests/published compares with its predictor."""

import itertools
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

from gpujobs import InputError, Model, infer
from gpujobs.cli import main
from gpujobs.kernels.sources.resolve import resolve
from tests.loaders.volumes.dicom_samples import series
from tests.nnunet_folders import architecture, body, network, save_scan, write_folder


def test_one_window_is_the_mean_of_folds_and_allowed_mirrors_over_the_crop():
    values = np.pad(
        np.random.default_rng(0).uniform(1, 9, (16, 12, 8)).astype("f4"), [(2, 1), (0, 3), (1, 0)]
    )
    folder, scan = write_folder(spacing=(1, 1, 1), folds=(0, 2), mirror=(0, 2)), save_scan(values)
    inner = values[2:-1, :-3, 1:].T
    x = torch.from_numpy((inner - inner.mean()) / inner.std())[None, None]
    nets = [network(architecture((8, 12, 16), (4, 8)), 1, 3, fold) for fold in (0, 2)]
    passes = [net(x.flip(axes)).flip(axes) for net, axes in itertools.product(nets, [(), (2,), (4,), (2, 4)])]
    expected = np.zeros((3, *values.shape), "f4")
    expected[0] = 1
    expected[:, 2:-1, :-3, 1:] = torch.cat(passes).mean(0).softmax(0).detach().numpy().transpose(0, 3, 2, 1)
    np.testing.assert_allclose(infer(scan, Model(folder, activation="softmax"), ["cpu"]), expected, atol=1e-4)
    assert (infer(scan, folder, ["cpu"]) == expected.argmax(0)).mean() > 0.999


def test_thick_slices_give_the_same_bytes_on_any_devices_and_in_a_region():
    folder, scan = write_folder(mirror=None, masked=True), save_scan(body((36, 30, 9)), (0.8, 0.8, 4))
    one, three = (infer(scan, folder, ["cpu"] * n, threads=1) for n in (1, 3))
    assert np.array_equal(one, three) and len(np.unique(one)) == 3
    roi = np.s_[:20, 11:, 3:7]
    assert np.array_equal(infer(scan, folder, ["cpu"], threads=1, roi=roi), one[roi])


def test_a_dicom_series_gives_what_its_nifti_does():
    series("ct", body((24, 20, 10)))
    command = ["infer", "--model", str(write_folder(mirror=None)), "--devices", "cpu", "-o"]
    assert main([*command, "seg.nii.gz", "ct"]) == 0
    infer("ct", lambda x: x, ["cpu"], out="ct.nii")
    assert main([*command, "again.nii.gz", "ct.nii"]) == 0
    found, expected = (nibabel.load(name) for name in ("seg.nii.gz", "again.nii.gz"))
    assert found.get_fdata().any() and np.array_equal(found.dataobj, expected.dataobj)


def test_a_missing_or_a_spare_channel_file_is_named(capsys):
    one, two = (write_folder(f"model{n}", mirror=None, schemes=["ZScoreNormalization"] * n) for n in (1, 2))
    files = [str(save_scan(body((16, 12, 8)), (1, 1, 1), f"case_000{n}.nii.gz")) for n in range(2)]
    assert main(["infer", files[0], "--model", str(two), "--devices", "cpu"]) == 2
    assert "unless its files _0000, _0001 and so on are all given" in capsys.readouterr().err
    assert main(["infer", *files, "--model", str(one), "--devices", "cpu"]) == 0
    assert "are separate scans, since the model takes 1 channel" in capsys.readouterr().err


def test_folds_are_chosen_as_nnunet_does(capsys):
    folder = write_folder(folds=(0, 10, 2, "all"))
    write_folder(folds=(3,), checkpoint="checkpoint_best.pth")

    def folds(**options):
        return [member.weights.parent.name for member in resolve(Model(folder, **options)).members]

    assert folds() == ["fold_0", "fold_2", "fold_10"]
    assert "for want of a checkpoint_final.pth: fold_3" in capsys.readouterr().err
    assert folds(folds=["all", 3]) == ["fold_all", "fold_3"]
    with pytest.raises(InputError, match="has no fold 1; choose from"):
        folds(folds=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "3d_cascade_fullres", "configuration": {"previous_stage": "3d_lowres"}}, "is a cascade"),
        ({"schemes": ["MyNormalization"]}, "normalisation MyNormalization"),
        ({"configuration": {"preprocessor_name": "Mine"}}, "preprocessor Mine"),
        ({"configuration": {"resampling_fn_data": "mine"}}, "resampling function mine"),
        ({"plans": {"image_reader_writer": "Mine"}}, "reader Mine"),
        ({"trainer": "nnUNet_Primus_S_Trainer"}, "another network"),
        ({"dataset": {"labels": None}}, "not as nnU-Net writes it"),
        ({"dataset": {"labels": {"background": 0, "a": np.inf}}}, "not as nnU-Net writes it"),
        ({"dataset": {"channel_names": {}}}, "names no channel"),
    ],
)
def test_what_isnt_supported_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        resolve(write_folder(**changes))


def test_plans_that_name_foreign_code_need_trust():
    plans = write_folder() / "plans.json"
    plans.write_text(plans.read_text().replace("torch.nn.LeakyReLU", "their.Activation"))
    with pytest.raises(InputError, match=r"their\.Activation.*--trust-code"):
        resolve(plans.parent)


def test_a_folder_above_or_within_says_which_to_give():
    folder = write_folder("results/Dataset001_Random/nnUNetTrainer__nnUNetPlans__3d_fullres")
    for near in ("results", folder.parent, folder / "fold_0"):
        with pytest.raises(InputError, match=str(folder.name)):
            resolve(near)
    shutil.copytree(folder / "fold_0", Path("copied/fold_0"))
    with pytest.raises(InputError, match=r"not their plans\.json"):
        resolve("copied")
