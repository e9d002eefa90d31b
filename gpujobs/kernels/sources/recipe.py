"""How a published model is applied by its makers' own tool."""

from dataclasses import dataclass

from gpujobs.kernels.postprocess import Postprocess
from gpujobs.kernels.sources.size_rules import SizeRules
from gpujobs.kernels.sources.trained_folder import Description
from gpujobs.loaders.volumes.axes import KNOWN
from gpujobs.loaders.volumes.geometry import Geometry


@dataclass(frozen=True)
class Recipe(Description):
    """It is read from the package on each run, and never stored. Sizes count the model's voxels."""

    input_channels: int | None = None
    own_geometry: Geometry | None = None
    """In place of `orientation` and `spacing`, for a tool with its own rules."""
    postprocess: Postprocess | None = None
    """In place of `activation` and `labels`, unless the caller chooses another activation."""
    background_outside: bool = False
    """Outside its geometry's bounds, softmax gives the first class 1, unless there is a mask."""
    array_axes: str | None = None
    """Those of an array that names none, if it is a batch of one as the network itself takes it."""
    overlap: float = 0.5
    blend: str = "gaussian"
    even: bool = False
    """These three are as in `Windows`."""
    size_rules: SizeRules | None = None
    """Without a `window`, the tiles follow from these."""
    crop: tuple[int, ...] | None = None
    """As in `Model`."""

    @property
    def channels(self) -> int | None:
        return self.input_channels

    def axes_of(self, shape: tuple[int, ...]) -> str | None:
        lengths = dict(zip(self.array_axes or "", shape, strict=False))
        fits = (
            len(shape) == len(self.array_axes or "")
            and lengths.get("T") == 1
            and lengths.keys() <= set(KNOWN)
        )
        return self.array_axes if fits and self.channels in (None, lengths.get("C", 1)) else None

    @property
    def geometry(self) -> Geometry:
        return self.own_geometry or super().geometry
