"""`Model`: a network or function, and how to feed it and read its output."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from gpujobs.errors import InputError, check_choice, whole_number
from gpujobs.kernels.frameworks import PRECISIONS
from gpujobs.loaders.volumes.geometry import checked_spacing, is_none
from gpujobs.loaders.volumes.intensity_text import checked_normalization
from gpujobs.loaders.volumes.orientation import checked_orientation
from gpujobs.log.stored import Keyed
from gpujobs.nested import one_or_many

ACTIVATIONS = ("softmax", "sigmoid", "argmax")


@dataclass(frozen=True, eq=False)
class Model(Keyed):
    """A model that maps float32 `(N, C, *size)` to `(N, K, *size)`, or to `(N, ...)` for `Points`.

    Args:
        source: a PyTorch module, a Chainer link or a function; a `.onnx`, TorchScript or `torch.export`
            file; `"file.py:name"` or `"package.module:name"` of a function that returns one; a folder
            written by training; an nnU-Net result folder, a bioimage.io package or a MONAI bundle; or
            `"blobs"`. A list of sources is an ensemble, whose outputs are averaged.
        weights: a state dict or its file, safetensors, a Chainer .npz, or a training folder. A list gives
            each member of an ensemble its own, or makes an ensemble of one source.
        weights_key: the key or prefix of the set to take, where the weights hold several that fit.
        normalize: `"zscore"` or `"minmax"`, by each channel of the whole volume; or intensities
            `(low, high)`, which are clipped and mapped to 0..1; or steps, such as `"percentiles 1 99.8"`,
            `"zscore nonzero per slice"` or `"clip -1000 400, zscore"`, with semicolons between channels.
        activation: `"softmax"`, `"sigmoid"` or `"argmax"`, applied after blending.
        precision: `"fp32"`, `"bf16"` or `"fp16"`, for the model's own arithmetic.
        tta: average over mirror images of the input.
        mirror_axes: the model's axes in space along which `tta` mirrors, counted from 0. The default is all.
        channels_last: the model takes and gives `(N, *size, C)`. By default the shapes in a file tell.
        on_device: give a plain function the device's arrays (CuPy on a GPU) rather than NumPy's.
        output: the key or index to keep, of a model that returns a dict, a dataclass or a tuple.
        crop: the voxels that the output loses at each side, where its size alone doesn't tell.
        downscale: the factor by which the output is coarser; its values are repeated to the input's grid.
        compile: run a PyTorch model's windows or patches through `torch.compile`.
        cuda_graphs: on GPUs, replay a PyTorch model's kernels for windows or patches as a CUDA graph.
        orientation: where the axes of the model's input point, such as `"RAS"`. The scan is turned to that.
        spacing: the model's voxel size, one or one for each axis: millimetres, or text such as `"0.5um"`.
            The scan is resampled to that. The result lies on the scan's own grid.
        folds: those of an nnU-Net folder to use. The default is all that it has.
        trust_code: allow a package's own code to run.
        instances: the model gives object ids for its tile, which are matched across seams and never blended.

    `normalize`, `activation`, `orientation`, `spacing`, `tta`, `mirror_axes` and `output` default to what a
    model's folder says. `"none"` turns the first four off.
    """

    KEY = "Model(source, weights, normalize, activation, precision, tta, on_device, output, crop, downscale)"

    source: Any
    _: KW_ONLY
    weights: Any = None
    normalize: Any = None
    activation: str | None = None
    precision: str = "fp32"
    tta: bool | None = None
    on_device: bool = False
    output: str | int | None = None
    crop: int | Sequence[int] | None = None
    downscale: int = 1
    weights_key: str | None = None
    mirror_axes: Sequence[int] | None = None
    channels_last: bool | None = None
    compile: bool = False
    cuda_graphs: bool = False
    orientation: str | None = None
    spacing: Any = None
    folds: Any = None
    trust_code: bool = field(default=False, repr=False)
    instances: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.source, Model):
            raise InputError("a Model's source can't be another Model; give the options to one Model")
        check_choice("activation", self.activation or "none", (*ACTIVATIONS, "none"))
        check_choice("precision", self.precision, PRECISIONS)
        for name in ("compile", "cuda_graphs", "trust_code", "instances"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {value!r}")
        if self.normalize is not None:
            object.__setattr__(self, "normalize", checked_normalization(self.normalize))
        for name, checked in (("orientation", checked_orientation), ("spacing", checked_spacing)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, "none" if is_none(value) else checked(value))
        if self.folds is not None:
            folds = self.folds if isinstance(self.folds, list | tuple | range) else [self.folds]
            object.__setattr__(self, "folds", tuple(dict.fromkeys(str(fold).lower() for fold in folds)))
        whole_number("downscale", self.downscale)
        if self.weights_key is not None and not isinstance(self.weights_key, str):
            raise InputError(f"weights_key must be one key or prefix as text, not {self.weights_key!r}")
        if (axes := self.mirror_axes) is not None:
            numbers = axes if isinstance(axes, Sequence) else [axes]
            object.__setattr__(
                self, "mirror_axes", tuple(sorted({whole_number("mirror_axes", n, 0) for n in numbers}))
            )
        if self.crop is not None:
            for number in one_or_many(self.crop):
                whole_number("crop", number, 0)
