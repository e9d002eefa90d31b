"""Volumes in and out. A format's library is imported only when a file of that format is met."""

from gpujobs.loaders.volumes.destination import plan_result
from gpujobs.loaders.volumes.formats import is_volume_file, open_volume, split_name
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import ResultSpec, Writer

__all__ = ["ResultSpec", "Volume", "Writer", "is_volume_file", "open_volume", "plan_result", "split_name"]
