"""nnU-Net result folders with random weights, written without nnunetv2, and scans to give them."""

import json
import pydoc
from pathlib import Path

import nibabel
import numpy as np
import torch
from scipy import ndimage

UNETS = "dynamic_network_architectures.architectures.unet"
CT = {"mean": 310.0, "std": 140.0, "percentile_00_5": 90.0, "percentile_99_5": 520.0}


def architecture(patch, widths, residual=False):
    rank, stages = len(patch), len(widths)
    return {
        "network_class_name": f"{UNETS}.{'ResidualEncoderUNet' if residual else 'PlainConvUNet'}",
        "arch_kwargs": {
            "n_stages": stages,
            "features_per_stage": list(widths),
            "conv_op": f"torch.nn.modules.conv.Conv{rank}d",
            "kernel_sizes": [[3] * rank] * stages,
            "strides": [[1] * rank] + [[2] * rank] * (stages - 1),
            "n_blocks_per_stage" if residual else "n_conv_per_stage": [2] * stages,
            "n_conv_per_stage_decoder": [2] * (stages - 1),
            "conv_bias": True,
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{rank}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def network(described, channels, classes, seed):
    keywords = dict(described["arch_kwargs"])
    keywords |= {
        key: pydoc.locate(keywords[key]) for key in described["_kw_requires_import"] if keywords[key]
    }
    torch.manual_seed(seed)
    net = pydoc.locate(described["network_class_name"])(channels, num_classes=classes, **keywords)
    with torch.no_grad():
        for name, value in net.named_parameters():
            if ".norm." in name:
                value += 0.1 * torch.randn_like(value)
        # Scores of a trained network's size, in which no class wins everywhere.
        head = net.decoder.seg_layers[-1]
        head.weight.normal_(0, 8 / head.in_channels**0.5).sub_(head.weight.mean(1, keepdim=True))
    return net.eval()


def write_folder(
    path="model",
    *,
    name="3d_fullres",
    patch=(8, 12, 16),
    spacing=(1.5, 1.0, 1.2),
    widths=(4, 8),
    residual=False,
    schemes=("ZScoreNormalization",),
    masked=False,
    labels=3,
    classes=None,
    folds=(0,),
    mirror=(0, 1, 2),
    trainer="nnUNetTrainer",
    checkpoint="checkpoint_final.pth",
    plans=(),
    configuration=(),
    dataset=(),
):
    """The last three are entries that replace the usual ones."""
    path, channels = Path(path), range(len(schemes))
    if isinstance(labels, int):
        labels = {"background": 0} | {f"organ {label}": label for label in range(1, labels)}
    resampling = {"is_seg": False, "order": 3, "order_z": 0, "force_separate_z": None}
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": patch,
        "spacing": spacing,
        "normalization_schemes": schemes,
        "use_mask_for_norm": [masked] * len(schemes),
        **{f"resampling_fn_{of}": "resample_data_or_seg_to_shape" for of in ("data", "seg", "probabilities")},
        "resampling_fn_data_kwargs": resampling,
        "resampling_fn_seg_kwargs": resampling | {"is_seg": True, "order": 1},
        "resampling_fn_probabilities_kwargs": resampling | {"order": 1},
        "architecture": architecture(patch, widths, residual),
    } | dict(configuration)
    plans = {
        "dataset_name": "Dataset001_Random",
        "plans_name": "nnUNetPlans",
        "original_median_shape_after_transp": [30, 30, 30],
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "configurations": {name: configuration},
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": dict.fromkeys(map(str, channels), CT),
    } | dict(plans)
    plans["transpose_backward"] = np.argsort(plans["transpose_forward"]).tolist()
    names = {str(channel): "MR" for channel in channels}
    dataset = {"channel_names": names, "labels": labels, "file_ending": ".nii.gz"} | dict(dataset)
    path.mkdir(parents=True, exist_ok=True)
    (path / "plans.json").write_text(json.dumps(plans))
    (path / "dataset.json").write_text(json.dumps(dataset))
    for fold in folds:
        seed = 9 if fold == "all" else fold
        net = network(configuration["architecture"], len(schemes), classes or len(labels), seed)
        saved = {
            "network_weights": net.state_dict(),
            "logging": {"train_losses": [np.float32(0.5)]},
            "_best_ema": np.float64(0.8),
            "init_args": {"configuration": name, "fold": fold, "device": torch.device("cuda")},
            "trainer_name": trainer,
            "inference_allowed_mirroring_axes": mirror,
        }
        (path / f"fold_{fold}").mkdir(exist_ok=True)
        torch.save(saved, path / f"fold_{fold}" / checkpoint)
    return path


def edit_plans(folder, change, name="3d_fullres"):
    """`change` gets one configuration and all of them."""
    plans = json.loads((folder / "plans.json").read_text())
    change(plans["configurations"][name], plans["configurations"])
    (folder / "plans.json").write_text(json.dumps(plans))


def body(shape, seed=0):
    """Texture with sharp edges, a cavity of zeros within it, and zeros around it."""
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 2)
    values = 300 + 100 * smooth / smooth.std() + 120 * (smooth > 0)
    radius = sum(((at - 0.47 * n) / (0.44 * n)) ** 2 for at, n in zip(np.indices(shape), shape, strict=True))
    return np.where((radius < 1) & (radius > 0.03), np.maximum(values, 1), 0).astype(np.int16)


def save_scan(values, spacing=(1, 1, 1), path="scan_0000.nii.gz", orientation="RAS"):
    """`values` and `spacing` are for RAS, whichever way the file has them."""
    image = nibabel.Nifti1Image(values, np.diag([*spacing, 1]))
    codes = (nibabel.orientations.axcodes2ornt(each) for each in ("RAS", orientation))
    nibabel.save(image.as_reoriented(nibabel.orientations.ornt_transform(*codes)), path)
    return str(path)
