"""MONAI bundles with random weights, laid out as its model zoo's are."""

import json
from pathlib import Path

import torch
from monai.networks.nets import UNet

NETWORK = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3, "channels": [4, 8], "strides": [2]}


def on(key):
    return lambda name, **arguments: {"_target_": name, "keys": key, **arguments}


image, pred = on("image"), on("pred")
TURN, RESAMPLE = image("Orientationd", axcodes="RAS"), image("Spacingd", pixdim=[1.31, 1.13, 1.73])
WINDOW = image("ScaleIntensityRanged", a_min=100, a_max=500, b_min=0, b_max=1, clip=True)
SOFTMAX, ARGMAX = pred("Activationsd", softmax=True), pred("AsDiscreted", argmax=True)


def back(nearest=False):
    return pred("Invertd", transform="@preprocessing", orig_keys="image", nearest_interp=nearest)


def network(**changes):
    torch.manual_seed(0)
    net = UNet(**NETWORK | changes)
    with torch.no_grad():
        for name, value in net.named_parameters():
            value *= 0.1 if name.endswith("bias") else 3
    return net.eval()


def write_bundle(
    path="bundle", *, before=(TURN, RESAMPLE, WINDOW), after=None, inferer=(), net=(), **entries
):
    """Its own run reads `scan.nii.gz`, and writes `theirs/scan.nii.gz`."""
    after = (SOFTMAX, back(), ARGMAX) if after is None else after
    save = pred("SaveImaged", output_dir="theirs", output_postfix="", separate_folder=False, print_log=False)
    config = {
        "imports": ["$import os"],
        "bundle_root": "/where/its/author/had/it",
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "sizes": {"window": 16},
        "network_def": {"_target_": "UNet", **NETWORK, **dict(net)},
        "network": "$@network_def.to(@device)",
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [image("LoadImaged"), image("EnsureChannelFirstd"), *before, image("EnsureTyped")],
        },
        "dataset": {"_target_": "Dataset", "data": [{"image": "scan.nii.gz"}], "transform": "@preprocessing"},
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset", "batch_size": 1},
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": "$[@sizes#window] * 3", **dict(inferer)},
        "postprocessing": {"_target_": "Compose", "transforms": [*after, save]},
        "loader": {
            "_target_": "CheckpointLoader",
            "load_path": "$@bundle_root + '/models/model.pt'",
            "load_dict": {"model": "@network"},
        },
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": "@dataloader",
            "network": "@network",
            "inferer": "@inferer",
            "postprocessing": "@postprocessing",
        },
        "initialize": ["$monai.utils.set_determinism(seed=1)", "$@loader(@evaluator)"],
        "run": ["$@evaluator.run()"],
    } | entries
    path = Path(path)
    for folder in ("configs", "models"):
        (path / folder).mkdir(parents=True, exist_ok=True)
    (path / "configs/inference.json").write_text(json.dumps(config))
    (path / "configs/metadata.json").write_text(json.dumps({"version": "0.1.0"}))
    torch.save(network(**dict(net)).state_dict(), path / "models/model.pt")
    return path
