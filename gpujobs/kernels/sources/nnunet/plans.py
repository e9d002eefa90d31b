"""`plans.json` and `dataset.json` as a network and a recipe. What can't be honoured is refused by name."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError
from gpujobs.kernels.sources.nnunet.checkpoint import Training
from gpujobs.kernels.sources.nnunet.folder import DATASET, PLANS
from gpujobs.kernels.sources.nnunet.geometry import READERS, NnunetGeometry, Resampling
from gpujobs.kernels.sources.nnunet.labels import outputs_of
from gpujobs.kernels.sources.nnunet.network import Network, network_of
from gpujobs.kernels.sources.recipe import Recipe
from gpujobs.loaders.volumes.intensity import (
    Clip,
    FixedZScore,
    Linear,
    MinMax,
    Normalization,
    Over,
    Resample,
    Step,
    ZScore,
)
from gpujobs.loaders.volumes.source import reading

_SPLINES, _TORCH, _NONE = "resample_data_or_seg_to_shape", "resample_torch_fornnunet", "no_resampling_hack"
_LEAST_SPREAD = 1e-8


def read_plans(folder: Path, training: Training, trust_code: bool) -> tuple[Network, Recipe]:
    plans, dataset = _read(folder / PLANS), _read(folder / DATASET)
    try:
        configuration = _configuration(plans, training.configuration)
        if earlier := configuration.get("previous_stage"):
            raise InputError(
                f"{training.configuration} is a cascade, which isn't supported: it needs the labels of "
                f"{earlier} as input. Take 3d_fullres or 3d_lowres"
            )
        _known("preprocessor", configuration["preprocessor_name"], ["DefaultPreprocessor"])
        _known("label manager", plans.get("label_manager", "LabelManager"), ["LabelManager"])
        channels = len(dataset["modality"] if "modality" in dataset else dataset["channel_names"])
        if not channels:
            raise ValueError("it names no channel")
        classes, postprocess = outputs_of(dataset)
        network = network_of(configuration, training.trainer, channels, classes, trust_code)
        recipe = Recipe(
            architecture=None,
            normalize=_normalization(plans, configuration, channels),
            activation="argmax",
            window=tuple(map(int, configuration["patch_size"])),
            tta=bool(training.mirror_axes),
            mirror_axes=training.mirror_axes,
            input_channels=channels,
            own_geometry=_geometry(plans, configuration),
            postprocess=postprocess,
            blend="nnunet",
            even=True,
            background_outside=True,
        )
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        cause = f"the entry {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{PLANS} or {DATASET} in {folder} is not as nnU-Net writes it: {cause}") from None
    return network, recipe


def _read(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def _known(kind: str, name: Any, known: Collection[Any]) -> Any:
    if name not in known:
        raise InputError(f"the {kind} {name} isn't supported, only {', '.join(map(str, known))}")
    return name


def _configuration(plans: dict[str, Any], name: str, heirs: tuple[str, ...] = ()) -> dict[str, Any]:
    if name in heirs:
        raise InputError(f"the configuration {name} inherits from itself")
    if name not in plans["configurations"]:
        raise InputError(f"{PLANS} lacks the configuration {name}; it is not the one of this training")
    own = plans["configurations"][name]
    return (
        _configuration(plans, own["inherits_from"], (*heirs, name)) | own if "inherits_from" in own else own
    )


def _geometry(plans: dict[str, Any], configuration: dict[str, Any]) -> NnunetGeometry:
    reader, transpose = _known("reader", plans["image_reader_writer"], READERS), plans["transpose_forward"]
    spacing = tuple(map(float, configuration["spacing"]))
    if sorted(transpose) != [0, 1, 2]:
        raise ValueError(f"transpose_forward is {transpose}")
    if len(spacing) != len(configuration["patch_size"]) or not min(spacing) > 0:
        raise ValueError(f"the spacing is {spacing}, for the patch size {configuration['patch_size']}")
    planned = None if configuration["resampling_fn_data"] == _NONE else spacing
    return NnunetGeometry(
        READERS[reader],
        planned,
        reader=reader,
        transpose=tuple(transpose),
        planned=planned,
        forward=_resampling(configuration, "data", (0, 1, 3)),
        back=_resampling(configuration, "probabilities", (0, 1)),
    )


def _resampling(configuration: dict[str, Any], of: str, orders: tuple[int, ...]) -> Resampling:
    """The defaults are those of nnU-Net's functions."""
    functions = (
        (_SPLINES, _TORCH, _NONE) if configuration["resampling_fn_data"] == _NONE else (_SPLINES, _TORCH)
    )
    function = _known("resampling function", configuration[f"resampling_fn_{of}"], functions)
    given = configuration[f"resampling_fn_{of}_kwargs"]
    _known("resampling option is_seg =", given.get("is_seg", False), [False])
    threshold = float(given.get("separate_z_anisotropy_threshold", 3))
    if function != _SPLINES:
        _known("resampling mode", given.get("mode", "linear"), ["linear"])
        _known("resampling mode", given.get("aniso_axis_mode", "nearest-exact"), ["nearest-exact"])
        return Resampling(1, 0, given.get("force_separate_z"), threshold)
    order = _known(f"order for resampling {of}", given.get("order", 3), orders)
    order_z = _known(f"order_z for resampling {of}", given.get("order_z", 0), (0, 1))
    return Resampling(order, order_z, given.get("force_separate_z", False), threshold)


def _normalization(plans: dict[str, Any], configuration: dict[str, Any], channels: int) -> Normalization:
    # If each training scan was one image, so is each slice of a stack.
    slices = len(configuration["patch_size"]) == 2 and plans["original_median_shape_after_transp"][0] == 1
    spline = configuration["resampling_fn_data"] == _SPLINES
    every = []
    for channel in range(channels):
        voxels = "body" if configuration["use_mask_for_norm"][channel] else "all"
        schemes: dict[str, list[Step]] = {
            "ZScoreNormalization": [ZScore(Over(voxels, slices))],
            "CTNormalization": [],
            "RescaleTo01Normalization": [MinMax(Over(slices=slices))],
            "RGBTo01Normalization": [Linear(1 / 255)],
            "NoNormalization": [],
        }
        scheme = _known("normalisation", configuration["normalization_schemes"][channel], schemes)
        steps = schemes[scheme]
        if scheme == "CTNormalization":
            seen = plans["foreground_intensity_properties_per_channel"][str(channel)]
            steps.append(Clip(seen["percentile_00_5"], seen["percentile_99_5"]))
            steps.append(FixedZScore(seen["mean"], max(seen["std"], _LEAST_SPREAD)))
        every.append((*steps, *[Resample(Over(slices=True))] * spline))
    return Normalization(tuple(every))
