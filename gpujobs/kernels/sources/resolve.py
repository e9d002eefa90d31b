"""From the caller's `Model` to a `ResolvedModel`: the same in a form that any worker can load.

Files and factories are opened by the workers only, so the caller's process imports no framework for them.
"""

import hashlib
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError
from gpujobs.kernels.model import Model
from gpujobs.kernels.postprocess import Postprocess
from gpujobs.kernels.sources.base import ModelSource
from gpujobs.kernels.sources.bioimageio.source import BioimageioSource
from gpujobs.kernels.sources.factories import FactorySource
from gpujobs.kernels.sources.files import FileSource
from gpujobs.kernels.sources.monai_bundle.source import BundleSource
from gpujobs.kernels.sources.nnunet.source import NnunetSource
from gpujobs.kernels.sources.objects import BuiltInSource, ObjectSource
from gpujobs.kernels.sources.recipe import Recipe
from gpujobs.kernels.sources.size_rules import SizeRules
from gpujobs.kernels.sources.trained_folder import Description, TrainedFolderSource, read_description
from gpujobs.kernels.sources.weights import weights_file
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.log.stored import key_of, stamp_of
from gpujobs.nested import one_or_many
from gpujobs.scheduler.fingerprints import Fingerprinter
from gpujobs.text import note

KINDS: list[type[ModelSource]] = [
    BuiltInSource,
    NnunetSource,
    BioimageioSource,
    BundleSource,
    FileSource,
    TrainedFolderSource,
    FactorySource,
]
"""The kinds that a name or a path can stand for. The first to recognise it wins. `TrainedFolderSource`
claims every folder, so another kind of folder goes before it."""


@dataclass(frozen=True, eq=False)
class ResolvedModel:
    """`options` is the caller's `Model` without its source and weights, and with its folder's defaults."""

    members: tuple[ModelSource, ...]
    options: Model
    description: Description | None
    fingerprint: str
    """It covers all but what factories build, which only a worker knows. Empty unless it was asked for."""

    @property
    def name(self) -> str:
        return self.members[0].name if len(self.members) == 1 else f"an ensemble of {len(self.members)}"

    @property
    def files(self) -> list[Path]:
        return [path for member in self.members for path in member.files]

    @property
    def geometry(self) -> Geometry:
        """The folder's, with the caller's choices in its place."""
        return replace(self.description.geometry if self.description else Geometry(), **self._stated())

    @property
    def required_geometry(self) -> Geometry:
        """What the caller has asked for."""
        return Geometry(**self._stated())

    def _stated(self) -> dict[str, Any]:
        stated = {name: getattr(self.options, name) for name in ("orientation", "spacing")}
        return {name: None if value == "none" else value for name, value in stated.items() if value}

    def postprocess(self, stored: str | None) -> Postprocess:
        activation, described = self.options.activation, self.description
        if (
            isinstance(described, Recipe)
            and described.postprocess
            and described.activation == (activation or "none")
        ):
            return replace(described.postprocess, stored=stored or described.postprocess.stored)
        return Postprocess(activation, described.labels if described else None, stored)

    @property
    def size_rules(self) -> SizeRules | None:
        return self.description.size_rules if isinstance(self.description, Recipe) else None

    @property
    def has_factory(self) -> bool:
        return any(isinstance(member, FactorySource) for member in self.members)


def resolve(model: Any, *, fingerprint: bool = False) -> ResolvedModel:
    """Check what can be checked without running the model, and take a snapshot of the caller's objects."""
    model = model if isinstance(model, Model) else Model(model)
    pairs = _pairs(model.source, model.weights)
    given = [
        (each, source) for source, weights in pairs for each in source_for(source, weights).members(model)
    ]
    members = tuple(member for member, _ in given)
    description = _shared_description(members, model)
    if model.weights_key is not None and all(member.weights is None for member in members):
        raise InputError("--weights-key (weights_key=) chooses among the sets in --weights; give those too")
    options = _with_defaults(model, description)
    options = replace(options, mirror_axes=_mirror_axes(options, members))
    digest = ""
    if fingerprint:
        parts = [_digest(member, source) for member, source in given]
        digest = hashlib.sha256(key_of((parts, options, description)).encode()).hexdigest()
    return ResolvedModel(members, options, description, digest)


