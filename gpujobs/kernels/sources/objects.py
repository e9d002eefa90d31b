"""Models that the caller has built: a framework's own object, or a function."""

from typing import Any, Self

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.predictor import inference_framework
from gpujobs.kernels.sources.base import ModelSource


class ObjectSource(ModelSource):
    """Its `source` is the packed object, so that later changes to the original don't reach the run."""

    @classmethod
    def of(cls, model: Any) -> Self:
        framework = inference_framework(model)
        name = getattr(model, "__name__", type(model).__name__)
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
