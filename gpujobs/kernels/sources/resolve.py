"""From the caller's `Model` to a `ResolvedModel`: the same in a form that any worker can load.

Files and factories are opened by the workers only, so the caller's process imports no framework for them.
"""

import glob
import hashlib
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpujobs.errors import GpujobsError, InputError
from gpujobs.kernels import frameworks
from gpujobs.kernels.blobs import Blobs
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions
from gpujobs.kernels.model import Model
from gpujobs.kernels.sources import factories
from gpujobs.kernels.sources.trained_folder import Description, read_description
from gpujobs.kernels.sources.weights import read_weights, weights_file
from gpujobs.log.stored import Stamp, key_of, stamp_of
from gpujobs.scheduler.fingerprints import Fingerprinter
from gpujobs.scheduler.seeding import Seeder
from gpujobs.scheduler.workers.preload import frameworks_imported_by
from gpujobs.text import note

BUILT_IN = {"blobs": Blobs}


@dataclass(frozen=True, eq=False)
class ModelSource:
    """One network. `kind` says what `source` is: "built-in", "file", "factory", "folder" or "object"."""

    name: str
    kind: str
    source: Any
    adapter: str = ""
    weights: Path | Mapping[str, Any] | None = None
    description: Description | None = None
    files: dict[Path, Stamp] = field(default_factory=dict)
    """The size and time of change of each file that it is read from."""

    def load(self, options: PredictorOptions) -> tuple[Predictor, str]:
        """The network on its device and, for a factory, a digest of what it built."""
        for path, stamp in self.files.items():
            if not path.exists() or stamp_of(path) != stamp:
                raise InputError(f"{path} changed during the run: run again when it is complete")
        try:
            return self._load(options)
        except (GpujobsError, MemoryError):
            raise
        except Exception as error:  # each framework has its own exceptions for a damaged file
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise InputError(f"the model {self.name} can't be loaded: {cause}") from error

    def _load(self, options: PredictorOptions) -> tuple[Predictor, str]:
        weights = read_weights(self.weights) if isinstance(self.weights, Path) else self.weights
        options = replace(options, weights=weights)
        if self.kind == "built-in":
            return BUILT_IN[self.source](options), ""
        if self.kind == "factory":
            return self._load_built(options)
        module = frameworks.named(self.adapter)
        if self.kind == "object":
            return module.adapt(module.unpack(self.source), options), ""
        return module.adapt(self.source.build() if self.kind == "folder" else self.source, options), ""

    def _load_built(self, options: PredictorOptions) -> tuple[Predictor, str]:
        # Every worker calls the factory, and all must get the same network even if it draws its weights.
        Seeder().seed(0, 0)
        model, code = factories.build(self.source)
        if isinstance(model, str | os.PathLike):
            inner = _member(model, self.weights)
            return inner.load(options)[0], code + _digest_files(inner)
        name = frameworks.name_for(model)
        adapter = frameworks.named(name).adapt(model, options)
        return adapter, code + Fingerprinter([], fixed=True)(adapter.weights()).hex()


@dataclass(frozen=True, eq=False)
class ResolvedModel:
    """`options` is the caller's `Model` without its source and weights, and with its folder's defaults."""

    members: tuple[ModelSource, ...]
    options: Model
    description: Description | None
    fingerprint: str
    """Of everything but what factories build, which only a worker knows. Empty unless it was asked for."""

    @property
    def name(self) -> str:
        return self.members[0].name if len(self.members) == 1 else f"an ensemble of {len(self.members)}"

    @property
    def preload(self) -> list[str]:
        known = [name for member in self.members for name in frameworks.PRELOADS.get(member.adapter, ())]
        homes = [member.source.rpartition(":")[0] for member in self.members if member.kind == "factory"]
        return known + [name for home in homes for name in frameworks_imported_by(home)]

    @property
    def files(self) -> list[Path]:
        return [path for member in self.members for path in member.files]

    @property
    def has_factory(self) -> bool:
        return any(member.kind == "factory" for member in self.members)


def resolve(model: Any, *, fingerprint: bool = False) -> ResolvedModel:
    """Check what can be checked without running the model, and take a snapshot of the caller's objects."""
    model = model if isinstance(model, Model) else Model(model)
    pairs = _pairs(model.source, model.weights)
    members = tuple(_member(source, weights) for source, weights in pairs)
    description = _shared_description(members, model)
    options = _with_defaults(model, description)
    digest = ""
    if fingerprint:
        parts = [_digest(member, source) for member, (source, _) in zip(members, pairs, strict=True)]
        digest = hashlib.sha256(key_of((parts, options, description)).encode()).hexdigest()
    return ResolvedModel(members, options, description, digest)


