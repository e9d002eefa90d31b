"""A bioimage.io package as a model: its folder, its zip, or its description."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from gpujobs.errors import InputError, require
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions
from gpujobs.kernels.model import Model
from gpujobs.kernels.sources.base import ModelSource
from gpujobs.kernels.sources.bioimageio import network, processing
from gpujobs.kernels.sources.bioimageio.processing import Postprocessing
from gpujobs.kernels.sources.bioimageio.sizes import PackageGeometry, rules_and_crop
from gpujobs.kernels.sources.bioimageio.tensors import BATCH, Tensor, read_tensors
from gpujobs.kernels.sources.packages import Package
from gpujobs.kernels.sources.recipe import Recipe
from gpujobs.text import note

_DESCRIPTIONS = ("bioimageio.yaml", "rdf.yaml")
_DESCRIPTION = re.compile(r"(.*\.)?(bioimageio|rdf)\.ya?ml")
_VERSION = re.compile(r"0\.([45])(\.\d+)*")


@dataclass(frozen=True, eq=False)
class BioimageioSource(ModelSource):
    """Its `source` is the package, whose description is read once the caller's options are known."""

    HINT = "a bioimage.io package"

    rdf: str = ""
    parts: tuple[network.Weights, Tensor, list[tuple[Tensor, Postprocessing | None]]] | None = None

    @classmethod
    def recognise(cls, name: str, path: Path) -> Self | None:
        if _DESCRIPTION.fullmatch(path.name) and os.path.isfile(path):
            return cls(name, Package(path.parent), rdf=path.name)
        names = (*_DESCRIPTIONS, *sorted(each.name for each in path.glob("*.bioimageio.yaml")))
        package = Package.holding(path, *names)
        return cls(name, package, rdf=next(filter(package.has, names))) if package else None

    def members(self, model: Model) -> list[Self]:
        super().members(model)
        try:
            return [self._read(model)]
        except InputError as error:
            raise InputError(f"the package {self.name}: {error}") from None
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            cause = f"the entry {error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{self.rdf} in {self.name} is no valid description: {cause}") from None

    def _read(self, model: Model) -> Self:
        package, rdf = self.source, self._description()
        if rdf["type"] != "model":
            raise InputError(f"it is of the type {rdf['type']}, and no model")
        if not (version := _VERSION.fullmatch(str(rdf["format_version"]))):
            raise InputError(f"its format {rdf['format_version']} isn't supported, only 0.4 and 0.5")
        is_old = version[1] == "4"
        given, outputs = read_tensors(rdf, is_old)
        weights = network.choose_weights(package, rdf["weights"], model.trust_code)
        kept = _kept(outputs, model.output)
        rules, crop = rules_and_crop(given, kept, model.downscale, not is_old, self._test_shape(given))
        recipe = Recipe(
            None,
            None if model.normalize else processing.normalization(given),
            "none",
            input_channels=given.channels,
            own_geometry=PackageGeometry(letters="".join(axis.letter for axis in given.space)),
            array_axes=given.letters.replace(BATCH, "T"),
            size_rules=rules,
            crop=crop,
        )
        if rdf.get("run_mode"):
            note(f"{self.name}: the run mode {rdf['run_mode']['name']} is ignored, as by bioimageio.core")
        finished = [(each, _postprocessing(each, model) if each in kept else None) for each in outputs]
        return replace(
            self,
            framework=weights.framework,
            description=recipe,
            files=self.files | package.stamps(self.rdf, weights.file, *weights.others),
            parts=(weights, given, finished),
        )

    def _description(self) -> Any:
        yaml = require("ruamel.yaml", "bioimageio", self.HINT)
        try:
            return yaml.YAML(typ="safe", pure=True).load(self.source.read(self.rdf))
        except yaml.YAMLError as error:
            raise InputError(f"{self.rdf} can't be read: {' '.join(str(error).split())}") from None

    def _test_shape(self, given: Tensor) -> tuple[int, ...] | None:
        """A package works without its test."""
        with (
            suppress(InputError, ValueError),
            self.source.open(network.own_file(self.source, given.test_file or "")) as file,
        ):
            np.lib.format.read_magic(file)
            return np.lib.format.read_array_header_1_0(file)[0]
        return None

    def identity(self, given: Any) -> list[Any]:
        return [self.parts and self.parts[0].format]  # beside the files' content, so that it may be moved

    def make_predictor(self, options: PredictorOptions) -> tuple[Predictor, str]:
        if self.parts is None:
            raise InputError(
                f"give the package {self.name} itself as the model, not a function that names it"
            )
        weights, given, outputs = self.parts
        inner = network.load(self.source, weights, options)
        return network.PackagePredictor(inner, given, outputs, options.device), ""


def _kept(outputs: Sequence[Tensor], wanted: str | int | None) -> list[Tensor]:
    kept = [
        each for place, each in enumerate(outputs) if wanted is None or str(wanted) in (each.id, str(place))
    ]
    if not kept:
        raise InputError(f"it has no output {wanted!r}; it has {', '.join(each.id for each in outputs)}")
    return kept


def _postprocessing(output: Tensor, model: Model) -> Postprocessing:
    """The caller's activation takes its place."""
    return Postprocessing((), "float32") if model.activation else processing.postprocessing(output)
