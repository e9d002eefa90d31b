"""What to say where a model may not get a volume's channels or values as the user means them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import FUNCTIONS
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.volumes import Volume


def time_series_note(volume: Volume, model: ResolvedModel) -> str | None:
    """Many programs write a step of 1 into any file, so that counts only if the model could take frames."""
    timing = volume.frame_time
    if volume.channels == 1 or timing is None or model.description:
        return None
    # A network that takes these channels was built for them.
    if timing.step == 1 and not _is_function(model):
        return None
    step = f"{timing.step:g} {timing.unit}s" if timing.unit else f"{timing.step:g}"
    return (
        f"{volume.name} gives its fourth axis a step of {step}, and it is taken for channels; "
        "--axes XYZT (axes=) runs each frame by itself, and --axes XYZC keeps it so"
    )


def rounding_note(volume: Volume, model: ResolvedModel, sample: Callable[[Volume], np.ndarray]) -> str | None:
    """A script would give a network float32 too, but a function the values as they are."""
    normalized = model.options.normalize not in (None, "none")
    if normalized or np.can_cast(volume.dtype, np.float32) or not _is_function(model):
        return None
    values = (values := sample(volume))[np.isfinite(values)].astype(np.float64)
    with np.errstate(all="ignore"):
        errors = abs(values.astype(np.float32) - values)
    if not errors.any() or (volume.dtype.kind == "f" and not 0 < 1e-4 * np.ptp(values) < errors.max()):
        return None
    return (
        f"a model gets float32, which rounds values of {volume.name} such as {values[errors.argmax()]:.17g}; "
        "renumber ids, subtract an offset, or give --normalize"
    )


def _is_function(model: ResolvedModel) -> bool:
    """A factory is assumed to make a network."""
    return not model.has_factory and all(member.framework is FUNCTIONS for member in model.members)


@contextmanager
def advising(volume: Volume) -> Iterator[None]:
    """Add the likely fix to a model's refusal of the volume."""
    try:
        yield
    except InputError as error:
        if "channel" in str(error) and (advice := _advice(volume)):
            error.args = (f"{error}; {advice}",)
        raise


def _advice(volume: Volume) -> str | None:
    if volume.channels > 1 and volume.times is None and volume.axes.endswith("ZC"):
        return f"if the last axis of {volume.name} is time, add --axes {volume.axes[:-1]}T (axes=)"
    if volume.channels == 1 and re.search(r"_0\d{3}\.", volume.name):
        return (
            "a scan's channels must be stacked in one file, unless its files _0000, _0001 and so on are all "
            "given: as a list in Python, or to a model whose folder states its channels"
        )
    return None
