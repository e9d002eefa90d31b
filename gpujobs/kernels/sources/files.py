"""Files that hold a whole network. The suffix tells which framework opens one."""

import glob
import os
from pathlib import Path
from typing import Any, Self

from gpujobs.kernels.frameworks import FRAMEWORKS
from gpujobs.kernels.sources.base import ModelSource
from gpujobs.log.stored import stamp_of


class FileSource(ModelSource):
    HINT = "an ONNX, TorchScript or torch.export file"

    @classmethod
    def recognise(cls, name: str, path: Path) -> Self | None:
        framework = next((each for each in FRAMEWORKS if path.suffix.lower() in each.suffixes), None)
        if not (framework and os.path.isfile(path)):
            return None
        beside = sorted(path.parent.glob(f"{glob.escape(path.name)}?data"))  # a large model's weights
        return cls(name, path, framework, files={file: stamp_of(file) for file in (path, *beside)})

    def identity(self, given: Any) -> list[Any]:
        return [None]  # only the file's content counts, so that it may be moved
