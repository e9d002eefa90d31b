"""What every kind of model source offers."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from gpujobs.errors import GpujobsError, InputError
from gpujobs.kernels.frameworks import FUNCTIONS, Framework
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions
from gpujobs.kernels.model import Model
from gpujobs.kernels.sources.weights import read_weights
from gpujobs.log.stored import Stamp, key_of, stamp_of
from gpujobs.scheduler.workers import preload

if TYPE_CHECKING:
    from gpujobs.kernels.sources.trained_folder import Description


@dataclass(frozen=True, eq=False)
class ModelSource:
    """One network. The caller makes this without opening the model, and each worker calls `load`."""

    HINT: ClassVar[str]
    """How to name this kind, for a user whose model wasn't recognised."""

    name: str
    source: Any
    framework: Framework = FUNCTIONS
    weights: Path | Mapping[str, Any] | None = None
    description: "Description | None" = None
    files: dict[Path, Stamp] = field(default_factory=dict)
    """The size and time of change of each file that it is read from."""

    @classmethod
    def recognise(cls, name: str, path: Path) -> Self | None:
        """The source that the user's `name` stands for, if it is of this kind. `path` is that as a path."""
        raise NotImplementedError

    def members(self, model: Model) -> list[Self]:
        """The networks that it stands for under the caller's options: an nnU-Net folder has one a fold."""
        if model.folds is not None:
            raise InputError(f"--folds (folds=) is for an nnU-Net folder, and {self.name} is none")
        return [self]

    def identity(self, given: Any) -> list[Any]:
        """What its fingerprint covers beside the weights and the files. `given` is what the user gave."""
        return [key_of(self.source)]

    def preload(self) -> list[str]:
        """What the forkserver should import for it. Only the libraries listed there are safe to fork."""
        return [name for name in preload.FRAMEWORKS if name == self.framework.library]

    def build(self) -> Any:
        """What the framework's predictor is made from. Only workers call this."""
        return self.source

    def make_predictor(self, options: PredictorOptions) -> tuple[Predictor, str]:
        return self.framework.predictor_class()(self.build(), options), ""

    def load(self, options: PredictorOptions) -> tuple[Predictor, str]:
        """The network on its device and, for a factory, a digest of what it built."""
        for path, stamp in self.files.items():
            if not path.exists() or stamp_of(path) != stamp:
                raise InputError(f"{path} changed during the run: run again when it is complete")
        try:
            weights = read_weights(self.weights) if isinstance(self.weights, Path) else self.weights
            return self.make_predictor(replace(options, weights=weights))
        except (GpujobsError, MemoryError):
            raise
        except Exception as error:  # each framework has its own exceptions for a damaged file
            cause = re.sub(r":\s*\n\s*", ": ", f"{type(error).__name__}: {error}").splitlines()[0]
            raise InputError(f"the model {self.name} can't be loaded: {cause}") from error

    def digest_of_files(self) -> str:
        digests = []
        for path in self.files:
            with open(path, "rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return "".join(digests)
