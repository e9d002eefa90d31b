"""A probed halo, tried at one real seam. It catches a reach that made-up values didn't show."""

from dataclasses import replace

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.planning.axis_grid import Cut, TileAxis, round_up
from gpujobs.inference.planning.layout import GridLayout
from gpujobs.inference.worker.inspect_grid import ASK_FOR_WINDOWS, maps_of, tolerance
from gpujobs.inference.worker.jobs import WorkerState
from gpujobs.inference.worker.probing import agree, spread_of
from gpujobs.loaders.volumes.normalize import NormalizedVolume


def check_seam(volume: NormalizedVolume, layout: GridLayout, spread: float, state: WorkerState) -> None:
    """Hold the two tiles at a central seam, near that seam, against one pass across it."""
    ensemble = state.runner(layout.threads).ensemble
    axes = [axis for axis in layout.axes(volume.volume.shape) if isinstance(axis, TileAxis)]
    split = next((i for i, axis in enumerate(axes) if axis.count > 1 and i != layout.sliced), None)
    if split is None:
        return
    axis = axes[split]
    seam, width = axis.count // 2 * axis.size, round_up(16, axis.align)
    low, high = max(0, seam - width), min(axis.length, seam + width)

    def kept(low: int, high: int) -> np.ndarray:
        cuts = [_middle(each, i == layout.sliced) for i, each in enumerate(axes)]
        cuts[split] = cut = axis.around(low, high)
        box = tuple(
            slice(c.start - each.crop, c.stop + each.crop) for c, each in zip(cuts, axes, strict=True)
        )
        output = maps_of(ensemble, layout.sliced, volume.values(box))
        return output.take(range(low - cut.start, high - cut.start), 1 + split)

    try:
        whole, tiled = kept(low, high), np.concatenate([kept(low, seam), kept(seam, high)], 1 + split)
    except Exception:  # the run itself will name the place
        return
    if not agree(tiled, whole, 5 * tolerance(ensemble) * max(spread, spread_of(whole))):
        raise InputError(
            f"tiles with the probed halo {axis.halo + axis.crop} disagree at a seam of {volume.volume.name}; "
            f"give a larger --halo, or {ASK_FOR_WINDOWS}"
        )


def _middle(axis: TileAxis, sliced: bool) -> Cut:
    low = axis.length // 2 // axis.align * axis.align
    return replace(axis, halo=0).around(low, min(axis.length, low + (1 if sliced else 32)))
