"""The software under the checks, found without importing any of it."""

import platform
import re
from importlib import metadata

from gpujobs import __version__
from gpujobs.devices.gpus import driver_version
from gpujobs.kernels.frameworks import FRAMEWORKS

_LIBRARIES = "|".join(framework.library for framework in FRAMEWORKS)
_RELEVANT = re.compile(rf"numpy|scipy|({_LIBRARIES})(-gpu)?|cupy.*|nvidia-(nccl|cudnn|cuda-nvrtc).*")


def versions() -> list[str]:
    """Lines for a bug report. Two builds of one library, a common cause of trouble, both show."""
    system = f"gpujobs {__version__}, Python {platform.python_version()}, {platform.platform()}"
    found = {
        f"{each.name} {each.version}"
        for each in metadata.distributions()
        if _RELEVANT.fullmatch(each.name or "")
    }
    if driver := driver_version():
        system += f", driver {driver}"
    return [system, ", ".join(sorted(found))]
