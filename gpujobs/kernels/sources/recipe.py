"""How a published model is applied by its makers' own tool."""

from dataclasses import dataclass

from gpujobs.kernels.postprocess import Postprocess
from gpujobs.kernels.sources.trained_folder import Description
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
    overlap: float = 0.5
    blend: str = "gaussian"
    even: bool = False
    """These three are as in `Windows`."""
    halo: tuple[int, ...] | None = None
    tile: tuple[int, ...] | None = None
    align: tuple[int, ...] | None = None
    """Without a `window`, these three are as in `Tiles`."""

    @property
    def channels(self) -> int | None:
        return self.input_channels

    @property
    def geometry(self) -> Geometry:
        return self.own_geometry or super().geometry
