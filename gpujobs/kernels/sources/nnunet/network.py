"""The network that plans describe, by the names of its classes. Nothing is imported here."""

import math
import re
from dataclasses import dataclass
from typing import Any

from gpujobs.errors import InputError
from gpujobs.text import note

LIBRARY = "dynamic_network_architectures"
_UNETS = f"{LIBRARY}.architectures.unet"
_UNET = re.compile(rf"{LIBRARY}\.architectures\.\w+\.(PlainConvUNet|ResidualEncoderUNet|ResidualUNet)")
"""In whichever module: some plans name one that the library no longer has."""
_LAYER = re.compile(rf"(torch\.nn(\.modules\.[a-z]+)?|{LIBRARY}\.building_blocks\.residual)\.[A-Z]\w*")
_OWN_TRAINER = re.compile(
    r"nnUNet_?Trainer(_?(\d+epochs?|\d+ep|NoMirroring|onlyMirror01|NoDA|DA5|DA|Seg[Oo]rd0|ord0|noDummy2DDA"
    r"|warmup|CosAnneal|(Vanilla)?Ada[mn](\den\d)?|(Dice)?(CE|Top[kK]10)?Loss|LS01|noSmooth|NoDeepSupervision"
    r"|probabilisticOversampling(_\d+)?|BS8|Benchmark|noDataLoading|BN))*"
)
"""nnU-Net names its variants by what they change. Of these, only BN changes the network."""


@dataclass(frozen=True)
class Network:
    name: str
    keywords: dict[str, Any]
    imported: tuple[str, ...]
    """The keywords whose values are the names of classes."""
    channels: int
    classes: int
    trainer: str
    multiple: tuple[int, ...] | None
    """What the lengths of its input must be multiples of, if it is one of the library's U-Nets."""


def network_of(
    configuration: dict[str, Any], trainer: str, channels: int, classes: int, trust_code: bool
) -> Network:
    architecture = configuration.get("architecture") or _from_older_plans(configuration)
    name, keywords = architecture["network_class_name"], dict(architecture["arch_kwargs"])
    imported = tuple(key for key in architecture["_kw_requires_import"] if keywords[key] is not None)
    rank, unet = len(configuration["patch_size"]), _UNET.fullmatch(name)
    if "Primus" in trainer:
        raise InputError(f"the trainer {trainer} builds another network than its plans', and isn't supported")
    if trainer == "nnUNetTrainerBN":
        keywords |= {"norm_op": f"torch.nn.BatchNorm{rank}d", "norm_op_kwargs": {"eps": 1e-5, "affine": True}}
    foreign = [name] * (not unet) + [keywords[key] for key in imported if not _LAYER.fullmatch(keywords[key])]
    if foreign and not trust_code:
        raise InputError(
            f"the plans name {foreign[0]}, which is no layer of PyTorch's or U-Net of nnU-Net's. Importing "
            "it runs its code: if you trust it, give --trust-code (trust_code=True)"
        )
    if not _OWN_TRAINER.fullmatch(trainer):
        note(
            f"the trainer {trainer} isn't one of nnU-Net's own. Its weights go into the network of its "
            "plans, so the result is wrong if the trainer changes what that computes"
        )
    if not unet:
        return Network(name, keywords, imported, channels, classes, trainer, None)
    strides = [each if isinstance(each, list) else [each] * rank for each in keywords["strides"]]
    multiple = tuple(map(math.prod, zip(*strides, strict=True)))
    return Network(f"{_UNETS}.{unet[1]}", keywords, imported, channels, classes, trainer, multiple)


def _from_older_plans(configuration: dict[str, Any]) -> dict[str, Any]:
    """Early releases of v2 stored only the sizes. The kinds of layer were fixed."""
    name, depths = configuration["UNet_class_name"], configuration["n_conv_per_stage_encoder"]
    depth_keyword = {"PlainConvUNet": "n_conv_per_stage", "ResidualEncoderUNet": "n_blocks_per_stage"}
    if name not in depth_keyword:
        raise InputError(f"the network {name} isn't supported in plans without an architecture entry")
    rank = len(configuration["patch_size"])
    first, most = configuration["UNet_base_num_features"], configuration["unet_max_num_features"]
    layers = {"conv_op": f"Conv{rank}d", "norm_op": f"InstanceNorm{rank}d", "nonlin": "LeakyReLU"}
    keywords = {key: f"torch.nn.{layer}" for key, layer in layers.items()} | {
        "n_stages": len(depths),
        "features_per_stage": [min(first << stage, most) for stage in range(len(depths))],
        "kernel_sizes": configuration["conv_kernel_sizes"],
        "strides": configuration["pool_op_kernel_sizes"],
        depth_keyword[name]: depths,
        "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
        "conv_bias": True,
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin_kwargs": {"inplace": True},
    }
    return {"network_class_name": f"{_UNETS}.{name}", "arch_kwargs": keywords, "_kw_requires_import": layers}
