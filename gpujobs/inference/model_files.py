"""The files that a worker reads a model from."""

from pathlib import Path

from gpujobs.kernels.sources.base import ModelSource
from gpujobs.kernels.sources.factories import FactorySource
from gpujobs.scheduler.inputs import with_imports


def files_of(source: ModelSource) -> list[Path]:
    """With a factory's file, and the user's own that it imports."""
    home = source.source.rpartition(":")[0] if isinstance(source, FactorySource) else ""
    return [*source.files, *map(Path, with_imports([home] * home.endswith(".py"), ["."]))]
