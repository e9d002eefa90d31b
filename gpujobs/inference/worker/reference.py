"""A model's output on a fixed sample, by which a later attempt knows whether it is the same model.

No fingerprint sees every way in which a model can change: imports, closures, side files, settings.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpujobs.inference.worker.state import WorkerState
from gpujobs.kernels.batch_runner import call
from gpujobs.kernels.ensemble import Ensemble

_SUMS, _MOST_VALUES = 32, 1 << 17
_GRAINS = (1, 4, 16)


@dataclass(frozen=True)
class Reference:
    """The sample is seeded noise of `shape`, between the lowest and highest of the model's real input."""

    shape: tuple[int, ...]
    sliced: int | None
    low: float
    high: float
    outputs: tuple[tuple[float, ...], ...] = ()
    """For each output, how far rounding may move its sums, and then those."""

    def taken(self, ensemble: Ensemble) -> Self | None:
        """With this model's outputs. None if it doesn't take the sample."""
        batch = ensemble.arrays.xp.asarray(self.sample()[None])
        try:
            outputs = call(ensemble, batch, self.sliced, maps=False)
        except Exception:
            return None
        return replace(self, outputs=tuple(summary(ensemble, value) for value in outputs.values()))

    def sample(self) -> np.ndarray:
        """Coarse as well as fine, since a trained model may give one label for all of fine noise."""
        random, total = np.random.default_rng(0), np.zeros(self.shape, np.float32)
        for grain in _GRAINS:
            cells = [np.arange(self.shape[0]), *(np.arange(length) // grain for length in self.shape[1:])]
            total += random.random([each[-1] + 1 for each in cells], np.float32)[np.ix_(*cells)]
        shares = (total - total.min()) / (np.ptp(total) or 1)
        return ((1 - shares) * self.low + shares * self.high).astype(np.float32)


def summary(ensemble: Ensemble, output: np.ndarray) -> tuple[float, ...]:
    """A margin for rounding, and sums with random signs: a change shows in them, and rounding hardly."""
    step = math.prod(output.shape) // _MOST_VALUES | 1  # odd, so that it doesn't keep to a few columns
    values = ensemble.arrays.download(output.ravel()[::step])
    values = np.nan_to_num(values.astype(np.float64), posinf=1, neginf=-1)
    signed = np.where(np.random.default_rng(0).integers(0, 2, values.size, bool), values, -values)
    sums = [float(part.sum() / np.sqrt(part.size)) for part in np.array_split(signed, _SUMS) if part.size]
    return ensemble.tolerance * float(abs(values).max(initial=0)), *sums


def same_outputs(ones: tuple[tuple[float, ...], ...], others: tuple[tuple[float, ...], ...]) -> bool:
    return [len(each) for each in ones] == [len(each) for each in others] and all(
        np.allclose(one[1:], other[1:], rtol=0, atol=max(one[0], other[0]))
        for one, other in zip(ones, others, strict=True)
    )


def still_holds(reference: Reference, threads: int, state: WorkerState) -> bool:
    now = reference.taken(state.runner(threads).ensemble)
    return now is not None and same_outputs(reference.outputs, now.outputs)
