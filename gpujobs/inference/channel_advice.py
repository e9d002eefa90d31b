"""What to say where a volume's channels may not be the ones that the user means."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import FUNCTIONS
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.volumes import Volume


def time_series_note(volume: Volume, model: ResolvedModel) -> str | None:
    """Many programs write a step of 1 into any file, so that counts only if the model could take frames."""
    timing = volume.frame_time
    if volume.channels == 1 or timing is None or model.description:
        return None
    # A network that takes these channels was built for them. A factory is assumed to make one.
    functions = not model.has_factory and all(member.framework is FUNCTIONS for member in model.members)
    if timing.step == 1 and not functions:
        return None
    step = f"{timing.step:g} {timing.unit}s" if timing.unit else f"{timing.step:g}"
    return (
        f"{volume.name} gives its fourth axis a step of {step}, and it is taken for channels; "
        "--axes XYZT (axes=) runs each frame by itself, and --axes XYZC keeps it so"
    )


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
            "given: as a list in Python, or to a built-in network from gpujobs train"
        )
    return None