def _pairs(source: Any, weights: Any) -> list[tuple[Any, Any]]:
    sources, sets = (
        list(given) if isinstance(given, list | tuple) else [given] for given in (source, weights)
    )
    if not sources or not sets:
        raise InputError("an ensemble needs at least one model")
    if 1 not in (len(sources), len(sets)) and len(sources) != len(sets):
        raise InputError(
            f"there are {len(sources)} models and {len(sets)} sets of weights: give one for each"
        )
    return [(sources[i % len(sources)], sets[i % len(sets)]) for i in range(max(len(sources), len(sets)))]


def _shared_description(members: tuple[ModelSource, ...], model: Model) -> Description | None:
    """The first folder's. The others get the same input, and their classes are taken to be the same."""
    described = [(member.name, member.description) for member in members if member.description]
    for (name, one), (other_name, other) in itertools.pairwise(described):
        if (one.labels, one.names) != (other.labels, other.names):
            raise InputError(f"{name} and {other_name} were trained on different labels; run them separately")
    first = described[0][1] if described else None
    if (
        first
        and model.normalize is None
        and any(other.normalize != first.normalize for _, other in described)
    ):
        note(f"the ensemble's members were normalised differently; all get the first's, {first.normalize}")
    return first


def _with_defaults(model: Model, description: Description | None) -> Model:
    chosen: dict[str, Any] = {}
    for name in ("normalize", "activation", "tta"):
        value = getattr(model, name)
        value = getattr(description, name, None) if value is None else value
        chosen[name] = None if value == "none" else value
    chosen["tta"] = bool(chosen["tta"])
    return replace(model, source=None, weights=None, **chosen)


def _member(source: Any, weights: Any) -> ModelSource:
    if isinstance(source, Model):
        raise InputError("an ensemble lists sources, not Models: write Model([a, b], ...)")
    member = _named(os.fspath(source)) if isinstance(source, str | os.PathLike) else _packed(source)
    weights = member.weights if weights is None else weights
    if isinstance(weights, str | os.PathLike):
        path = Path(weights).expanduser().absolute()
        file = weights_file(path)
        description = member.description or (read_description(path) if path.is_dir() else None)
        return replace(
            member, weights=path, description=description, files=member.files | {file: stamp_of(file)}
        )
    if weights is not None and not isinstance(weights, Mapping):
        raise InputError(f"weights must be a state dict, a file or a folder, not a {type(weights).__name__}")
    return replace(member, weights=None if weights is None else dict(weights))


def _named(name: str) -> ModelSource:
    if name in BUILT_IN:
        return ModelSource(name, "built-in", name)
    path = Path(name).expanduser().absolute()
    if os.path.isdir(path):
        description = read_description(path)
        if description is None or not description.builtin:
            raise InputError(
                f"{name} describes no built-in network. If it holds the weights of your own, "
                f"name that too: --model file.py:name --weights {name}"
            )
        return ModelSource(name, "folder", description, "pytorch", path, description)
    if os.path.isfile(path) and path.suffix.lower() in frameworks.FILE_KINDS:
        beside = sorted(path.parent.glob(f"{glob.escape(path.name)}?data"))  # a large ONNX file's weights
        return ModelSource(
            name, "file", path, frameworks.name_for(path), files={p: stamp_of(p) for p in (path, *beside)}
        )
    if located := factories.locate(name):
        return ModelSource(name, "factory", located)
    problem = "is in no format that names a network" if os.path.exists(path) else "doesn't exist"
    raise InputError(
        f"the model {name} {problem}. Give {', '.join(BUILT_IN)}, an ONNX, TorchScript or torch.export file, "
        "a folder from gpujobs train, or file.py:name (with --weights for its weights)"
    )


def _packed(model: Any) -> ModelSource:
    adapter = frameworks.name_for(model)
    name = getattr(model, "__name__", type(model).__name__)
    try:
        return ModelSource(name, "object", frameworks.named(adapter).pack(model), adapter)
    except Exception as error:
        raise InputError(
            f"the model {name} can't be sent to the workers ({error}); build it in a function, "
            'and give that as "file.py:name"'
        ) from error


def _digest(member: ModelSource, source: Any) -> str:
    weights = None if isinstance(member.weights, Path) else member.weights
    if member.kind == "object":
        identity = frameworks.named(member.adapter).identity(source)
    else:
        identity = [None if member.kind == "file" else key_of(member.source)]
    return Fingerprinter(identity, fixed=True)((identity, weights)).hex() + _digest_files(member)


def _digest_files(member: ModelSource) -> str:
    digests = []
    for path in member.files:
        with open(path, "rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return "".join(digests)
