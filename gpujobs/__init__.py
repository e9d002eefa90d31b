"""Put all your GPUs to work with one call: jobs, a model over a volume, or training."""

from typing import TYPE_CHECKING

from gpujobs._lazy import lazy_exports
from gpujobs.kernels import chainer_repairs

if TYPE_CHECKING:
    from gpujobs.devices import Device as Device
    from gpujobs.devices import current_device as current_device
    from gpujobs.errors import GpujobsError as GpujobsError
    from gpujobs.errors import InputError as InputError
    from gpujobs.errors import JobError as JobError
    from gpujobs.grouping import groupby as groupby

__version__ = "0.1.0"

__all__, __getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "devices": ["Device", "current_device"],
        "errors": ["GpujobsError", "InputError", "JobError"],
        "grouping": ["groupby"],
    },
    submodules=["kernels", "loaders"],
)

# Every worker imports this package before it unpickles anything, so a Link finds Chainer repaired.
chainer_repairs.apply_on_import()
