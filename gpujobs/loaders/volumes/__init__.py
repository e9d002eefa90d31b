"""Volumes in and out. A format's library is imported only when a file of that format is met.

open_volume -> FORMAT.read_header -> Source + Header -> Volume.staged -> Volume.read
plan_result -> FORMAT.plan        -> Pending.create  -> Pending.write -> Pending.finish
"""

from gpujobs.loaders.volumes.formats import is_volume_file, open_volume, plan_result, split_name
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import Pending, ResultSpec

__all__ = ["Pending", "ResultSpec", "Volume", "is_volume_file", "open_volume", "plan_result", "split_name"]
