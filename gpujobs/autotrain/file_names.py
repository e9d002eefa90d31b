"""What a scan or its labels are called, for pairing them and in messages."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gpujobs.loaders.positions.table import scan_name

_ROLES = {
    *("image", "images", "img", "im", "raw", "scan", "volume", "vol"),
    *("label", "labels", "lbl", "mask", "masks", "seg", "segmentation", "gt", "points", "positions"),
}


def stem_of(path: Path) -> str:
    return scan_name(path.name)


def case_of(name: str) -> str:
    """A name without letter case, punctuation, words such as "mask", or nnU-Net's first channel, `_0000`."""
    words = re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=\d)_0000$", "", name).casefold())
    return " ".join(word for word in words if word not in _ROLES)


class FileNames:
    """Of all images, or all labels. A file's way leads to it from the folder that they have in common."""

    def __init__(self, paths: Sequence[Path]) -> None:
        whole = {path: Path(os.path.abspath(path)) for path in paths}
        root = os.path.commonpath([path.parent for path in whole.values()] or [Path(os.sep)])
        self._ways = {path: own.relative_to(root) for path, own in whole.items()}
        self._stems = Counter(map(stem_of, paths))
        self._tops = Counter(way.parts[:1] for way in self._ways.values())

    def shown(self, path: Path) -> str:
        return str(self._ways[path])

    def way(self, path: Path) -> str:
        """As `infer` names the result of a series in an archive."""
        return "_".join((*self._ways[path].parts[:-1], stem_of(path)))

    def name(self, path: Path) -> str:
        return stem_of(path) if self._stems[stem_of(path)] == 1 else self.way(path)

    def only_channel(self, path: Path) -> str:
        """nnU-Net numbers a scan's file even if it has no other."""
        return self.name(path).removesuffix("_0000")

    def folder(self, path: Path) -> str:
        """The first folder on the way, if it holds no other: that of the patient."""
        parts = self._ways[path].parts
        return case_of(parts[0] if len(parts) > 1 and self._tops[parts[:1]] == 1 else self.name(path))

    def case(self, path: Path) -> str:
        return case_of(self.name(path))
