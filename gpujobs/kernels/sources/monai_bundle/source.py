"""A MONAI bundle as a model: its folder, or its zip."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import PYTORCH
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions
from gpujobs.kernels.model import Model
from gpujobs.kernels.sources.base import ModelSource
from gpujobs.kernels.sources.monai_bundle import network
from gpujobs.kernels.sources.monai_bundle.config import INFERENCE, METADATA, Config
from gpujobs.kernels.sources.monai_bundle.workflow import Workflow
from gpujobs.kernels.sources.packages import Package
from gpujobs.log.stored import stamp_of
from gpujobs.text import note


@dataclass(frozen=True, eq=False)
class BundleSource(ModelSource):
    """Its `source` is the package, whose config is read once the caller's options are known."""

    HINT = "a MONAI bundle"

    network: Any = None
    tree: Any = None
    checkpoint: tuple[str, str] | None = None
    trusted: bool = False

    @classmethod
    def recognise(cls, name: str, path: Path) -> Self | None:
        if not (package := Package.holding(path, *INFERENCE, METADATA)):
            return None
        if not any(map(package.has, INFERENCE)):
            raise InputError(f"the bundle {name} has no {INFERENCE[0]} or .yaml, which says how to apply it")
        return cls(name, package, PYTORCH)

    def members(self, model: Model) -> list[Self]:
        super().members(model)
        try:
            return [self._read(model)]
        except InputError as error:
            raise type(error)(f"the bundle {self.name}: {error}") from None

    def _read(self, model: Model) -> Self:
        package, config = self.source, Config(self.source)
        workflow = Workflow(config)
        recipe, notes = workflow.recipe(model.activation)
        checkpoint, script = workflow.checkpoint(), network.script_file(workflow.network)
        code = None if script else network.first_code(workflow.network)
        if code and not model.trust_code:
            raise InputError(
                f"its network needs {code}, which is code; if you trust it, give --trust-code "
                "(trust_code=True)"
            )
        if self.weights is not None:
            checkpoint = None
        elif not (checkpoint or script):
            if not isinstance(workflow.network, network.Code):
                raise InputError("it loads no weights, as when models/model.pt is missing; give --weights")
            notes.append(f"it loads no weights, so they are random unless {workflow.network} loads its own")
        named = [*config.files, *(checkpoint or ())[:1], *([script] if script else [])]
        files = self.files | package.stamps(*named)
        if code:
            found = (*package.root.glob("scripts/**/*.py"), *package.root.glob("*.py"))
            files |= {path: stamp_of(path) for path in sorted(found)}
        for text in notes:
            note(f"{self.name}: {text}")
        parts = {"network": workflow.network, "tree": config.tree, "checkpoint": checkpoint}
        return replace(self, description=recipe, files=files, trusted=model.trust_code, **parts)

    def identity(self, given: Any) -> list[Any]:
        return [None]  # only the files' content counts, so that it may be moved

    def build(self) -> Any:
        if self.network is None:
            raise InputError(f"give the bundle {self.name} itself as the model, not a function that names it")
        return network.build(self.network, self.tree, self.source, self.trusted)

    def make_predictor(self, options: PredictorOptions) -> tuple[Predictor, str]:
        if self.checkpoint:
            name, key = self.checkpoint
            with self.source.open(name) as file:
                saved = PYTORCH.module("checkpoints").read_weights(self.source.root / name, file)
            options = replace(options, weights=saved[key] if isinstance(saved.get(key), Mapping) else saved)
        return super().make_predictor(options)
