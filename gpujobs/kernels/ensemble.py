"""A model's networks, loaded on one device and called as one."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.channels_last import with_channels_first
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions, Signature, with_keys
from gpujobs.kernels.sources.resolve import ResolvedModel

Key = str | int | None
"""Names one of a model's outputs. None is that of a model with only one."""


class Ensemble:
    """Averages over the members and over mirror images.

    Its outputs are arrays of `arrays.xp`: float32, or the model's own whole numbers, which aren't averaged.
    """

    def __init__(self, resolved: ResolvedModel, device: Device, threads: int) -> None:
        self.options = model = resolved.options
        self.threads, self.size_rules = threads, resolved.size_rules
        options = PredictorOptions(
            device,
            threads,
            model.precision,
            model.on_device,
            weights_key=model.weights_key,
            compile=model.compile,
            cuda_graphs=model.cuda_graphs,
        )
        loaded = [member.load(options) for member in resolved.members]
        self._predictors = [predictor for predictor, _ in loaded]
        kinds = [predictor.arrays(device) for predictor in self._predictors]
        self._members = [
            with_channels_first(predictor, model.channels_last, arrays.xp)
            for predictor, arrays in zip(self._predictors, kinds, strict=True)
        ]
        self._arrays_of = dict(zip(self._members, kinds, strict=True))
        self.notes = [text for member in self._members for text in member.notes]
        self.digest = "".join(digest for _, digest in loaded)
        """A digest of the networks that factories built, which the caller's fingerprint can't cover."""
        self.signature = _common([member.signature for member in self._members])
        self.input_errors = tuple(error for member in self._members for error in member.input_errors)
        self.arrays = max(kinds, key=lambda arrays: arrays.is_gpu)
        self.doubts: list[tuple[Any, str]] = []
        """Errors whose condition is still on the GPU, where looking at it would mean waiting."""
        self.tolerance = 2e-2 if model.precision != "fp32" else 2e-3 if self.arrays.is_gpu else 2e-5
        """How much of its range an output may move by rounding alone. GPUs convolve in TF32."""

    def __call__(self, batch: Any, *, maps: bool = False) -> dict[Key, Any]:
        """The outputs for `(N, C, *size)`, valid until the next call. The batch may be overwritten.

        A map may lack its axis of channels. Unless they are known to be `maps`, its size shows that.
        """
        passes = list(itertools.product(self._members, self._mirrors(batch.ndim - 2)))
        if len(passes) == 1:
            return self._run(self._members[0], batch)
        xp = self.arrays.xp
        total: dict[Key, Any] = {}
        for number, (member, axes) in enumerate(passes):
            outputs = self._run(member, xp.copy(xp.flip(batch, axes) if axes else batch, "C"))
            if number and _shapes(outputs) != _shapes(total):
                raise InputError(f"the ensemble's outputs differ: {_shapes(total)} and {_shapes(outputs)}")
            for key, value in outputs.items():
                is_bare = value.ndim == batch.ndim - 1 and (maps or value.shape[1:] == batch.shape[2:])
                if axes and (is_bare or value.ndim == batch.ndim):
                    value = xp.flip(value, tuple(axis - is_bare for axis in axes))
                value = xp.asarray(value, np.float32) if self.kind(value) == "b" else value  # masks vote
                total[key] = self._added(total[key], value) if number else xp.copy(value, "C")
        return {
            key: value / len(passes) if self.kind(value) == "f" else value for key, value in total.items()
        }

    @contextmanager
    def recurring(self, recurs: bool) -> Iterator[None]:
        """Say whether the calls within have the shape that a run repeats."""
        for predictor in self._predictors:
            predictor.recurring = recurs
        try:
            yield
        finally:
            for predictor in self._predictors:
                predictor.recurring = False

    def kind(self, array: Any) -> str:
        """NumPy's letter for the kind of its numbers."""
        return self.arrays.xp.result_type(array).kind

    def passes(self, rank: int) -> int:
        return len(self._members) * len(self._mirrors(rank))

    def _mirrors(self, rank: int) -> list[tuple[int, ...]]:
        """The batch's axes to flip for each pass."""
        chosen = (
            range(rank * bool(self.options.tta))
            if self.options.mirror_axes is None
            else self.options.mirror_axes
        )
        if max(chosen, default=0) >= rank:
            raise InputError(
                f"the model has the axes 0 to {rank - 1}, so it can't be mirrored along {max(chosen)}"
            )
        spatial = [2 + axis for axis in chosen]
        return [axes for n in range(len(spatial) + 1) for axes in itertools.combinations(spatial, n)]

    def working_memory(self, batch: Any) -> tuple[int, int]:
        """The bytes that a call takes, and at most the elements of its largest tensor."""
        batches = (self._input_for(member, self.arrays.xp.copy(batch, "C")) for member in self._members)
        taken = {member: member.working_bytes(next(batches)) for member in self._members}
        return max(taken.values()), max(n // member.bytes_per_element for member, n in taken.items())

    def release(self) -> None:
        """Hand cached memory back, after running out of it."""
        for predictor in self._predictors:
            predictor.release()
        for arrays in self._arrays_of.values():
            arrays.release()

    def _run(self, member: Predictor, batch: Any) -> dict[Key, Any]:
        xp, fixed, count = self.arrays.xp, member.signature.batch or len(batch), len(batch)
        if fixed == count:
            return self._outputs(member, batch, count)
        parts = []
        for start in range(0, count, fixed):
            outputs = self._outputs(member, batch[start : start + fixed], fixed)
            parts.append({key: xp.copy(value, "C") for key, value in outputs.items()})
        return {key: xp.concatenate([part[key] for part in parts])[:count] for key in parts[0]}

    def _input_for(self, member: Predictor, batch: Any) -> Any:
        """The batch as the member takes it: in its arrays, and filled up to a fixed batch size."""
        missing, arrays = (member.signature.batch or 0) - len(batch), self._arrays_of[member]
        if missing > 0:
            batch = self.arrays.xp.concatenate([batch, *[batch[-1:]] * missing])
        return arrays.adopt(batch) if arrays.is_gpu else self.arrays.download(batch)

    def _outputs(self, member: Predictor, batch: Any, count: int) -> dict[Key, Any]:
        output = with_keys(member(self._input_for(member, batch)))
        output = dict(enumerate(output)) if isinstance(output, tuple | list) else output
        found: dict[Key, Any] = dict(output) if isinstance(output, Mapping) else {None: output}
        if self.options.output is not None:
            found = {None: _chosen(found, self.options.output)}
        if not found:
            raise InputError("the model returned no output")
        return {key: self._checked(member, value, key, count) for key, value in found.items()}

    def _checked(self, member: Predictor, value: Any, key: Key, count: int) -> Any:
        what = "the model's output" + ("" if key is None else f" {key!r}")
        advice = "" if key is None else "; choose one output (--output-key, or Model(output=...))"
        is_array = hasattr(value, "shape") and hasattr(value, "dtype")
        dtype = self._arrays_of[member].xp.result_type(value) if is_array else np.dtype(object)
        if dtype.kind not in "buif":
            raise InputError(f"{what} is a {type(value).__name__}, not an array of real numbers{advice}")
        if tuple(value.shape[:1]) != (count,):
            raise InputError(f"{what} has the shape {tuple(value.shape)} for a batch of {count}{advice}")
        value = self.arrays.adopt(value)
        if dtype.kind == "f" or self.options.activation:
            return self.arrays.xp.asarray(value, np.float32)
        if dtype.itemsize == 8 and all(value.shape):
            beyond = (value.max() > 2**53) | (dtype.kind == "i" and value.min() < -(2**53))
            self._refuse_if(beyond, f"{what} has whole numbers beyond 2**53, which can't be kept exact")
        return value

    def _added(self, total: Any, value: Any) -> Any:
        if self.kind(total) == self.kind(value) == "f":
            return total + value
        self._refuse_if(
            (total != value).any(),
            "the model gives whole numbers, such as labels, that differ between an ensemble's members or "
            "mirror images, and their mean is no label; return scores, and choose the activation argmax",
        )
        return total

    def _refuse_if(self, condition: Any, reason: str) -> None:
        if self.arrays.is_gpu:
            self.doubts.append((condition, reason))
        elif condition:
            raise InputError(reason)


def _chosen(found: dict[Key, Any], wanted: str | int) -> Any:
    """The output with that key or index. They are compared as text, which is what the command line gives."""
    by_name = {str(place): value for place, value in enumerate(found.values())}
    by_name |= {str(key): value for key, value in found.items()}
    if str(wanted) not in by_name:
        has = "only one" if None in found else ", ".join(map(str, found))
        raise InputError(f"the model has no output {wanted!r}; it has {has}")
    return by_name[str(wanted)]


def _shapes(outputs: dict[Key, Any]) -> dict[Key, tuple[int, ...]]:
    return {key: tuple(value.shape[1:]) for key, value in outputs.items()}


def _common(signatures: Sequence[Signature]) -> Signature:
    """What an ensemble's input has to be."""
    known: dict[str, Any] = {}
    for name in (field.name for field in fields(Signature)):
        values = [getattr(signature, name) for signature in signatures]
        stated = [value for value in values if value is not None]
        if name == "multiple":
            known[name] = values[0] if len(set(values)) == 1 else None
        elif name == "halo":
            known[name] = max(values) if stated == values else None
        elif name == "size" and stated:
            known[name] = max(stated, key=lambda size: sum(length is not None for length in size))
        elif stated:
            known[name] = stated[0]
    return Signature(**known)
