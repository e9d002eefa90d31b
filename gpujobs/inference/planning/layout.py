"""Every choice that shapes a run's units. It is kept in the manifest, so a continued run makes none anew."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from gpujobs.grouping import ceil_div
from gpujobs.inference.planning.axis_grid import Axis, EvenWindowAxis, PaddedTileAxis, TileAxis, WindowAxis
from gpujobs.kernels.batch_runner import BatchSpec, Head


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """Tuples have one number for each axis of the model's grid, that of the slices included."""

    method: str
    """One of "windows", "tiles" and "points"."""
    heads: tuple[Head, ...]
    size: tuple[int, ...] = ()
    """A window's output, the kept part of a tile, or a patch."""
    sliced: int | None = None
    """The axis along which a 2-D model goes through a 3-D volume."""
    blocks: tuple[int, ...] = ()
    """How many blocks each axis has. For points, the positions in one."""
    batch: int = 1
    threads: int = 1
    unit_bytes: int = 0
    """About the memory that a unit takes on its device."""
    seam_budget: int = 0
    """The bytes of sums that may wait on one device."""
    on_gpu: bool = False
    whole: tuple[str | None, ...] = ()
    """If any output has whole numbers: each one's dtype, or None for floats."""

    @property
    def whole_dtypes(self) -> tuple[str | None, ...]:
        return self.whole or (None,) * len(self.heads)

    @property
    def sum_dtype(self) -> str:
        return "float64" if self.whole else "float32"

    @property
    def channels(self) -> int:
        """The numbers that the model gives for each voxel or position."""
        return sum(math.prod(shape) for _, shape in self.heads)

    @abstractmethod
    def describe(self) -> str: ...

    def _shown(self, numbers: tuple[int, ...]) -> str:
        return "×".join(str(number) for axis, number in enumerate(numbers) if axis != self.sliced)


@dataclass(frozen=True, kw_only=True)
class PointLayout(Layout):
    method: str = "points"

    def batch_spec(self) -> BatchSpec:
        return BatchSpec(self.batch, self.heads, self.sliced, crop=None)

    def describe(self) -> str:
        return f"patches of {self._shown(self.size)}"


@dataclass(frozen=True, kw_only=True)
class GridLayout(Layout):
    crop: tuple[int, ...]
    """What the model's output lacks of its input, at each side."""
    step: tuple[int, ...] = ()
    blend: str | None = None
    halo: tuple[int, ...] = ()
    align: tuple[int, ...] = ()
    fixed: tuple[bool, ...] = ()
    """Tiles have one size, and can't be split."""
    single: bool = False
    """There is one tile for the volume or for each slice, and the model's halo is unknown."""
    size_steps: tuple[int, ...] = ()
    """Where they are known, what the lengths that the model takes are multiples of."""
    checked: bool = False
    """Tiles are checked at their seams, as the halo isn't known to be enough."""
    spread: float | None = None
    """The range of the model's outputs, if its halo was probed and not given."""
    panel: tuple[int, ...] = ()
    """Blocks in a panel. Panels share no sums, which bounds the seams that wait."""
    even_step: tuple[float, ...] = ()
    """If windows are spread evenly, the most that they lie apart."""
    margin: tuple[int, ...] = ()
    """If scores are resampled, what a join needs of them below its own voxels."""
    bounds: tuple[tuple[int, int], ...] = ()
    """If the model gets only a part of the volume, its start and stop along the volume's own axes."""
    lead: tuple[int, ...] = ()
    """If the volume is padded by the tiles' halo, how far the first tile begins before it."""
    clipped: bool = False
    """Tiles are cut down to a small region."""

    @property
    def margins(self) -> tuple[int, ...]:
        return self.margin or (0,) * len(self.crop)

    def batch_spec(self) -> BatchSpec:
        return BatchSpec(self.batch, self.heads, self.sliced, self.crop, uniform=self.method == "windows")

    def axes(self, shape: tuple[int, ...]) -> list[Axis]:
        if self.even_step:
            return [EvenWindowAxis(*n) for n in zip(shape, self.size, self.step, self.even_step, strict=True)]
        if self.method == "windows":
            return [WindowAxis(*numbers) for numbers in zip(shape, self.size, self.step, strict=True)]
        if self.lead:
            return [PaddedTileAxis(*n) for n in zip(shape, self.size, self.halo, self.lead, strict=True)]
        steps = self.size_steps or self.align
        columns = zip(shape, self.size, self.halo, self.align, self.crop, self.fixed, steps, strict=True)
        return [TileAxis(*numbers) for numbers in columns]

    def overhead(self, shape: tuple[int, ...]) -> float:
        """The voxels that tiles compute for each that they keep."""
        parts = zip(self.halo, self.crop, self.axes(shape), strict=True)
        return math.prod(1 + 2 * (halo + crop) * (axis.count - 1) / axis.length for halo, crop, axis in parts)

    def block_shape(self, shape: tuple[int, ...]) -> list[int]:
        """The shape of the largest block's sums."""
        pairs = zip(self.axes(shape), self.blocks, strict=True)
        return [axis.covered(ceil_div(axis.count, blocks)) for axis, blocks in pairs]

    def seam_bytes(self, shape: tuple[int, ...], region: tuple[int, ...] = ()) -> int:
        """About the sums that wait for later blocks: for the next layer, the next row and the next block."""
        axes, block, voxels = self.axes(shape), self.block_shape(shape), 0
        cuts = (ceil_div(axis.count, n) * p for axis, n, p in zip(axes, self.blocks, self.panel, strict=True))
        lengths = [
            min(axis.covered(n), most) for axis, n, most in zip(axes, cuts, region or shape, strict=True)
        ]
        for axis in sorted(range(len(shape)), key=lambda axis: -self.blocks[axis]):
            if self.blocks[axis] > 1:
                seam = axes[axis].seam if self.blocks[axis] == axes[axis].count else axes[axis].overlap
                voxels += (seam + self.margins[axis]) * math.prod(lengths) // lengths[axis]
            lengths[axis] = min(block[axis], lengths[axis])
        return (8 if self.whole else 4) * (self.channels + 1) * voxels

    def repeats(self, shape: tuple[int, ...]) -> float:
        """About how often panels compute each window."""
        return math.prod(
            1
            + (ceil_div(blocks, panel) - 1)
            * (ceil_div(axis.width + margin, axis.least_step) - 1)
            / axis.count
            for axis, blocks, panel, margin in zip(
                self.axes(shape), self.blocks, self.panel, self.margins, strict=True
            )
        )

    def describe(self) -> str:
        if self.method == "windows":
            inputs = tuple(size + 2 * crop for size, crop in zip(self.size, self.crop, strict=True))
            step = f"step {'up to ' * bool(self.even_step)}{self._shown(self.step)}"
            return f"windows of {self._shown(inputs)}, {step}, {self.blend} blend"
        if self.single:
            return f"one tile of {self._shown(self.size)}{'' if self.sliced is None else ' for each slice'}"
        halo = tuple(halo + crop for halo, crop in zip(self.halo, self.crop, strict=True))
        tiles = "tiles cut to the region" if self.clipped else f"tiles of {self._shown(self.size)}"
        return f"{tiles}, halo {self._brief(halo)}, align {self._brief(self.align)}"

    def _brief(self, numbers: tuple[int, ...]) -> str:
        parts = self._shown(numbers).split("×")
        return parts[0] if len(set(parts)) == 1 else "×".join(parts)
