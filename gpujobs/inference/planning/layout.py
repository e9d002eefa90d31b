"""Every choice that shapes a run's units. It is kept in the manifest, so a continued run makes none anew."""

import math
from dataclasses import dataclass

from gpujobs.inference.planning.axis_grid import Axis, TileAxis, WindowAxis
from gpujobs.kernels.ensemble import Key

Head = tuple[Key, tuple[int, ...]]
"""One output: its key, and `(K,)` for a map or the shape of a row for `Points`."""


@dataclass(frozen=True)
class Layout:
    """Tuples have one number for each axis of the volume, that of the slices included."""

    method: str
    """ "windows", "tiles" or "points"."""
    heads: tuple[Head, ...]
    size: tuple[int, ...]
    """A window's output, the kept part of a tile, or a patch."""
    crop: tuple[int, ...]
    sliced: int | None = None
    """The axis along which a 2-D model goes through a 3-D volume."""
    step: tuple[int, ...] = ()
    blend: str | None = None
    halo: tuple[int, ...] = ()
    align: tuple[int, ...] = ()
    fixed: tuple[bool, ...] = ()
    blocks: tuple[int, ...] = ()
    """How many blocks each axis has. For `Points`, the positions in one."""
    panel: tuple[int, ...] = ()
    """Blocks in a panel. Panels share no sums, which bounds the seams that wait on the disk."""
    batch: int = 1
    threads: int = 1
    unit_bytes: int = 0
    """About the memory that a unit takes on its device."""
    on_gpu: bool = False

    @property
    def channels(self) -> int:
        """The numbers that the model gives for each voxel or position."""
        return sum(math.prod(shape) for _, shape in self.heads)

    def axes(self, shape: tuple[int, ...]) -> list[Axis]:
        if self.method == "windows":
            return [WindowAxis(*numbers) for numbers in zip(shape, self.size, self.step, strict=True)]
        columns = zip(shape, self.size, self.halo, self.align, self.crop, self.fixed, strict=True)
        return [TileAxis(*numbers) for numbers in columns]

    def describe(self) -> str:
        if self.method == "points":
            return f"patches of {self._shown(self.size)}"
        if self.method == "windows":
            inputs = tuple(size + 2 * crop for size, crop in zip(self.size, self.crop, strict=True))
            return f"windows of {self._shown(inputs)}, step {self._shown(self.step)}, {self.blend} blend"
        halo = tuple(halo + crop for halo, crop in zip(self.halo, self.crop, strict=True))
        return f"tiles of {self._shown(self.size)}, halo {self._brief(halo)}, align {self._brief(self.align)}"

    def _shown(self, numbers: tuple[int, ...]) -> str:
        return "×".join(str(number) for axis, number in enumerate(numbers) if axis != self.sliced)

    def _brief(self, numbers: tuple[int, ...]) -> str:
        parts = self._shown(numbers).split("×")
        return parts[0] if len(set(parts)) == 1 else "×".join(parts)
