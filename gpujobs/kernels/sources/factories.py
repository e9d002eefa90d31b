"""Models named as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import inspect
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle

from gpujobs.errors import GpujobsError, InputError
from gpujobs.kernels.frameworks import FRAMEWORKS, is_instance
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions, inference_framework
from gpujobs.kernels.sources.base import ModelSource
from gpujobs.scheduler.fingerprints import Fingerprinter
from gpujobs.scheduler.seeding import Seeder
from gpujobs.scheduler.workers.preload import frameworks_imported_by
from gpujobs.scheduler.workers.signals import Signalled

_SPEC = re.compile(r"(.+\.py|[\w.]+):([\w.]+)")


class FactorySource(ModelSource):
    HINT = "file.py:name (with --weights for its weights)"

    @classmethod
    def recognise(cls, name: str, path: Path) -> Self | None:
        return cls(name, located) if (located := _locate(name)) else None

    def preload(self) -> list[str]:
        return frameworks_imported_by(self.source.rpartition(":")[0])

    def make_predictor(self, options: PredictorOptions) -> tuple[Predictor, str]:
        # Every worker calls the factory, and all must get the same network even if it draws its weights.
        Seeder().seed(0, 0)
        model, code = _build(self.source)
        if isinstance(model, str | os.PathLike):
            from gpujobs.kernels.sources.resolve import source_for  # which imports this module

            inner = source_for(model, self.weights)
            return inner.load(options)[0], code + inner.digest_of_files()
        predictor = inference_framework(model).predictor_class()(model, options)
        return predictor, code + Fingerprinter([], fixed=True)(predictor.weights()).hex()


def _locate(spec: str) -> str | None:
    """The same factory with its file's path made absolute. None if `spec` names no factory."""
    if not (match := _SPEC.fullmatch(spec)):
        return None
    if not match[1].endswith(".py"):
        return spec
    path = Path(match[1]).expanduser()
    if not path.is_file():
        raise InputError(f"the model's file {match[1]} doesn't exist: check the path")
    return f"{path.absolute()}:{match[2]}"


def call_factory(spec: str) -> Any:
    return _build(spec)[0]


def _build(spec: str) -> tuple[Any, str]:
    """What a factory returns, and a digest of the file that defines it."""
    if (located := _locate(spec)) is None:
        raise InputError(f"{spec!r} is not of the form file.py:name or package.module:name")
    home, _, name = located.rpartition(":")
    if not home.endswith(".py") and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # as under `python -m gpujobs`
    try:
        module = (
            import_file(Path(home), Path(home).read_bytes())
            if home.endswith(".py")
            else importlib.import_module(home)
        )
        model = _call(module, name, spec)
    except (GpujobsError, Signalled):
        raise
    except SystemExit:
        raise InputError(
            f"the model {spec} could not be built: its code exits; "
            "put what only a script should do under if __name__ == '__main__'"
        ) from None
    except Exception as error:
        raise InputError(f"the model {spec} could not be built: {type(error).__name__}: {error}") from error
    file = getattr(module, "__file__", None)
    return model, hashlib.sha256(Path(file).read_bytes() if file else b"").hexdigest()


def import_file(path: Path, code: bytes) -> ModuleType:
    # A name of its own, since the file may well be called model.py or test.py.
    name = f"_gpujobs_model_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # as for a script, so that it finds its neighbours
    # Not through cached bytecode, which misses an edit made within the same second.
    exec(compile(code, path, "exec"), vars(module))
    cloudpickle.register_pickle_by_value(module)
    return module


def _call(module: ModuleType, name: str, spec: str) -> Any:
    factory: Any = module
    for part in name.split("."):
        if not hasattr(factory, part):
            raise InputError(f"the model {spec} could not be built: there is no {name} in that module")
        factory = getattr(factory, part)
    if any(is_instance(factory, *each.model_classes) for each in FRAMEWORKS):
        return factory  # the name is that of the model itself
    try:
        inspect.signature(factory).bind()
    except (TypeError, ValueError):
        raise InputError(f"{spec} must be a function without arguments that returns the model") from None
    return factory()
