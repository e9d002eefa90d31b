"""The sizes that a published model says it takes, and what it needs around them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SizeRules:
    """Each tuple has a number for each of the model's axes in space, in voxels of its input."""

    least: tuple[int, ...]
    step: tuple[int, ...]
    """It takes `least` plus any multiple of this, which is 0 for a fixed size."""
    halo: tuple[int, ...]
    """What is unreliable at each side of its output."""
    pads_halo: bool = True
    """The volume is padded, so that its border gets a halo too."""
    tested: tuple[int, ...] | None = None
    """The size of its makers' test, which is one pass without padding."""
