"""Tiles for a model that states its sizes, chosen and placed as bioimageio.core does it."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from gpujobs.errors import InputError
from gpujobs.inference.planning.axis_grid import round_up
from gpujobs.inference.planning.choose_layout import ModelProfile, most_tile_voxels
from gpujobs.inference.tiling import Tiles
from gpujobs.kernels.sources.size_rules import SizeRules
from gpujobs.text import dimensions

ONE_PASS = 1 << 21
"""The most voxels that are left to one pass, and so to one device."""
_STEPS = 10
"""bioimageio.core's blocks are so many steps above the least size."""
_TOO_SHORT, _LONG_ENOUGH = 32, 256


@dataclass(frozen=True)
class _Axis:
    length: int
    least: int
    step: int
    halo: int
    crop: int

    @property
    def lost(self) -> int:
        return 2 * (self.halo + self.crop)

    def taken(self, wanted: int) -> int:
        """The next input that the model takes, which falls short if its size is fixed."""
        return self.least + (round_up(max(0, wanted - self.least), self.step) if self.step else 0)

    @property
    def lead(self) -> int:
        """What keeps the model's strides where they are without the padding that makes up for its crop."""
        return -self.crop % (self.step or 1)

    @property
    def covering(self) -> int:
        return self.length + self.lost + 2 * self.lead

    @property
    def block(self) -> int:
        width = self.least + _STEPS * self.step
        wasteful = width < max(_TOO_SHORT, 3 * self.lost // 2)
        return self.taken(min(max(4 * self.lost, _LONG_ENOUGH) if wasteful else width, self.covering))

    def without_halo(self) -> Self:
        return replace(self, halo=0)

    def alignment(self, width: int) -> int:
        """Tiles a whole number of steps apart meet the model's strides as one pass does."""
        align = math.gcd(self.step or self.halo, width - 2 * self.crop)
        return align if width > 2 * (round_up(self.halo, align) + self.crop) else math.gcd(align, self.halo)


def fit_tiles(trial: ModelProfile, rules: SizeRules, given: Tiles, shape: tuple[int, ...]) -> ModelProfile:
    """Complete a profile from `try_ruled_size` for a volume. `given` is what the caller has chosen."""
    columns = zip(shape, trial.tiling.size, trial.size_steps, trial.tiling.halo, trial.crop, strict=True)
    axes = [_Axis(1 if i == trial.sliced else n, *rest) for i, (n, *rest) in enumerate(columns)]
    own = tuple(n for i, n in enumerate(shape) if i != trial.sliced)
    profile = replace(trial, size_steps=(), fixed=True)
    if given == Tiles() and own == rules.tested:
        return _as_tested(profile, axes, rules)
    whole = axes if rules.pads_halo else [axis.without_halo() for axis in axes]
    widths = [axis.taken(axis.covering) for axis in whole]
    spare = [width - axis.covering for width, axis in zip(widths, whole, strict=True)]
    has_answer = min(spare) >= 0 and not (any(spare) and any(axis.halo for axis in whole))
    if given.size is None and has_answer and math.prod(widths) <= min(ONE_PASS, most_tile_voxels(profile)):
        return _padded(profile, whole, widths, [axis.lead for axis in whole])
    widths = _widths(axes, _kept(given, trial), most_tile_voxels(profile))
    if any(width <= axis.lost for width, axis in zip(widths, axes, strict=True)):
        halo = max(axis.lost for axis in axes) // 2
        raise InputError(f"a halo of {halo} leaves nothing of the model's fixed input; give a smaller --halo")
    seams = [axis for width, axis in zip(widths, axes, strict=True) if width < axis.length]
    if given.halo is None and any(not axis.lost for axis in seams):
        profile = replace(profile, note="the model states no halo, so tiles may show seams; --halo adds one")
    elif given.size is None and has_answer and seams:
        note = "the volume is too large for one pass; tiles differ from that if the model's halo is too small"
        profile = replace(profile, note=note)
    if rules.pads_halo:
        return _padded(profile, axes, widths, [0] * len(axes))
    align = [axis.alignment(width) for width, axis in zip(widths, axes, strict=True)]
    return replace(profile, tiling=Tiles([axis.lost // 2 for axis in axes], widths, align))


def _as_tested(profile: ModelProfile, axes: list[_Axis], rules: SizeRules) -> ModelProfile:
    """One tile gets just the volume. If the model crops that, others fill in the rim."""
    if rules.pads_halo and any(rules.halo):
        profile = replace(
            profile,
            note=f"a volume of {dimensions(rules.tested or ())} is run like the model's test, in one pass "
            f"without padding; --halo {' '.join(map(str, rules.halo))} pads it as other sizes are",
        )
    leads = [-axis.crop % (axis.length - 2 * axis.crop) for axis in axes]
    return _padded(profile, [axis.without_halo() for axis in axes], [axis.length for axis in axes], leads)


def _kept(given: Tiles, trial: ModelProfile) -> list[int] | None:
    if given.size is None:
        return None
    rank = len(trial.crop)
    sizes: list[Any] = list(given.size) if isinstance(given.size, tuple) else [given.size] * rank
    if len(sizes) < rank:
        if trial.sliced is None:
            raise InputError(f"the model takes 3-D input, so the tile size {given.size} lacks a number")
        sizes.insert(trial.sliced, 1)
    return sizes


def _widths(axes: list[_Axis], kept: list[int] | None, most_voxels: int) -> list[int]:
    """Of a tile's input."""
    if kept:
        return [axis.taken(min(n + axis.lost, axis.covering)) for n, axis in zip(kept, axes, strict=True)]
    widths = [axis.block for axis in axes]
    while math.prod(widths) > most_voxels:
        pairs = enumerate(zip(widths, axes, strict=True))
        if not (free := [i for i, (width, axis) in pairs if width > axis.taken(axis.lost + 1)]):
            break
        longest = max(free, key=lambda i: widths[i] / (axes[i].lost + 1))
        widths[longest] -= axes[longest].step
    return widths


def _padded(profile: ModelProfile, axes: list[_Axis], widths: list[int], leads: list[int]) -> ModelProfile:
    return replace(
        profile, tiling=Tiles([axis.lost // 2 for axis in axes], widths, [1] * len(axes)), lead=tuple(leads)
    )
