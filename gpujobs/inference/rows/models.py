"""The models of `gpujobs map`. Each worker makes one, which takes batches of texts, paths or numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from gpujobs.devices import Device
from gpujobs.devices.limits import usable_cores
from gpujobs.errors import InputError
from gpujobs.inference.rows.columns import as_columns, joined
from gpujobs.inference.rows.pictures import PictureSteps, on_threads
from gpujobs.kernels.frameworks.predictor import PredictorOptions, with_keys
from gpujobs.kernels.sources.base import ModelSource
from gpujobs.text import dimensions


@dataclass(frozen=True)
class ModelOptions:
    name: str
    takes: Literal["texts", "pictures", "numbers"]
    columns: tuple[str, ...] = ()
    """Of a table's rows: one, or two for pairs of texts."""
    labelled: bool = False
    """The result is a table, which has room for a class's name beside its scores."""
    prompt: str | None = None
    precision: str = "fp32"
    trust_code: bool = False
    steps: PictureSteps = field(default_factory=PictureSteps)
    processor: str | None = None
    in_files: bool = False
    """Each row is the path of a file that holds its text."""


class RowModel:
    def __init__(self, options: ModelOptions) -> None:
        self.options = options

    def value(self, row: Any) -> Any:
        """The text or path of a row, or its pair of texts."""
        if not self.options.columns:
            values = [Path(row).read_text("utf-8-sig") if self.options.in_files else row]
        elif not isinstance(row, Mapping):
            raise ValueError(
                f"it is a {type(row).__name__}, and so has no column {self.options.columns[0]!r}"
            )
        else:
            values = [row.get(name) for name in self.options.columns]
        for name, value in zip(self.options.columns or ["row"], values, strict=True):
            if not isinstance(value, str):
                raise ValueError(f"its {name!r} is {'missing' if value is None else 'not text'}")
        return values[0] if len(values) == 1 else tuple(values)

    def length(self, row: Any) -> int:
        raise NotImplementedError

    def prepare(self, rows: Any) -> Any:
        raise NotImplementedError

    def __call__(self, prepared: Any) -> Any:
        raise NotImplementedError


class NetworkFile(RowModel):
    """What `gpujobs infer` loads too: ONNX, TorchScript, `torch.export`, or `file.py:name`."""

    def __init__(self, options: ModelOptions, source: ModelSource, device: Device) -> None:
        super().__init__(options)
        self._predictor = source.load(PredictorOptions(device, usable_cores(), options.precision))[0]
        self._arrays, signature = self._predictor.arrays(device), self._predictor.signature
        shape = (signature.channels, *(signature.size or (None, None)))
        self._channels_last = len(shape) == 3 and shape[0] not in (1, 3) and shape[2] in (1, 3)
        channels, *size = (shape[2], *shape[:2]) if self._channels_last else shape
        self._channels, self._steps, self._processor = channels or 3, options.steps, None
        if options.processor:
            from gpujobs.inference.rows.hub_models import picture_processor

            self._processor = picture_processor(options.processor, options)
        elif options.takes == "pictures":
            self._fit_steps(size)

    def _fit_steps(self, size: Sequence[int | None]) -> None:
        steps = self._steps
        if len(size) != 2 or self._channels not in (1, 3):
            raise InputError(
                f"the model takes {self._channels} channels in {len(size)} axes, and so no pictures"
            )
        if not {len(steps.mean), len(steps.std)} <= {0, 1, self._channels}:
            raise InputError(
                f"--mean and --std take one number, or one for each of {self._channels} channels"
            )
        if None not in size and not (steps.resize or steps.crop):
            self._steps = replace(steps, resize=tuple(each or 0 for each in size))

    def prepare(self, rows: Any) -> Any:
        if self.options.takes == "numbers":
            return np.asarray(rows, np.float32)
        if self._processor:
            batch = np.asarray(self._processor([*map(self.value, rows)])["pixel_values"], np.float32)
        else:
            pictures = on_threads(lambda row: self._steps(self.value(row), self._channels), rows)
            if len(sizes := {dimensions(each.shape[1:]) for each in pictures}) > 1:
                raise ValueError(
                    f"pictures of {' and '.join(sorted(sizes)[:2])} can't share a batch; give --resize H W"
                )
            batch = np.stack(pictures)
        return np.ascontiguousarray(batch.transpose(0, 2, 3, 1) if self._channels_last else batch)

    def __call__(self, prepared: Any) -> Any:
        size = self._predictor.signature.batch or len(prepared)
        parts = [self._run(prepared[start : start + size], size) for start in range(0, len(prepared), size)]
        return (columns := joined(parts)).get(None, columns)

    def _run(self, batch: np.ndarray, size: int) -> Any:
        """A file may take batches of one size only. Rows are repeated to fill that."""
        full = batch if len(batch) == size else batch[np.arange(size) % len(batch)]
        output = with_keys(self._predictor(self._arrays.upload(full)))
        columns = as_columns(dict(enumerate(output)) if isinstance(output, tuple | list) else output, size)
        return {key: column[: len(batch)] for key, column in columns.items()}


def load(options: ModelOptions, source: ModelSource | None, device: Device) -> RowModel:
    if source:
        return NetworkFile(options, source, device)
    from gpujobs.inference.rows.hub_models import load_from_hub

    return load_from_hub(options, device)


def run_model(prepared: Any, state: RowModel) -> Any:
    return state(prepared)


def prepare(rows: Any, state: RowModel) -> Any:
    return state.prepare(rows)


def length(row: Any, state: RowModel) -> int:
    return state.length(row)
