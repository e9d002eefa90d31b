"""Bundles against MONAI's transforms run by hand. tests/published compares with the bundle's own run."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
import yaml
from monai import transforms
from monai.inferers import sliding_window_inference

from gpujobs import InputError, Model, infer
from gpujobs.kernels.sources.monai_bundle.config import Config
from gpujobs.kernels.sources.monai_bundle.entries import Code
from gpujobs.kernels.sources.packages import Package
from gpujobs.kernels.sources.resolve import resolve
from tests.monai_bundles import ARGMAX, RESAMPLE, SOFTMAX, back, image, network, pred, write_bundle
from tests.nnunet_folders import body, save_scan

pytestmark = pytest.mark.filterwarnings("ignore")
LARGEST = pred("KeepLargestConnectedComponentd")
INNER = {
    "_target_": "CheckpointLoader",
    "load_path": "models/model.pt",
    "load_dict": {"model": "@network_def"},
}


def by_hand(scan):
    before = transforms.Compose(
        [
            transforms.LoadImage(ensure_channel_first=True),
            transforms.Orientation("RAS"),
            transforms.Spacing(RESAMPLE["pixdim"]),
            transforms.ScaleIntensityRange(100, 500, 0, 1, clip=True),
        ]
    )
    values = before(scan)
    with torch.no_grad():
        scores = sliding_window_inference(values[None], 16, 4, network())[0].softmax(0)
    return before.inverse(scores).argmax(0).numpy()


def test_a_zipped_bundle_in_yaml_gives_monais_labels_on_any_devices():
    scan = save_scan(body((30, 28, 12)), (0.8, 0.9, 3), "scan.nii.gz", "PIL")
    config = write_bundle() / "configs/inference.json"
    config.with_suffix(".yaml").write_text(yaml.safe_dump(json.loads(config.read_text())))
    config.unlink()
    shutil.make_archive("spleen", "zip", ".", "bundle")
    one, two = (infer(scan, "spleen.zip", ["cpu"] * n, threads=1, out=f"{n}.nii") for n in (1, 2))
    expected = by_hand(scan)
    assert np.array_equal(one, two) and one.dtype == np.uint8 and len(np.unique(expected)) == 3
    assert (one == expected).mean() > 0.999
    assert np.array_equal(nibabel.load("1.nii").affine, nibabel.load(scan).affine)


def test_the_qform_counts_where_the_sform_has_other_voxel_sizes(capsys):
    values = body((30, 28, 12))
    header = nibabel.Nifti1Image(values, np.diag([1.4, 1.2, 2, 1])).header
    header.set_qform(np.diag([-0.8, 0.9, 3, 1]), "scanner")
    nibabel.save(nibabel.Nifti1Image(values, None, header), "scan.nii")
    found = infer("scan.nii", write_bundle(), ["cpu"])
    assert (found == by_hand("scan.nii")).mean() > 0.999
    assert "its qform counts" in capsys.readouterr().err


def test_preprocessing_under_another_key_is_not_skipped():
    config = write_bundle() / "configs/inference.json"
    config.write_text(config.read_text().replace('"keys": "image"', '"keys": "img"'))
    with pytest.raises(InputError, match="none of its preprocessing is for the key 'image'"):
        resolve(config.parents[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"before": [image("GaussianSmoothd")]}, "GaussianSmoothd .* isn't supported"),
        ({"before": [image("Lambdad", func="$lambda x: x")]}, "Lambdad"),
        ({"before": [RESAMPLE | {"mode": "bicubic"}]}, "Spacingd .* with mode=bicubic"),
        ({"before": [RESAMPLE | {"pixdim": [1, 1, np.nan]}]}, "pixdim is empty or not finite"),
        ({"before": [RESAMPLE | {"novelty": 1}]}, "with novelty=1"),
        ({"before": [RESAMPLE | {"pixdim": "$numpy.ones(3)"}]}, r"with pixdim=\$numpy"),
        ({"after": [SOFTMAX, back(), ARGMAX, LARGEST]}, "KeepLargestConnectedComponentd.*--activation"),
        ({"after": [back() | {"transform": "preprocessing"}]}, "Invertd .* another transform"),
        ({"inferer": {"mode": "gaussian", "sigma_scale": 0.5}}, "sigma_scale=0.5"),
        ({"inferer": {"_target_": "scripts.Inferer"}}, "scripts.Inferer"),
        ({"initialize": ["$@network.train()"]}, r"@network.train\(\)"),
        ({"initialize": []}, "loads no weights"),
        ({"inferer": {"_requires_": ["$scripts.patch()"]}}, r"scripts\.patch"),
        (
            {"network": "$torch.nn.Sequential(@network_def)", "loader": INNER},
            "CheckpointLoader .* own network",
        ),
        ({"run": ["$scripts.main()"]}, "scripts.main"),
        ({"sizes": "%../beside.json::sizes"}, "outside it"),
    ],
)
def test_what_cant_be_honoured_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        resolve(write_bundle(**changes))


def test_an_activation_does_without_the_postprocessing_and_says_so(capsys):
    bundle = write_bundle(after=[SOFTMAX, back(), ARGMAX, LARGEST])
    assert resolve(Model(bundle, activation="argmax")).postprocess(None).activation == "argmax"
    assert "KeepLargestConnectedComponentd" in capsys.readouterr().err


@pytest.mark.parametrize("resampling", [[], [RESAMPLE]])
def test_a_note_says_where_monai_would_postprocess_the_padding(resampling, capsys):
    before = [image("CropForegroundd", source_key="image"), *resampling]
    resolve(write_bundle(before=before, after=[back(), SOFTMAX, ARGMAX]))
    assert not capsys.readouterr().err
    regions = [back(), pred("Activationsd", sigmoid=True), pred("AsDiscreted", threshold=0.5)]
    resolve(write_bundle(before=before, after=regions))
    assert "outside the foreground" in capsys.readouterr().err


def test_a_network_of_code_without_weights_gets_a_note(capsys):
    resolve(Model(write_bundle(network="$torch.nn.Sequential(@network_def)", initialize=[]), trust_code=True))
    assert "they are random unless" in capsys.readouterr().err


def test_its_own_network_runs_only_if_it_is_trusted():
    bundle = write_bundle(before=[], after=[], network_def={"_target_": "scripts.nets.Double"})
    (bundle / "scripts").mkdir()
    (bundle / "scripts/nets.py").write_text(
        f"import torch\nopen({str(Path('ran').absolute())!r}, 'w').close()\n"
        "Double = lambda: torch.nn.Conv3d(1, 1, 1, bias=False)"
    )
    torch.save({"model": {"weight": torch.full((1,) * 5, 2.0)}}, bundle / "models/model.pt")
    values, files = body((20, 18, 16)), sorted(bundle.rglob("*"))
    with pytest.raises(InputError, match=r"scripts\.nets\.Double.*--trust-code"):
        infer(values, bundle, ["cpu"])
    assert not Path("ran").exists()
    assert np.array_equal(infer(values, Model(bundle, trust_code=True), ["cpu"]), 2 * values)
    assert sorted(bundle.rglob("*")) == files


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$[1.5] * 3 if @sizes#window > 8 else None", [1.5] * 3),
        ("$os.path.join(@bundle_root, 'models', 'a' + '.pt')", "./models/a.pt"),
        ("$@sizes['window'] // 2", 8),
        ("%sizes::window", 16),
        ("$numpy.float32", "float32"),
        ("$open('ran', 'w')", Code),
        ("$[0] * 10**12", Code),
        ("@entry", Code),
    ],
)
def test_expressions_are_read_and_never_run(text, value):
    found = Config(Package(write_bundle(entry=text))).get("entry")
    assert isinstance(found, Code) if value is Code else found == value
    assert not Path("ran").exists()
