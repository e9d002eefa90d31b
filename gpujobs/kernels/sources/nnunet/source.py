"""A result folder as a model source, with one member for each fold."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import PYTORCH
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions
from gpujobs.kernels.model import Model
from gpujobs.kernels.sources.base import ModelSource
from gpujobs.kernels.sources.nnunet import folder
from gpujobs.kernels.sources.nnunet.checkpoint import read_training
from gpujobs.kernels.sources.nnunet.labels import Regions
from gpujobs.kernels.sources.nnunet.plans import read_plans
from gpujobs.log.stored import stamp_of


class NnunetSource(ModelSource):
    """Its `source` is the folder, and that of its members their `Network`."""

    HINT = "an nnU-Net result folder"

    @classmethod
    def recognise(cls, name: str, path: Path) -> Self | None:
        if folder.is_result_folder(path):
            return cls(name, path, PYTORCH)
        folder.refuse_near_miss(name, path)
        return None

    def members(self, model: Model) -> list[Self]:
        paths = self._checkpoints(model)
        first, *others = map(read_training, paths)
        if others := [other for other in others if other != first]:
            raise InputError(
                f"the folds of {self.name} are from different trainings, {first} and {others[0]}; "
                "choose among them with --folds"
            )
        network, recipe = read_plans(self.source, first, model.trust_code)
        if isinstance(recipe.postprocess, Regions) and model.activation == "softmax":
            raise InputError(
                f"{self.name} was trained on regions, which may overlap; their probabilities are the "
                "activation sigmoid"
            )
        folder.note_postprocessing(self.source)
        shared = [self.source / folder.PLANS, self.source / folder.DATASET]
        member = replace(self, source=network, description=recipe)
        return [
            replace(member, weights=path, files={file: stamp_of(file) for file in (*shared, path)})
            for path in paths
        ]

    def _checkpoints(self, model: Model) -> list[Path]:
        if self.weights is None:
            return folder.checkpoints(self.source, model.folds)
        is_file = isinstance(self.weights, Path) and self.weights.is_file()
        if not is_file or model.folds is not None or model.weights_key is not None:
            raise InputError(
                "for an nnU-Net folder, --weights (weights=) names a checkpoint's file, in place of --folds "
                "and without --weights-key"
            )
        return [Path(str(self.weights))]

    def make_predictor(self, options: PredictorOptions) -> tuple[Predictor, str]:
        weights: Any = options.weights
        net = PYTORCH.module("nnunet_networks", self.HINT).build(self.source, weights["network_weights"])
        predictor = PYTORCH.predictor_class()(net, replace(options, weights=None))
        predictor.signature = replace(
            predictor.signature, channels=self.source.channels, multiple=self.source.multiple
        )
        return predictor, ""
