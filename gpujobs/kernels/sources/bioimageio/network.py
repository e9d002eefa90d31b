"""A package's network: which of its weights are taken, and a predictor with our order of axes."""

import hashlib
import importlib
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.kernels.frameworks import ONNX, PYTORCH, Framework
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions, Signature, with_keys
from gpujobs.kernels.sources.bioimageio.processing import Postprocessing
from gpujobs.kernels.sources.bioimageio.tensors import BATCH, CHANNEL, SINGLE, Tensor
from gpujobs.kernels.sources.factories import import_file
from gpujobs.kernels.sources.packages import Package
from gpujobs.nested import one_or_many

STATE_DICT = "pytorch_state_dict"
_FORMATS = {"torchscript": PYTORCH, "pytorch_script": PYTORCH, "onnx": ONNX, STATE_DICT: PYTORCH}
"""Those that need no Python code come first."""


@dataclass(frozen=True)
class Weights:
    format: str
    file: str
    sha256: str | None
    others: tuple[str, ...] = ()
    """ONNX's external data, or the file with the network's code."""
    callable: str = ""
    """For a state dict: its name in that file, or else with its module's."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    trusted: bool = False

    @property
    def framework(self) -> Framework:
        return _FORMATS[self.format]


def own_file(package: Package, source: str) -> str:
    """A description from the web names its files by address, and they may have been put beside it."""
    if "://" not in source:
        return source
    if not package.has(name := posixpath.basename(source.partition("?")[0].removesuffix("/content"))):
        raise InputError(f"it names {source}, and nothing is fetched; download the whole package as a zip")
    return name


def choose_weights(package: Package, listed: dict[str, Any], trust_code: bool) -> Weights:
    present = [name for name in _FORMATS if listed.get(name)]
    if not present:
        raise InputError(
            f"its weights are {', '.join(listed)}, and only TorchScript, ONNX and PyTorch's are supported"
        )
    errors = []
    for name in sorted(present, key=lambda name: not find_spec(_FORMATS[name].library)):
        try:
            return _weights(package, name, listed[name], trust_code)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _weights(package: Package, format: str, entry: dict[str, Any], trust_code: bool) -> Weights:
    weights = Weights(format, own_file(package, entry["source"]), entry.get("sha256"), trusted=trust_code)
    if external := entry.get("external_data"):
        if not package.path.is_dir():
            raise InputError("its ONNX weights lie in two files, which can't be read from a zip; unpack it")
        weights = replace(weights, others=(own_file(package, external["source"]),))
    if format == STATE_DICT:
        if isinstance(code := entry["architecture"], str):
            source, _, name = code.rpartition(":")
            kwargs = entry.get("kwargs")
        else:
            source, kwargs = code.get("source"), code.get("kwargs")
            name = code["callable"] if source else f"{code['import_from']}.{code['callable']}"
        if not trust_code:
            raise InputError(
                f"its network is the Python code {source or name}; if you trust it, give --trust-code "
                "(trust_code=True)"
            )
        others = (own_file(package, source),) if source else ()
        weights = replace(weights, others=others, callable=name, kwargs=kwargs or {})
    package.stamps(weights.file, *weights.others)  # which refuses those that are missing
    return weights


def load(package: Package, weights: Weights, options: PredictorOptions) -> Predictor:
    """Only workers call this."""
    with package.open(weights.file) as file:
        if weights.sha256 and hashlib.sha256(file.read()).hexdigest() != weights.sha256.lower():
            raise InputError(f"{weights.file} in {package.path} fails its checksum; download it again")
        file.seek(0)
        kind = weights.framework.predictor_class()
        if weights.framework == ONNX:
            return kind(package.root / weights.file if package.path.is_dir() else file.read(), options)
        if weights.format != STATE_DICT:
            read = PYTORCH.module("package_scripts").read_script
            return kind(read(package.root / weights.file, file, weights.trusted), options)
        if options.weights is None:
            saved = PYTORCH.module("checkpoints").read_weights(package.root / weights.file, file)
            options = replace(options, weights=saved)
    package.allow_imports()
    module, _, name = weights.callable.rpartition(".")
    if weights.others:
        home = import_file(package.root / weights.others[0], package.read(weights.others[0]))
    else:
        home = importlib.import_module(module)
    return kind(getattr(home, name)(**weights.kwargs), options)


class PackagePredictor(Predictor):
    """It takes and gives `(N, C, *size)`. An output without postprocessing is one that won't be kept."""

    def __init__(
        self,
        inner: Predictor,
        given: Tensor,
        outputs: list[tuple[Tensor, Postprocessing | None]],
        device: Device,
    ) -> None:
        self._inner, self._given, self._outputs, self._arrays = inner, given, outputs, inner.arrays(device)
        self._letters = BATCH + CHANNEL + "".join(axis.letter for axis in given.space)
        self.notes, self.input_errors = inner.notes, inner.input_errors
        inner.channel_axis = max(0, given.letters.find(CHANNEL))
        own, batch = inner.signature, given.axis(BATCH)
        stated = dict(zip(given.letters, (own.batch, own.channels, *(own.size or ())), strict=False))
        one_at_a_time = batch is None or (batch.least and not batch.step)
        self.signature = Signature(
            len(given.space),
            given.channels,
            tuple(stated.get(axis.letter) for axis in given.space) if own.size else None,
            1 if one_at_a_time else stated.get(BATCH) if own.size else own.batch,
            whole=own.whole,
        )

    def arrays(self, device: Device) -> HostArrays:
        return self._arrays

    def __call__(self, batch: Any) -> Any:
        self._inner.recurring = self.recurring
        found = with_keys(self._inner(self._for_the_network(batch)))
        found = list(found.values()) if isinstance(found, Mapping) else one_or_many(found)
        if len(found) < len(self._outputs):
            raise InputError(f"the package describes {len(self._outputs)} outputs, and gives {len(found)}")
        results: dict[str | None, Any] = {}
        for value, (tensor, postprocessing) in zip(found, self._outputs, strict=False):
            if postprocessing:
                value = self._arranged(self._arrays.adopt(value), tensor.letters, self._letters)
                value = postprocessing(self._arrays.xp, value)
            results[tensor.id if len(self._outputs) > 1 else None] = value
        return results

    def _for_the_network(self, batch: Any) -> Any:
        return self._arrays.xp.ascontiguousarray(self._arranged(batch, self._letters, self._given.letters))

    def _arranged(self, values: Any, have: str, want: str) -> Any:
        """Axes that only one side has are of length 1."""
        shared = [letter for letter in want if letter in have and letter != SINGLE]
        if len(have) != values.ndim or any(
            n > 1 and a not in shared for a, n in zip(have, values.shape, strict=True)
        ):
            raise InputError(f"the package's axes {have.lower()} don't fit the shape {tuple(values.shape)}")
        values = values[tuple(slice(None) if letter in shared else 0 for letter in have)]
        kept = [letter for letter in have if letter in shared]
        values = self._arrays.xp.moveaxis(values, tuple(map(kept.index, shared)), tuple(range(len(shared))))
        return values[tuple(slice(None) if letter in shared else None for letter in want)]

    def release(self) -> None:
        self._inner.release()

    def working_bytes(self, batch: Any) -> int:
        working = self._inner.working_bytes(self._for_the_network(batch))
        self.bytes_per_element = self._inner.bytes_per_element
        return working
