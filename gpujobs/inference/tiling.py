"""The three ways to cut a volume up, as the caller states them."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from gpujobs.errors import InputError, check_choice, whole_number
from gpujobs.kernels.blending import BLENDS
from gpujobs.log.stored import Keyed

Size = int | Iterable[int]
"""One number for every axis, or one for each. Two on a 3-D volume mean slice by slice."""


@dataclass(frozen=True)
class Windows(Keyed):
    """Overlapping windows of `size`, whose outputs are blended with "gaussian" or "constant" weights.

    They lie as MONAI's do, or with `even` at equal distances. That and the blend "nnunet" give nnU-Net's.
    `overlap` defaults to 0.5 and `blend` to "gaussian". Without `size`, all defaults are the model's own.
    """

    KEY = "Windows(size, overlap, blend)"

    size: Size | None = None
    overlap: float | None = None
    blend: str | None = None
    even: bool = False

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", _checked("the window size", self.size))
            object.__setattr__(self, "overlap", 0.5 if self.overlap is None else self.overlap)
            object.__setattr__(self, "blend", "gaussian" if self.blend is None else self.blend)
        if self.overlap is not None:
            if not (isinstance(self.overlap, Real) and 0 <= self.overlap < 1):
                raise InputError(
                    f"overlap must be a fraction of at least 0 and below 1, not {self.overlap!r}"
                )
            object.__setattr__(self, "overlap", float(self.overlap))
        if self.blend is not None:
            check_choice("blend", self.blend, BLENDS)


@dataclass(frozen=True)
class Tiles(Keyed):
    """Large tiles with `halo` real voxels around them, which equal one pass over the whole volume.

    `size` is the part of a tile that is kept, and `align` the model's total stride. What is left out is
    found by probing the model, and from the memory.
    """

    KEY = "Tiles(halo, size, align)"

    halo: Size | None = None
    size: Size | None = None
    align: Size | None = None

    def __post_init__(self) -> None:
        for name, words in (("halo", "the halo"), ("size", "the tile size"), ("align", "align")):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _checked(words, value, least=0 if name == "halo" else 1))


@dataclass(frozen=True, eq=False)
class Points(Keyed):
    """One patch of `size` centred on each position. `positions` is an `(N, rank)` array or a table's path.

    The size can be left out for a model that states its own.
    """

    KEY = "Points(positions, size)"

    positions: Any
    size: Size | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", _checked("the patch size", self.size))


Tiling = Windows | Tiles | Points


def stated_sizes(tiling: Tiling) -> list[tuple[int, ...]]:
    """Those of a tiling's sizes that have a number for each axis."""
    sizes = (getattr(tiling, name, None) for name in ("size", "halo", "align"))
    return [size for size in sizes if isinstance(size, tuple)]


def _checked(name: str, size: Any, least: int = 1) -> int | tuple[int, ...]:
    if not isinstance(size, Iterable) or isinstance(size, str) or getattr(size, "ndim", 1) == 0:
        return whole_number(name, size, least)
    numbers = tuple(whole_number(name, number, least) for number in size)
    if not 1 <= len(numbers) <= 3:
        raise InputError(f"{name} must be one number, or one for each of 2 or 3 axes, not {numbers}")
    return numbers[0] if len(numbers) == 1 else numbers
