"""Models that need no file: an object or function of the caller's, or one that comes with gpujobs."""

from pathlib import Path
from typing import Any, Self

from gpujobs.errors import InputError
from gpujobs.kernels.blobs import Blobs
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions, inference_framework
from gpujobs.kernels.sources.base import ModelSource
from gpujobs.scheduler.definitions import allow_module_proxies


class ObjectSource(ModelSource):
    """Its `source` is the packed object, so that later changes to the original don't reach the run."""

    @classmethod
    def of(cls, model: Any) -> Self:
        framework = inference_framework(model)
        name = getattr(model, "__name__", type(model).__name__)
        allow_module_proxies()
        try:
            return cls(name, framework.predictor_class().pack(model), framework)
        except Exception as error:
            raise InputError(
                f"the model {name} can't be sent to the workers ({error}); build it in a function, "
                'and give that as "file.py:name"'
            ) from error

    def identity(self, given: Any) -> list[Any]:
        return self.framework.predictor_class().identity(given)

    def build(self) -> Any:
        return self.framework.predictor_class().unpack(self.source)


BUILT_IN = {"blobs": Blobs}


class BuiltInSource(ModelSource):
    HINT = ", ".join(BUILT_IN)

    @classmethod
    def recognise(cls, name: str, path: Path) -> Self | None:
        return cls(name, name) if name in BUILT_IN else None

    def make_predictor(self, options: PredictorOptions) -> tuple[Predictor, str]:
        return BUILT_IN[self.source](options), ""
