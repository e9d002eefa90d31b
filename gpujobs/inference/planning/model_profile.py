"""What trying a model has shown. The layout follows from this and the volume's shape."""

from dataclasses import dataclass
from typing import Any

from gpujobs.kernels.batch_runner import Head


@dataclass(frozen=True)
class ModelProfile:
    """What is true of a model on any volume of one rank and channel count."""

    tiling: Any
    """With a number for each axis of the volume. Tiles may lack their size, and more while `thin` is set."""
    channels: int
    """Of the input."""
    sliced: int | None
    heads: tuple[Head, ...]
    crop: tuple[int, ...]
    voxel_bytes: int
    """The memory that the model works in, for each voxel of its input."""
    budget: int
    """The memory that a worker may use on its device."""
    on_gpu: bool
    batch: int | None = None
    """The batch size, if the model fixes it."""
    fixed: bool = False
    """Tiles must have the size in `tiling`, halo included."""
    single: bool = False
    """The halo is unknown, so the volume must be one tile."""
    thin: tuple[int, ...] = ()
    """While the halo or alignment is still to be found: a short length for each axis that the model takes."""
    sample: Any = None
    """With `thin`, values that the model takes."""
    spread: float | None = None
    """The range of the outputs, if the halo was probed and so is still to be checked."""
    note: str = ""