def _pairs(source: Any, weights: Any) -> list[tuple[Any, Any]]:
    sources, sets = one_or_many(source), one_or_many(weights)
    if not sources or not sets:
        raise InputError("an ensemble needs at least one model")
    if 1 not in (len(sources), len(sets)) and len(sources) != len(sets):
        raise InputError(
            f"there are {len(sources)} models and {len(sets)} sets of weights: give one for each"
        )
    return [(sources[i % len(sources)], sets[i % len(sets)]) for i in range(max(len(sources), len(sets)))]


def _shared_description(members: tuple[ModelSource, ...], model: Model) -> Description | None:
    """The first member's description serves for all, since all get one input and their outputs are added."""
    described = [(member.name, member.description) for member in members if member.description]
    for (name, one), (other_name, other) in itertools.pairwise(described):
        if (one.labels, one.names) != (other.labels, other.names):
            raise InputError(f"{name} and {other_name} were trained on different labels; run them separately")
        if one.geometry != other.geometry and None in (model.orientation, model.spacing):
            raise InputError(
                f"{name} and {other_name} take scans of different orientation or spacing; run them "
                "separately, or choose for both with --orientation and --spacing"
            )
        if one != other and Recipe in (type(one), type(other)):
            raise InputError(f"{name} and {other_name} prepare their input differently; run them separately")
    if not described:
        return None
    _, first = described[0]
    if model.normalize is None and any(other.normalize != first.normalize for _, other in described):
        note(f"the ensemble's members were normalised differently; all get the first's, {first.normalize}")
    return first


def _with_defaults(model: Model, description: Description | None) -> Model:
    chosen: dict[str, Any] = {}
    for name in ("normalize", "activation", "tta"):
        value = getattr(model, name)
        value = getattr(description, name, None) if value is None else value
        chosen[name] = None if value == "none" else value
    chosen["tta"] = bool(chosen["tta"])
    for name in ("output", "crop"):
        value = getattr(model, name)
        chosen[name] = getattr(description, name, None) if value is None else value
    return replace(model, source=None, weights=None, **chosen)


def _mirror_axes(options: Model, members: tuple[ModelSource, ...]) -> Sequence[int] | None:
    """Those along which all members were mirrored in training. Along another, left and right would swap."""
    if options.mirror_axes is not None and not options.tta:
        raise InputError("--mirror-axes (mirror_axes=) needs --tta (tta=True)")
    described = [member.description for member in members if member.description]
    if options.mirror_axes is not None or not (options.tta and described):
        return options.mirror_axes
    known = [each.mirror_axes for each in described if each.mirror_axes is not None]
    if len(known) < len(described):
        note("the model's folder doesn't say along which axes it may be mirrored; choose with --mirror-axes")
    every = range(len(described[0].window or described[0].patch or ()))
    axes = tuple(axis for axis in every if all(axis in each for each in known))
    if known and not axes:
        note(
            "the model was trained without mirroring, so --tta mirrors nothing; --mirror-axes overrides that"
        )
    return None if len(axes) == len(every) else axes


def source_for(source: Any, weights: Any) -> ModelSource:
    """One member of an ensemble, with the given weights in place of its own."""
    if isinstance(source, Model):
        raise InputError("an ensemble lists sources, not Models: write Model([a, b], ...)")
    member = _named(os.fspath(source)) if isinstance(source, str | os.PathLike) else ObjectSource.of(source)
    weights = member.weights if weights is None else weights
    if isinstance(weights, str | os.PathLike):
        path = Path(weights).expanduser().absolute()
        file = weights_file(path)
        description = member.description or (read_description(path) if path.is_dir() else None)
        files = member.files | {file: stamp_of(file)}
        return replace(member, weights=path, description=description, files=files)
    if weights is not None and not isinstance(weights, Mapping):
        raise InputError(f"weights must be a state dict, a file or a folder, not a {type(weights).__name__}")
    return replace(member, weights=None if weights is None else dict(weights))


def _named(name: str) -> ModelSource:
    path = Path(name).expanduser().absolute()
    for kind in KINDS:
        if source := kind.recognise(name, path):
            return source
    problem = "is in no format that names a network" if os.path.exists(path) else "doesn't exist"
    *hints, last = (kind.HINT for kind in KINDS)
    raise InputError(f"the model {name} {problem}. Give {', '.join(hints)}, or {last}")


def _digest(member: ModelSource, given: Any) -> str:
    identity, weights = member.identity(given), None if isinstance(member.weights, Path) else member.weights
    return Fingerprinter(identity, fixed=True)((identity, weights)).hex() + member.digest_of_files()
