"""A package's sizes, halo and axis order, as the rules for its tiles and its grid."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpujobs.errors import InputError
from gpujobs.kernels.sources.bioimageio.tensors import Axis, Tensor
from gpujobs.kernels.sources.size_rules import SizeRules
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.loaders.volumes.orientation import Turn, orientation_of
from gpujobs.loaders.volumes.volume import Volume


@dataclass(frozen=True, kw_only=True)
class PackageGeometry(Geometry):
    letters: str
    """The order in which the model takes its axes in space."""

    def turn(self, volume: Volume) -> Turn:
        if self.orientation and orientation_of(volume):
            return super().turn(volume)
        return Turn.by_names(volume, self.letters.rjust(3, "Z"))


def rules_and_crop(
    given: Tensor, outputs: Sequence[Tensor], downscale: int, pads_halo: bool, tested: Sequence[int] | None
) -> tuple[SizeRules, tuple[int, ...]]:
    """`tested` is the shape of its test input."""
    measured = [[_halo_and_crop(axis, output, downscale) for axis in given.space] for output in outputs]
    crops = {tuple(crop for _, crop in each) for each in measured}
    if len(crops) > 1:
        raise InputError(f"its outputs differ in size; {_choice(outputs)}")
    halo = tuple(max(halo for halo, _ in column) for column in zip(*measured, strict=True))
    least, step = zip(*((axis.least or 1, axis.step) for axis in given.space), strict=True)
    size = None
    if tested and len(tested) == len(given.axes):
        size = tuple(tested[given.axes.index(axis)] for axis in given.space)
    return SizeRules(least, step, halo, pads_halo, size), crops.pop()


def _halo_and_crop(own: Axis, output: Tensor, downscale: int) -> tuple[int, int]:
    """In the input's voxels."""
    if (axis := output.axis(own.letter)) is None:
        raise InputError(f"its output {output.id} has no axis {own.id}, so it is no map; {_choice(())}")
    lost = (own.least or 1) - axis.least * downscale if axis.least else -axis.offset * downscale
    scale = axis.scale if axis.least is None else 1 / downscale
    if scale > 1 or lost < 0:
        raise InputError(f"its output {output.id} is larger than its input, which isn't supported")
    if scale * downscale != 1:
        raise InputError(
            f"its output {output.id} has {scale:g} times the input's size along {own.id}. A result lies on "
            f"the input's grid: if all axes shrink alike, --downscale {1 / scale:g} repeats its values"
        )
    if lost % 2:
        raise InputError(
            f"its output {output.id} lacks {lost:g} voxels along {own.id}, which is no centred crop"
        )
    return axis.halo * downscale, int(lost) // 2


def _choice(outputs: Sequence[Tensor]) -> str:
    return "choose one with --output-key" + f" from {', '.join(each.id for each in outputs)}" * bool(outputs)
